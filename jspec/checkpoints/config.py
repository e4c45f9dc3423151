"""From a Hugging Face `config.json` to our configs. A key that would change the maths is honoured or refused."""

import math

from jspec.checkpoints.families import FAMILIES, Raw, respelt
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.rotary import Rotary
from jspec.runtime.validation import check_integer, check_number

# The one value of each key that is implemented. Null counts as absent.
_UNSET = ["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"]
_UNSET += ["dual_chunk_attention_config", "attention_chunk_size"]
_OFF = ["rope_interleaved", "use_bidirectional_attention", "scale_attn_by_inverse_layer_idx", "add_cross_attention"]
FIXED: Raw = dict.fromkeys(_UNSET) | dict.fromkeys(_OFF, False) | {"is_causal": True, "scale_attn_weights": True}
FIXED |= {"partial_rotary_factor": 1.0, "decoder_sparse_step": 1, "mlp_only_layers": []}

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


def transformer_config(raw: Raw, source: str | None = None) -> TransformerConfig:
    raw = with_defaults(raw)
    architecture = (raw.get("architectures") or ["ForCausalLM"])[0]
    if not architecture.endswith(("ForCausalLM", "Model", "Gemma3ForConditionalGeneration")):
        raise ValueError(f"the architecture {architecture} is not a causal language model")
    layer, gemma = layer_config(raw), raw["model_type"] == "gemma3_text"
    rotary = None if raw["model_type"] == "gpt2" else rotary_config(raw)
    return TransformerConfig(
        layer=layer,
        vocab=size(raw, "vocab_size"),
        max_positions=_max_positions(raw, rotary),
        windows=windows(raw),
        rotary=rotary,
        window_rotary=rotary_config(raw | raw["window_rope"]) if gemma else None,
        embedding_scale=math.sqrt(layer.width) if gemma else 1.0,
        tied=bool(raw.get("tie_word_embeddings")),
        source=source,
    )


def _max_positions(raw: Raw, rotary: Rotary | None) -> int:
    """Scaling stretches the context, which some configs count already: Gemma's, and those that name the original."""
    stated = size(raw, "max_position_embeddings")
    if rotary and rotary.scaling == "yarn":
        return max(stated, int(rotary.factor * rotary.original_positions))
    if rotary and rotary.scaling == "linear" and raw["model_type"] != "gemma3_text":
        rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        return max(stated, int(rotary.factor * size(rope, "original_max_position_embeddings", stated)))
    return stated


def with_defaults(raw: Raw) -> Raw:
    """In Llama's spelling, with what transformers assumes for absent keys."""
    if raw.get("model_type") not in FAMILIES:
        raise ValueError(f"model_type {raw.get('model_type')!r} is not supported: jspec runs {', '.join(FAMILIES)}")
    raw = respelt(raw)
    refuse_other_values(raw, FIXED)
    return raw


def refuse_other_values(raw: Raw, implemented: Raw) -> None:
    for key, value in implemented.items():
        if raw.get(key) not in (None, value):
            raise ValueError(f"the config sets {key} to {raw[key]!r}, which is not implemented")


def size(raw: Raw, key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise ValueError(f"the config lacks {key}")
    return check_integer(key, value, 1)


def layer_config(raw: Raw) -> LayerConfig:
    family, width, heads = raw["model_type"], size(raw, "hidden_size"), size(raw, "num_attention_heads")
    kv_heads, bias = size(raw, "num_key_value_heads", heads), bool(raw.get("attention_bias"))
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    activation = raw.get("hidden_act") or "silu"
    if activation not in ACTIVATIONS:
        raise ValueError(f"the config sets hidden_act to {activation!r}, which is not implemented")
    common: Raw = {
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
        "qk_norm": family in ("qwen3", "qwen3_moe", "gemma3_text"),
    }
    match family:
        case "qwen2":
            common |= {"qkv_bias": True, "output_bias": False}
        case "gpt2":
            common |= {"norm": "layer", "gated": False}
        case "gemma3_text":
            scale = check_number("query_pre_attn_scalar", raw["query_pre_attn_scalar"], 0, above=True) ** -0.5
            common |= {"norm": "rms+1", "output_norms": True, "attention_scale": scale}
        case "mixtral" | "qwen3_moe":
            experts = size(raw, "num_local_experts")
            per_token = check_integer("num_experts_per_tok", raw["num_experts_per_tok"], 1, experts)
            common |= {"experts": experts, "experts_per_token": per_token, "renormalise_routes": raw["norm_topk_prob"]}
    return LayerConfig(**common)


def windows(raw: Raw) -> tuple[int | None, ...]:
    num_layers, kinds = size(raw, "num_hidden_layers"), raw.get("layer_types")
    # transformers ignores a window in a Llama config, and in a Qwen config unless it is switched on.
    enabled = raw.get("sliding_window") is not None and raw.get("use_sliding_window", raw["model_type"] != "llama")
    window = size(raw, "sliding_window") if enabled else None
    if kinds is None:
        return tuple(window if index >= raw.get("max_window_layers", 0) else None for index in range(num_layers))
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types holds {unknown.pop()!r}, which is not implemented")
    if len(kinds) != num_layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {num_layers} layers")
    if window is None and "sliding_attention" in kinds:
        raise ValueError("layer_types asks for sliding_attention, but sliding_window is unset or switched off")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def rotary_config(raw: Raw) -> Rotary:
    """transformers 4 has `rope_theta` and `rope_scaling` at the top; 5 puts both under `rope_parameters`."""
    stated = {"rope_theta": raw.get("rope_theta")} | (raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    rope = {key: value for key, value in stated.items() if value is not None}
    refuse_other_values(rope, {"partial_rotary_factor": 1.0})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ROTARY_KEYS:
        raise ValueError(f"RoPE type {kind!r} is not implemented: jspec has {', '.join(ROTARY_KEYS)}")
    if unknown := set(rope) - ROTARY_KEYS[kind] - COMMON_ROTARY_KEYS - {"partial_rotary_factor"}:
        raise ValueError(f"the RoPE setting {sorted(unknown)[0]} is not implemented for type {kind!r}")

    def number(key: str, default: float | None = None) -> float:
        return check_number(key, rope.get(key, default), 0, above=True)

    base = number("rope_theta", (raw.get("rope_parameters") or {}).get("rope_theta", 10_000))
    if kind in ("default", "dynamic"):
        return Rotary(base)
    positions = size(raw, "max_position_embeddings")
    original = size(rope, "original_max_position_embeddings", size(raw, "original_max_position_embeddings", positions))
    factor = number("factor", positions / original if kind == "yarn" else None)
    if kind == "linear":
        return Rotary(base, kind, factor)
    if kind == "llama3":
        return Rotary(base, kind, factor, original, (number("low_freq_factor"), number("high_freq_factor")))

    def magnitude(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    both = rope.get("mscale") and rope.get("mscale_all_dim")
    implied = magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"]) if both else magnitude()
    turns = number("beta_slow", 1), number("beta_fast", 32)
    return Rotary(base, kind, factor, original, turns, rope.get("truncate", True), number("attention_factor", implied))
