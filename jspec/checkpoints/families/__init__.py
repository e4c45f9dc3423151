"""The table of model families, by the `model_type` of their configs."""

from jspec.checkpoints.families import gemma3, gemma4, gpt2, gpt_oss, llama, qwen3_5
from jspec.checkpoints.families.family import Family

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_moe": llama.QWEN3_MOE,
    "qwen3_next": qwen3_5.NEXT,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_5_moe_text": qwen3_5.MIXTURE,
    "gemma3_text": gemma3.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.UNIFIED,
    "gpt_oss": gpt_oss.GPT_OSS,
    "smollm3": llama.SMOLLM3,
    "gpt2": gpt2.GPT2,
}
# For each multimodal type, the type and the architecture of its language model.
TEXT_MODELS = {
    "qwen3_5": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "gemma4": ("gemma4_text", "Gemma4ForCausalLM"),
    "gemma4_unified": ("gemma4_unified_text", "Gemma4UnifiedForCausalLM"),
}


def family_of(model_type: str | None) -> Family:
    known = FAMILIES | {whole: FAMILIES[text] for whole, (text, _) in TEXT_MODELS.items()}
    if model_type not in known:
        names = ", ".join(sorted(name for name in known if not name.endswith("_text")))
        raise ValueError(f"model_type {model_type!r} is not supported: jspec runs {names}")
    return known[model_type]
