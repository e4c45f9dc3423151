"""gpt-oss. Its experts are stored as [experts, inputs, outputs], with the gate's outputs and the others alternating."""

import numpy as np

from jspec.checkpoints.families.family import Family, Tensors, Values, owners, renamed
from jspec.checkpoints.families.mixtures import routing
from jspec.checkpoints.keys import SLIDING, Raw, full_every, llama_layer, positive
from jspec.models.config import LayerConfig, TransformerConfig

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
NAMES = {
    ".router.weight": ".router",
    ".router.bias": ".router_bias",
    ".experts.down_proj_bias": ".down_bias",
    ".experts.gate_up_proj_bias": ".gate_up_bias",
    ".experts.down_proj": ".down_proj",
    ".experts.gate_up_proj": ".gate_up_proj",
}


def _implied(raw: Raw) -> Raw:
    rope = YARN if raw.get("rope_parameters") is None else raw["rope_parameters"]
    return {"layer_types": full_every(2, SLIDING, raw), "rope_parameters": rope}


def _layer(raw: Raw) -> LayerConfig:
    clamp = positive(raw, "swiglu_alpha", 1.702), positive(raw, "swiglu_limit", 7.0)
    return llama_layer(raw, **routing(raw) | {"mlp_bias": True}, sinks=True, clamped_swiglu=clamp)


def _read(tensors: Tensors, config: TransformerConfig) -> Tensors:
    tensors = {name: x.transposed(0, 2, 1) if len(x.shape) == 3 else x for name, x in renamed(tensors, NAMES).items()}
    for kind in ("proj", "bias"):
        for mlp in owners(tensors, f".gate_up_{kind}"):
            both = tensors.pop(f"{mlp}.gate_up_{kind}")
            for first, part in enumerate(("gate", "up")):
                tensors[f"{mlp}.{part}_{kind}"] = both.sliced(1, slice(first, None, 2))
    return tensors


def _write(values: Values, config: TransformerConfig) -> Values:
    for mlp in owners(values, ".router"):
        for kind in ("proj", "bias"):
            both = np.stack([values.pop(f"{mlp}.{part}_{kind}") for part in ("gate", "up")], 2)
            values[f"{mlp}.gate_up_{kind}"] = both.reshape(len(both), -1, *both.shape[3:])
    values = {name: x.swapaxes(1, 2) if x.ndim == 3 else x for name, x in values.items()}
    for theirs, ours in NAMES.items():
        values |= {mlp + theirs: values.pop(mlp + ours) for mlp in owners(values, ours)}
    return values


GPT_OSS = Family(
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rope_theta": 150000.0,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    },
    aliases={"num_experts": "num_local_experts"},
    implied=_implied,
    layer=_layer,
    read=_read,
    write=_write,
)
