"""Reads the keys of a `config.json` that families share, in Llama's spelling."""

import dataclasses
import math
from typing import Any

from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.rotary import Rotary
from jspec.runtime.validation import check_integer, check_number

Raw = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"

ACTIVATIONS = dict.fromkeys(("silu", "swish"), "silu") | dict.fromkeys(("gelu", "gelu_python"), "exact gelu")
ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu") | {"relu": "relu"}

ROTARY_KEYS = {
    "default": set(),
    "dynamic": set(),  # the default, until past the positions that the model has
    "linear": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"},
}
COMMON_ROTARY_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def refuse_other_values(raw: Raw, implemented: Raw) -> None:
    for key, value in implemented.items():
        if raw.get(key) not in (None, value):
            raise ValueError(f"the config sets {key} to {raw[key]!r}, which is not implemented")


def size(raw: Raw, key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise ValueError(f"the config lacks {key}")
    return check_integer(key, value, 1)


def positive(raw: Raw, key: str, default: float | None = None) -> float:
    return check_number(key, raw.get(key, default), 0, above=True)


def llama_layer(raw: Raw, **unlike_llama: Any) -> LayerConfig:
    width, heads = size(raw, "hidden_size"), size(raw, "num_attention_heads")
    kv_heads, bias = size(raw, "num_key_value_heads", heads), bool(raw.get("attention_bias"))
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    activation = raw.get("hidden_act") or "silu"
    if activation not in ACTIVATIONS:
        raise ValueError(f"the config sets hidden_act to {activation!r}, which is not implemented")
    fields: Raw = {
        "width": width,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": size(raw, "head_dim", width // heads),
        "mlp_width": size(raw, "intermediate_size"),
        "norm_eps": check_number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0),
        "activation": ACTIVATIONS[activation],
        "qkv_bias": bias,
        "output_bias": bias,
        "mlp_bias": bool(raw.get("mlp_bias")),
    }
    return LayerConfig(**fields | unlike_llama)


def llama_model(raw: Raw, layer: LayerConfig, rotary: Rotary | None = None) -> TransformerConfig:
    rotary = rotary or rotary_config(raw)
    return TransformerConfig(
        layer=layer,
        vocab=size(raw, "vocab_size"),
        max_positions=_max_positions(raw, rotary),
        windows=windows(raw),
        rotary=rotary,
        tied=bool(raw.get("tie_word_embeddings")),
    )


def _max_positions(raw: Raw, rotary: Rotary) -> int:
    """Scaling stretches the context, which the configs that name the original count already."""
    stated = size(raw, "max_position_embeddings")
    if rotary.scaling == "yarn":
        return max(stated, int(rotary.factor * rotary.original_positions))
    if rotary.scaling == "linear":
        return max(stated, int(rotary.factor * size(rope_keys(raw), "original_max_position_embeddings", stated)))
    return stated


def full_every(period: int, otherwise: str, raw: Raw) -> list[str]:
    """`layer_types`, or what a config without them means."""
    pattern = [otherwise if (index + 1) % period else FULL for index in range(size(raw, "num_hidden_layers"))]
    return list(raw.get("layer_types") or pattern)


def layer_types(raw: Raw, otherwise: str) -> list[str]:
    num_layers, kinds = size(raw, "num_hidden_layers"), raw["layer_types"]
    if unknown := set(kinds) - {FULL, otherwise}:
        raise ValueError(f"layer_types holds {unknown.pop()!r}, which is not implemented")
    if len(kinds) != num_layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {num_layers} layers")
    return list(kinds)


def windows(raw: Raw) -> tuple[int | None, ...]:
    # transformers ignores a window in a Llama config, and in a Qwen config unless it is switched on.
    enabled = raw.get("sliding_window") is not None and raw.get("use_sliding_window", raw["model_type"] != "llama")
    window = size(raw, "sliding_window") if enabled else None
    if raw.get("layer_types") is None:
        layers = range(size(raw, "num_hidden_layers"))
        return tuple(window if index >= raw.get("max_window_layers", 0) else None for index in layers)
    kinds = layer_types(raw, SLIDING)
    if window is None and SLIDING in kinds:
        raise ValueError("layer_types asks for sliding_attention, but sliding_window is unset or switched off")
    return tuple(window if kind == SLIDING else None for kind in kinds)


def rope_keys(raw: Raw) -> Raw:
    """transformers 4 has `rope_theta` and `rope_scaling` at the top; 5 puts both under `rope_parameters`."""
    stated = {"rope_theta": raw.get("rope_theta")} | (raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    base = {"rope_theta": (raw.get("rope_parameters") or {}).get("rope_theta", 10_000)}
    return base | {key: value for key, value in stated.items() if value is not None}


def rotary_config(raw: Raw) -> Rotary:
    rope = rope_keys(raw)
    refuse_other_values(rope, {"partial_rotary_factor": 1.0})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ROTARY_KEYS:
        raise ValueError(f"RoPE type {kind!r} is not implemented: jspec has {', '.join(ROTARY_KEYS)}")
    if unknown := set(rope) - ROTARY_KEYS[kind] - COMMON_ROTARY_KEYS - {"partial_rotary_factor"}:
        raise ValueError(f"the RoPE setting {sorted(unknown)[0]} is not implemented for type {kind!r}")
    base = positive(rope, "rope_theta")
    if kind in ("default", "dynamic"):
        return Rotary(base)
    positions = size(raw, "max_position_embeddings")
    original = size(rope, "original_max_position_embeddings", size(raw, "original_max_position_embeddings", positions))
    factor = positive(rope, "factor", positions / original if kind == "yarn" else None)
    if kind == "linear":
        return Rotary(base, kind, factor)
    if kind == "llama3":
        turns = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
        return Rotary(base, kind, factor, original, turns)

    def magnitude(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    both = rope.get("mscale") and rope.get("mscale_all_dim")
    implied = magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"]) if both else magnitude()
    turns, rounded = (positive(rope, "beta_slow", 1), positive(rope, "beta_fast", 32)), rope.get("truncate", True)
    return Rotary(base, kind, factor, original, turns, rounded, positive(rope, "attention_factor", implied))


def partial_rotary(raw: Raw, rope: Raw, field: str) -> Rotary:
    """Families mean different fields of `Rotary` by `partial_rotary_factor`."""
    share = check_number("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), 0, 1, above=True)
    whole = rotary_config(raw | {"rope_scaling": rope | {"partial_rotary_factor": None}})
    return dataclasses.replace(whole, **{field: share})  # type: ignore[arg-type]
