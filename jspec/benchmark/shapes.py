"""Published models and drafters as shapes, filled with random weights."""

from typing import NamedTuple

import jax

from jspec.checkpoints import dflash, eagle
from jspec.checkpoints.config import Raw, transformer_config
from jspec.checkpoints.placing import choose_dtype, place
from jspec.decoding.drafter import Drafter
from jspec.methods.eagle import Eagle
from jspec.methods.kforcing import KForcing, PushForward, PushForwardConfig
from jspec.methods.ngram import NGram
from jspec.methods.vanilla import Vanilla
from jspec.models.transformer import Transformer
from jspec.models.weights import initialise, map_weights, named_weights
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
    length: int  # of a round, and of the shorter case of attention
    longest: int  # of attention's ragged rows
    rows: int = 8  # for the kernels
    rounds: int = 20  # in one timing


QWEN3_06B = qwen3(1024, 3072, 16, 28, True)
QWEN3_8B = Workload("Qwen3-8B", qwen3(4096, 12288, 32, 36, False), QWEN3_06B, 512, 8192)
QWEN3_17B = Workload("Qwen3-1.7B", qwen3(2048, 6144, 16, 28, True), QWEN3_06B, 512, 8192)
_TOY = qwen3(32, 48, 2, 1, False) | {"num_key_value_heads": 1, "head_dim": 64, "vocab_size": 256, "dtype": "float32"}
TOY = Workload("a toy", _TOY, _TOY, 48, 112, rows=2, rounds=2)


def random_model(raw: Raw, dtype: str = "auto", kernels: str = "auto") -> Transformer:
    config, mesh = transformer_config(raw), make_mesh()
    chosen = choose_dtype(dtype, raw, mesh.devices.flat[0])
    return initialise(Transformer(config, chosen, place(config.layer, chosen, mesh, kernels)), jax.random.key(0))


def student_of(target: Transformer, k: int) -> KForcing:
    """It shares the target's arrays, which saves memory and no time."""
    network = PushForward(PushForwardConfig(**vars(target.config), k=k), target.dtype, target.placement)
    shared = named_weights(target)
    network = map_weights(lambda name, weight: shared.get(name, weight).get_value(), network)
    return KForcing(initialise(network, jax.random.key(1)), draft_tokens=k)


def drafters(workload: Workload, target: Transformer) -> dict[str, Drafter]:
    """Each method at the size and the depth that its authors use, with those that have a target for speed first."""
    raw, key, num_layers = workload.target, jax.random.key(1), target.config.num_layers
    small = Transformer(transformer_config(workload.draft_model), target.dtype, target.placement)
    one_layer = raw | {"num_hidden_layers": 1}
    fused = {"target_layer_ids": [min(1, num_layers - 1) - 1, num_layers // 2 - 1, num_layers - 1]}
    reduced = one_layer | fused | {"draft_vocab_size": min(32_000, raw["vocab_size"] // 2)}
    block = raw | {"num_hidden_layers": min(5, num_layers), "mask_token_id": 0}
    block |= {"target_layer_ids": [num_layers * index // 5 for index in range(min(5, num_layers))]}
    sequential = {"block_size": 7, "markov_rank": min(256, raw["hidden_size"]), "enable_confidence_head": True}

    eagle1 = Eagle(initialise(eagle.eagle1_network(one_layer, (), target), key))
    eagle3 = eagle.eagle3_network(reduced, (), target)
    eagle3 = initialise(eagle3.replace(d2t=jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), eagle3.d2t)), key)
    blocks = [block | sequential, block | {"block_size": 16, "dflash_config": {}}]
    dspark, flash = (dflash.block_drafter(initialise(dflash.dflash_network(x, (), target), key)) for x in blocks)
    return {
        "plain": Drafter(),
        "n-gram": NGram(draft_tokens=15),
        "DSpark": dspark,
        "DFlash": flash,
        "EAGLE-3": Eagle(eagle3).resized(tree_nodes=60),
        "EAGLE-2": eagle1.resized(tree_nodes=60),
        "EAGLE-1": eagle1.resized(tree_nodes="static"),
        "draft model": Vanilla(initialise(small, key)),
        "K-Forcing": student_of(target, 4),
    }
