"""Each family's config in one spelling, Llama's, with the values that transformers assumes for absent keys."""

from typing import Any

Raw = dict[str, Any]

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_MIXTURE = {"num_local_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
_GEMMA = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
FAMILIES: dict[str, Raw] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | _MIXTURE | {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen2": _QWEN | {"max_window_layers": 28},
    "qwen3": _QWEN | {"max_window_layers": 28, "head_dim": 128},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
    "gemma3": _GEMMA,
    "gemma3_text": _GEMMA,
    "gpt2": {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "n_positions": 1024,
        "tie_word_embeddings": True,
    },
}
ALIASES = {
    "gpt2": {
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
    },
    "qwen3_moe": {"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"},
    "gemma3_text": {"hidden_activation": "hidden_act"},
}


def respelt(raw: Raw) -> Raw:
    if raw["model_type"] == "gemma3":  # the text model inside a multimodal checkpoint
        raw = raw | raw.get("text_config", {}) | {"model_type": "gemma3_text"}
    family = raw["model_type"]
    raw = FAMILIES[family] | raw
    raw |= {ours: raw[theirs] for theirs, ours in ALIASES.get(family, {}).items() if theirs in raw}
    if family == "gpt2":
        inner = raw.get("n_inner") or 4 * raw.get("hidden_size", 0)
        return raw | {"intermediate_size": inner, "attention_bias": True, "mlp_bias": True}
    if family == "gemma3_text":
        return raw | _gemma_layers(raw)
    return raw | {"max_window_layers": 0} if family == "qwen3_moe" else raw


def _gemma_layers(raw: Raw) -> Raw:
    """Most layers have a window, and rotate with a base of their own that is never scaled."""
    every, by_kind = raw["sliding_window_pattern"], raw.get("rope_parameters") or {}
    kinds = ["sliding_attention" if (i + 1) % every else "full_attention" for i in range(raw["num_hidden_layers"])]
    local = {"rope_theta": raw["rope_local_base_freq"], "rope_scaling": None}
    return {
        "layer_types": raw.get("layer_types") or kinds,
        "rope_parameters": by_kind.get("full_attention", None if "sliding_attention" in by_kind else by_kind),
        "window_rope": local | {"rope_parameters": by_kind.get("sliding_attention")},
    }
