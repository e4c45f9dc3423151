"""Qwen3.5, its successors of the same type, and Qwen3-Next. Most of their layers are Gated DeltaNets."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from jspec.checkpoints.families.family import Family, Tensors, Values, owners, renamed, undone
from jspec.checkpoints.families.mixtures import read_experts, routing, write_one_by_one
from jspec.checkpoints.keys import (
    FULL,
    Raw,
    full_every,
    layer_types,
    llama_layer,
    llama_model,
    partial_rotary,
    refuse_other_values,
    rope_keys,
    size,
)
from jspec.checkpoints.stored import Stored, joined
from jspec.models.config import LayerConfig, Recurrence, TransformerConfig

LINEAR = "linear_attention"
NAMES = {
    ".mlp.shared_expert.": ".shared_expert.",
    ".mlp.shared_expert_gate.weight": ".shared_expert.gate",
    ".in_proj_a.weight": ".in_proj_a",
    ".in_proj_b.weight": ".in_proj_b",
}


def _implied(raw: Raw) -> Raw:
    for key in ("hidden_act", "output_gate_type"):  # of the convolution, and of the gate on its layer's output
        if raw.get(key) != "swish":
            refuse_other_values(raw, {key: "silu"})
    return {"layer_types": full_every(size(raw, "full_attention_interval", 4), LINEAR, raw)}


def _dense(raw: Raw) -> LayerConfig:
    return llama_layer(raw, norm="rms+1", qk_norm=True, output_gate=True)


def _mixture(raw: Raw) -> LayerConfig:
    return dataclasses.replace(
        _dense(raw | {"intermediate_size": size(raw, "moe_intermediate_size")}),
        **routing(raw, "num_experts"),
        renormalise_routes=bool(raw["norm_topk_prob"]),
        shared_width=size(raw, "shared_expert_intermediate_size"),
    )


def _model(raw: Raw, layer: LayerConfig) -> TransformerConfig:
    key_heads, value_heads = size(raw, "linear_num_key_heads"), size(raw, "linear_num_value_heads")
    if value_heads % key_heads:
        raise ValueError(f"linear_num_value_heads ({value_heads}) is no multiple of linear_num_key_heads ({key_heads})")
    if FULL not in (kinds := layer_types(raw, LINEAR)):
        raise ValueError("layer_types holds no full_attention, and a model without any is not implemented")
    recurrence = Recurrence(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=size(raw, "linear_key_head_dim"),
        value_dim=size(raw, "linear_value_head_dim"),
        taps=size(raw, "linear_conv_kernel_dim"),
    )
    layers = tuple(layer if kind == FULL else dataclasses.replace(layer, recurrence=recurrence) for kind in kinds)
    # The three positions of M-RoPE are equal in text.
    rope = {key: value for key, value in rope_keys(raw).items() if not key.startswith("mrope_")}
    rotary = partial_rotary(raw, {"partial_rotary_factor": raw["partial_rotary_factor"] or 1.0} | rope, "channels")
    config = llama_model(raw | {"layer_types": None, "sliding_window": None}, layer, rotary)
    return dataclasses.replace(config, unlike=layers if LINEAR in kinds else ())


def _fused(config: TransformerConfig, by_head: bool) -> dict[str, tuple[dict[str, int], int]]:
    """For each of a recurrent layer's tensors that holds several of ours: their rows, and in how many turns they come.

    Qwen3.5 has all the queries, then all the keys. Qwen3-Next has everything of one key head, then of the next.
    """
    if not (sizes := next((layer.recurrence for layer in config.layers if layer.recurrence), None)):
        return {}
    keys, values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
    conv = {"conv1d.weight": ({"conv_q": keys, "conv_k": keys, "conv_v": values}, 1)}
    qkv = {"in_proj_q.weight": keys, "in_proj_k.weight": keys, "in_proj_v.weight": values}
    if not by_head:
        return conv | {"in_proj_qkv.weight": (qkv, 1)}
    return conv | {
        "in_proj_qkvz.weight": (qkv | {"in_proj_z.weight": values}, sizes.key_heads),
        "in_proj_ba.weight": (dict.fromkeys(("in_proj_b", "in_proj_a"), sizes.value_heads), sizes.key_heads),
    }


def _cut(name: str, tensor: Stored, rows: Sequence[int], turns: int) -> list[Stored]:
    if tensor.shape[0] != sum(rows):
        raise ValueError(f"{name} has {tensor.shape[0]} rows, but the config implies {sum(rows)}")
    edges = itertools.accumulate((count // turns for count in rows), initial=0)
    return [joined([x.sliced(0, slice(*span)) for x in tensor.split(turns)]) for span in itertools.pairwise(edges)]


def _taps(conv: Stored) -> Stored:
    """[channels, 1, taps] without its middle axis."""
    if len(conv.shape) != 3 or conv.shape[1] != 1:
        raise ValueError(f"conv1d.weight has shape {conv.shape}, and not (channels, 1, taps)")
    return Stored(conv.shape[::2], conv.dtype, lambda index: conv.read((index[0], slice(None), index[1]))[:, 0])


def _read(tensors: Tensors, config: TransformerConfig, by_head: bool = False) -> Tensors:
    tensors = renamed(tensors, NAMES)
    for whole, (parts, turns) in _fused(config, by_head).items():
        for owner in owners(tensors, whole):
            tensor = tensors.pop(owner + whole)
            cut = _cut(owner + whole, _taps(tensor) if "conv" in whole else tensor, list(parts.values()), turns)
            tensors |= {owner + part: view for part, view in zip(parts, cut, strict=True)}
    return read_experts(tensors, config) if config.layer.experts else tensors


def _write(values: Values, config: TransformerConfig, by_head: bool = False) -> Values:
    for whole, (parts, turns) in _fused(config, by_head).items():
        for owner in owners(values, next(iter(parts))):
            each = [np.split(values.pop(owner + part), turns) for part in parts]
            value = np.concatenate([rows for turn in zip(*each, strict=True) for rows in turn])
            values[owner + whole] = value[:, None] if "conv" in whole else value
    return renamed(write_one_by_one(values, config), undone(NAMES))


_SIZES = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MIXTURE = _SIZES | {"hidden_size": 2048, "num_key_value_heads": 2, "norm_topk_prob": True}
_MIXTURE |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
DENSE = Family(
    defaults=_SIZES
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4},
    implied=_implied,
    fixed={"attn_output_gate": True},
    reads=("partial_rotary_factor",),
    layer=_dense,
    model=_model,
    left_out=("visual.", "mtp."),
    read=_read,
    write=_write,
)
MIXTURE = dataclasses.replace(
    DENSE,
    defaults=_MIXTURE | {"num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8},
    fixed=DENSE.fixed | {"norm_topk_prob": True},
    layer=_mixture,
)
NEXT = dataclasses.replace(
    DENSE,
    defaults=_MIXTURE | {"vocab_size": 151936, "num_hidden_layers": 48, "num_experts": 512, "num_experts_per_tok": 10},
    layer=_mixture,
    read=lambda tensors, config: _read(tensors, config, by_head=True),
    write=lambda values, config: _write(values, config, by_head=True),
)
