"""From a Hugging Face `config.json` to our configs. A key that would change the maths is honoured or refused."""

import dataclasses

from jspec.checkpoints.families import TEXT_MODELS, family_of
from jspec.checkpoints.keys import Raw, refuse_other_values
from jspec.models.config import LayerConfig, TransformerConfig

# The one value of each key that is implemented, unless a family says otherwise. Null counts as absent.
_UNSET = ["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"]
_UNSET += ["dual_chunk_attention_config", "attention_chunk_size"]
_OFF = ["rope_interleaved", "use_bidirectional_attention", "scale_attn_by_inverse_layer_idx", "add_cross_attention"]
FIXED: Raw = dict.fromkeys(_UNSET) | dict.fromkeys(_OFF, False) | {"is_causal": True, "scale_attn_weights": True}
FIXED |= {"partial_rotary_factor": 1.0, "decoder_sparse_step": 1, "mlp_only_layers": [], "per_layer_config": {}}


def transformer_config(raw: Raw, source: str | None = None) -> TransformerConfig:
    architecture, raw = (raw.get("architectures") or ["ForCausalLM"])[0], with_defaults(raw)
    if not architecture.endswith(("ForCausalLM", "Model", "ForConditionalGeneration")):
        raise ValueError(f"the architecture {architecture} is not a causal language model")
    return dataclasses.replace(family_of(raw["model_type"]).model(raw, layer_config(raw)), source=source)


def layer_config(raw: Raw) -> LayerConfig:
    """Of a config `with_defaults`. Where layers are unlike, one that attends to everything."""
    return family_of(raw["model_type"]).layer(raw)


def with_defaults(raw: Raw) -> Raw:
    """In Llama's spelling, with what transformers assumes for absent keys."""
    family = family_of(raw.get("model_type"))
    raw = family.defaults | raw | text_model(raw)
    raw |= {ours: raw[theirs] for theirs, ours in family.aliases.items() if theirs in raw}
    refuse_other_values(raw, {key: value for key, value in (FIXED | family.fixed).items() if key not in family.reads})
    return raw | family.implied(raw)


def text_model(raw: Raw) -> Raw:
    """The config of the language model inside a multimodal one."""
    if raw["model_type"] not in TEXT_MODELS:
        return raw
    (model_type, architecture), text = TEXT_MODELS[raw["model_type"]], raw.get("text_config") or {}
    # Either level may say that the head is tied, and the other hold a default.
    ties = [level["tie_word_embeddings"] for level in (raw, text) if "tie_word_embeddings" in level]
    tied = {"tie_word_embeddings": any(ties)} if ties else {}
    return text | tied | {"model_type": model_type, "architectures": [architecture]}
