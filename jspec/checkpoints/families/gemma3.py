"""Gemma 3. Most layers have a window, and rotate with a base of their own that is never scaled."""

import dataclasses
import math

from jspec.checkpoints.families.family import Family, renamed, undone
from jspec.checkpoints.keys import (
    FULL,
    SLIDING,
    Raw,
    full_every,
    llama_layer,
    llama_model,
    positive,
    rotary_config,
    size,
)
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.rotary import Rotary

SIZES = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
# Gemma's `post_attention_layernorm` is on attention's output. Llama's is on the MLP's input.
NAMES = {
    ".post_attention_layernorm.": ".attention_output_norm.",
    ".pre_feedforward_layernorm.": ".post_attention_layernorm.",
    ".post_feedforward_layernorm.": ".mlp_output_norm.",
}


def gemma_model(raw: Raw, layer: LayerConfig, rotary: Rotary, window_rotary: Rotary) -> TransformerConfig:
    config = llama_model(raw, layer, rotary)
    # Its configs count the context that linear scaling gives.
    positions = size(raw, "max_position_embeddings") if rotary.scaling == "linear" else config.max_positions
    scale = math.sqrt(layer.width)
    return dataclasses.replace(config, max_positions=positions, window_rotary=window_rotary, embedding_scale=scale)


def _layer(raw: Raw) -> LayerConfig:
    scale = positive(raw, "query_pre_attn_scalar") ** -0.5
    return llama_layer(raw, norm="rms+1", output_norms=True, qk_norm=True, attention_scale=scale)


def _model(raw: Raw, layer: LayerConfig) -> TransformerConfig:
    by_kind = raw.get("rope_parameters") or {}
    full = raw | {"rope_parameters": by_kind.get(FULL, None if SLIDING in by_kind else by_kind)}
    local = {"rope_theta": raw["rope_local_base_freq"], "rope_scaling": None, "rope_parameters": by_kind.get(SLIDING)}
    return gemma_model(full, layer, rotary_config(full), rotary_config(raw | local))


GEMMA3 = Family(
    defaults=SIZES
    | {"vocab_size": 262208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256, "sliding_window": 4096}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    aliases={"hidden_activation": "hidden_act"},
    implied=lambda raw: {"layer_types": full_every(size(raw, "sliding_window_pattern", 6), SLIDING, raw)},
    layer=_layer,
    model=_model,
    left_out=("vision_tower.", "multi_modal_projector."),
    read=lambda tensors, config: renamed(tensors, NAMES),
    write=lambda values, config: renamed(values, undone(NAMES)),
)
