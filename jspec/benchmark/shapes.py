"""Published models and drafters as shapes, filled with random weights."""

from typing import NamedTuple

import jax

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.keys import Raw
from jspec.checkpoints.placing import choose_dtype, place
from jspec.models.transformer import Transformer
from jspec.models.weights import initialise
from jspec.parallel.mesh import make_mesh


def qwen3(width: int, mlp: int, heads: int, layers: int, tied: bool) -> Raw:
    return {
        "model_type": "qwen3",
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_hidden_layers": layers,
        "vocab_size": 151_936,
        "tie_word_embeddings": tied,
        "dtype": "bfloat16",
    }


class Workload(NamedTuple):
    name: str
    target: Raw
    draft_model: Raw
    mixture: Raw  # a model with experts
    length: int  # of a round, and of the shorter case of attention
    longest: int  # of attention's ragged rows
    rows: int = 8  # for the kernels
    rounds: int = 20  # in one timing
    prompt: int = 4096  # tokens, for timing prefill


QWEN3_06B = qwen3(1024, 3072, 16, 28, True)
# Eight of Qwen3-30B-A3B's layers, which take 11 GB, or two for a small device.
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_MIXTURE = qwen3(2048, 6144, 32, 8, False) | _EXPERTS | {"num_key_value_heads": 4}
_SMALL_MIXTURE = _MIXTURE | {"num_hidden_layers": 2}
QWEN3_8B = Workload("Qwen3-8B", qwen3(4096, 12288, 32, 36, False), QWEN3_06B, _MIXTURE, 512, 8192)
QWEN3_17B = Workload("Qwen3-1.7B", qwen3(2048, 6144, 16, 28, True), QWEN3_06B, _SMALL_MIXTURE, 512, 8192)
_TOY = qwen3(32, 48, 2, 1, False) | {"num_key_value_heads": 1, "head_dim": 64, "vocab_size": 256, "dtype": "float32"}
_TOY_MIXTURE = _TOY | _EXPERTS | {"num_experts": 16, "moe_intermediate_size": 32}
TOY = Workload("a toy", _TOY, _TOY, _TOY_MIXTURE, 48, 112, rows=2, rounds=2, prompt=48)


def random_model(raw: Raw, dtype: str = "auto", kernels: str = "auto") -> Transformer:
    config, mesh = transformer_config(raw), make_mesh()
    chosen = choose_dtype(dtype, raw, mesh.devices.flat[0])
    return initialise(Transformer(config, chosen, place(config.layer, chosen, mesh, kernels)), jax.random.key(0))
