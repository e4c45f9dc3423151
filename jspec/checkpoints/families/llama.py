"""Llama, and the families that differ from it in a setting or two."""

import dataclasses
from functools import partial

from jspec.checkpoints.families.family import Family, renamed, undone
from jspec.checkpoints.families.mixtures import read_experts, routing, write_one_by_one
from jspec.checkpoints.keys import FULL, SLIDING, Raw, llama_layer, llama_model, size
from jspec.models.config import LayerConfig, TransformerConfig

_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_MIXTURE = {"num_local_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
_MIXTRAL_NAMES = {"block_sparse_moe.": "mlp.", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}


def _mixture(raw: Raw, qk_norm: bool = False) -> LayerConfig:
    return llama_layer(raw, **routing(raw), renormalise_routes=raw["norm_topk_prob"], qk_norm=qk_norm)


def _smollm3_layers(raw: Raw) -> Raw:
    """Despite its name, `no_rope_layers` marks the layers that are rotated. Only the others may have a window."""
    count, period = size(raw, "num_hidden_layers"), size(raw, "no_rope_layer_interval", 4)
    rotated = (raw.get("no_rope_layers") or [int((index + 1) % period > 0) for index in range(count)])[:count]
    if len(rotated) < count:
        raise ValueError(f"no_rope_layers has {len(rotated)} entries for {count} layers")
    windowed = raw["use_sliding_window"] and raw.get("sliding_window")
    kinds = raw.get("layer_types") or [SLIDING if windowed and not turns else FULL for turns in rotated]
    return {"no_rope_layers": rotated, "layer_types": kinds}


def _smollm3(raw: Raw, layer: LayerConfig) -> TransformerConfig:
    unrotated = tuple(index for index, turns in enumerate(raw["no_rope_layers"]) if not turns)
    return dataclasses.replace(llama_model(raw, layer), unrotated=unrotated)


LLAMA = Family(defaults={"max_position_embeddings": 2048})
MISTRAL = Family(defaults=_MISTRAL | {"sliding_window": 4096})
MIXTRAL = Family(
    defaults=_MISTRAL | _MIXTURE | {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    layer=_mixture,
    read=lambda tensors, config: read_experts(renamed(tensors, _MIXTRAL_NAMES), config),
    write=lambda values, config: renamed(write_one_by_one(values, config), undone(_MIXTRAL_NAMES)),
)
QWEN2 = Family(defaults=_QWEN | {"max_window_layers": 28}, layer=partial(llama_layer, qkv_bias=True, output_bias=False))
QWEN3 = Family(defaults=_QWEN | {"max_window_layers": 28, "head_dim": 128}, layer=partial(llama_layer, qk_norm=True))
QWEN3_MOE = Family(
    defaults=_QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
    aliases={"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"},
    implied=lambda raw: {"max_window_layers": 0},
    layer=partial(_mixture, qk_norm=True),
    read=read_experts,
    write=write_one_by_one,
)
SMOLLM3 = Family(
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
    },
    implied=_smollm3_layers,
    model=_smollm3,
    pruned=lambda raw, kept: {"no_rope_layers": [raw["no_rope_layers"][index] for index in kept]},
)
