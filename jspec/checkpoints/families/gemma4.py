"""Gemma 4. Its full layers have wider heads than its sliding ones, and its last layers may borrow keys and values."""

import dataclasses
from collections.abc import Mapping, Sequence

from jspec.checkpoints.families import gemma3
from jspec.checkpoints.families.family import Family, Tensors, Values, renamed, undone
from jspec.checkpoints.families.mixtures import read_experts, routing, write_fused
from jspec.checkpoints.keys import (
    FULL,
    SLIDING,
    Raw,
    full_every,
    layer_types,
    llama_layer,
    partial_rotary,
    positive,
    refuse_other_values,
    rotary_config,
    size,
)
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.rotary import Rotary
from jspec.runtime.validation import check_integer

ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
SIDE_INPUTS = ("embed_tokens_per_layer.", "per_layer_model_projection.", "per_layer_projection_norm.")
NAMES = gemma3.NAMES | {name: f"side_inputs.{name}" for name in SIDE_INPUTS}
# Where there are experts, the dense MLP is our shared expert.
MIXTURE_NAMES = {
    ".mlp.": ".shared_expert.",
    ".experts.": ".mlp.experts.",
    ".router.proj.weight": ".mlp.gate.weight",
    ".router.scale": ".shared_expert.router_norm.weight",
    ".router.per_expert_scale": ".shared_expert.expert_scales",
    ".post_feedforward_layernorm_1.": ".shared_expert.output_norm.",
    ".pre_feedforward_layernorm_2.": ".shared_expert.experts_input_norm.",
    ".post_feedforward_layernorm_2.": ".shared_expert.experts_output_norm.",
}


def _implied(raw: Raw) -> Raw:
    """As in transformers, the last layer is always a full one."""
    if raw.get("use_bidirectional_attention") != "vision":  # which is only among an image's tokens
        refuse_other_values(raw, {"use_bidirectional_attention": False})
    return {
        "layer_types": [*full_every(6, SLIDING, raw)[:-1], FULL],
        "rope_parameters": raw.get("rope_parameters") or ROPE,
        "num_kv_shared_layers": raw.get("num_kv_shared_layers") or 0,
        "hidden_size_per_layer_input": raw.get("hidden_size_per_layer_input") or 0,
    }


def _heads(raw: Raw, kind: str) -> Raw:
    """The keys that differ for a kind of layer. A config that transformers has saved lists them layer by layer."""
    if "per_layer_config" not in raw:
        kv_heads = raw.get("num_global_key_value_heads") if raw.get("attention_k_eq_v") else None
        wide = {"head_dim": size(raw, "global_head_dim", 512)} | ({"num_key_value_heads": kv_heads} if kv_heads else {})
        return wide if kind == FULL else {}
    listed = {int(index): keys for index, keys in (raw["per_layer_config"] or {}).items()}
    first, *others = [listed.get(i, {}) for i, x in enumerate(layer_types(raw, SLIDING)) if x == kind] or [{}]
    if unknown := first.keys() - {"head_dim", "num_key_value_heads"}:
        raise ValueError(f"per_layer_config sets {unknown.pop()}, which is not implemented")
    if any(keys != first for keys in others):
        raise ValueError(f"per_layer_config makes the {kind} layers differ, which is not implemented")
    return first


def _layer(raw: Raw, kind: str = FULL, borrows_from: int | None = None) -> LayerConfig:
    doubled = borrows_from is not None and raw.get("use_double_wide_mlp")
    mlp: Raw = {"mlp_width": size(raw, "intermediate_size") * (2 if doubled else 1), "mlp_bias": False}
    if raw.get("enable_moe_block"):
        widths = {"mlp_width": size(raw, "moe_intermediate_size"), "shared_width": mlp["mlp_width"]}
        mlp = routing(raw, "num_experts", "top_k_experts") | widths | {"sharing": "normed"}
    return llama_layer(
        raw | _heads(raw, kind),
        output_norms=True,
        side_width=check_integer("hidden_size_per_layer_input", raw["hidden_size_per_layer_input"], 0),
        scaled_output=True,
        qk_norm=True,
        value_norm=True,
        keys_as_values=kind == FULL and bool(raw.get("attention_k_eq_v")),
        attention_scale=1.0,
        borrows_from=borrows_from,
        **mlp,
    )


def layer_configs(raw: Raw, lenders: Mapping[str, int] | None = None) -> tuple[LayerConfig, ...]:
    """Of a config `with_defaults`. `lenders` is, for each of `layer_types`, another model's layer to borrow from."""
    kinds = layer_types(raw, SLIDING)
    own = len(kinds) - check_integer("num_kv_shared_layers", raw["num_kv_shared_layers"], 0, len(kinds))
    lenders = lenders or {kind: index for index, kind in enumerate(kinds[:own])}
    if alone := set(kinds[own:]) - lenders.keys():
        raise ValueError(f"num_kv_shared_layers leaves no {alone.pop()} layer with keys and values to share")
    return tuple(_layer(raw, kind, None if index < own else lenders[kind]) for index, kind in enumerate(kinds))


def rotary_of(raw: Raw, kind: str) -> Rotary:
    if not (rope := raw["rope_parameters"].get(kind)):
        raise ValueError(f"the config lacks rope_parameters.{kind}")
    if rope.get("rope_type") != "proportional":
        return rotary_config(raw | {"rope_scaling": rope})
    return partial_rotary(raw, rope | {"rope_type": "linear" if "factor" in rope else "default"}, "turning")


def _model(raw: Raw, layer: LayerConfig) -> TransformerConfig:
    layers, capped = layer_configs(raw), raw.get("final_logit_softcapping") is not None
    rotaries = rotary_of(raw, FULL), rotary_of(raw, SLIDING if SLIDING in raw["layer_types"] else FULL)
    return dataclasses.replace(
        gemma3.gemma_model(raw, layer, *rotaries),
        unlike=layers if len(set(layers)) > 1 else (),
        side_vocab=size(raw, "vocab_size_per_layer_input", 262144) if layer.side_width else 0,
        logit_cap=positive(raw, "final_logit_softcapping") if capped else None,
    )


def _pruned(raw: Raw, kept: Sequence[int]) -> Raw:
    kinds = raw["layer_types"]
    if raw["hidden_size_per_layer_input"] and len(kept) < len(kinds):
        raise ValueError("layers cannot be left out of a model with hidden_size_per_layer_input: keep them all")
    if kinds[kept[-1]] != FULL:
        raise ValueError("Gemma 4 has to end on a full_attention layer: keep its last")
    return {
        "num_kv_shared_layers": sum(index >= len(kinds) - raw["num_kv_shared_layers"] for index in kept),
        "per_layer_config": {str(new): keys for new, old in enumerate(kept) if (keys := _heads(raw, kinds[old]))},
    }


def _read(tensors: Tensors, config: TransformerConfig) -> Tensors:
    borrowers = [index for index, layer in enumerate(config.layers) if layer.borrows_from is not None]
    unused = tuple(f"layers.{index}.self_attn.{part}_" for index in borrowers for part in "kv")  # but often stored
    tensors = renamed({name: x for name, x in tensors.items() if not name.startswith(unused)}, NAMES)
    mixture = any(".router." in name for name in tensors)
    return read_experts(renamed(tensors, MIXTURE_NAMES), config) if mixture else tensors


def _write(values: Values, config: TransformerConfig) -> Values:
    if any(name.endswith(".router") for name in values):
        values = renamed(write_fused(values), undone(MIXTURE_NAMES))
    return renamed(values, undone(NAMES))


_SIZES = gemma3.SIZES | {"vocab_size": 262144, "num_hidden_layers": 30}
GEMMA4 = Family(
    defaults=_SIZES | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
    aliases={"hidden_activation": "hidden_act"},
    implied=_implied,
    reads=("final_logit_softcapping", "use_bidirectional_attention", "per_layer_config"),
    layer=_layer,
    model=_model,
    pruned=_pruned,
    left_out=("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder."),
    read=_read,
    write=_write,
)
UNIFIED = dataclasses.replace(
    GEMMA4,
    defaults=_SIZES | {"sliding_window": 1024, "max_position_embeddings": 262144},
    implied=lambda raw: _implied(raw) | {"hidden_size_per_layer_input": 0, "enable_moe_block": False},
)
