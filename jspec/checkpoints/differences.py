"""Says how two models' configs differ, in the words of config.json."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jspec.checkpoints.families import family_of
from jspec.models.config import TransformerConfig

# The key behind each field of our configs, in Llama's spelling. A field without one goes by the key of its owner.
KEYS = {
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "activation": "hidden_act",
    "attention_scale": "query_pre_attn_scalar",
    "qkv_bias": "attention_bias",
    "output_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
    "experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
    "renormalise_routes": "norm_topk_prob",
    "clamped_swiglu": "swiglu_limit",
    "vocab": "vocab_size",
    "max_positions": "max_position_embeddings",
    "windows": "sliding_window or layer_types",
    "unlike": "layer_types",
    "rotary": "rope_scaling or rope_parameters",
    "window_rotary": "rope_local_base_freq or rope_parameters",
    "base": "rope_theta",
    "channels": "partial_rotary_factor",
    "unrotated": "no_rope_layers",
    "logit_cap": "final_logit_softcapping",
    "tied": "tie_word_embeddings",
}


def config_difference(new: TransformerConfig, old: TransformerConfig, model_type: str) -> str | None:
    """Describes the first setting in which they differ, as in "rope_theta is 5.0, not 10000.0"."""
    if new.num_layers != old.num_layers:
        differences: Iterator[tuple[str, Any, Any]] = iter([("num_hidden_layers", new.num_layers, old.num_layers)])
    else:
        differences = _differences(new, old, None)
    spelling = {ours: theirs for theirs, ours in family_of(model_type).aliases.items()}
    for key, new_value, old_value in differences:
        return f"{spelling.get(key, key)} is {new_value!r}, not {old_value!r}"
    return None


def _differences(new: Any, old: Any, owner_key: str | None) -> Iterator[tuple[str, Any, Any]]:
    for field in dataclasses.fields(old):
        new_value, old_value = getattr(new, field.name), getattr(old, field.name)
        if not field.compare or new_value == old_value:
            continue
        key = KEYS.get(field.name, owner_key)
        if dataclasses.is_dataclass(new_value) and dataclasses.is_dataclass(old_value):
            yield from _differences(new_value, old_value, key)
        else:
            yield key or field.name, new_value, old_value
