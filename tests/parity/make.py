"""Remakes the expected logits with transformers: `pip install ".[peers]" && python -m tests.parity.make`.

The weights follow from their names, so only each model's config, tensor shapes and outputs are stored.
Arguments name the cases to remake.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
TOKENS = np.random.RandomState(0).randint(0, 40, 45)
# Greedy answers start inside every window and past it, and end far past it.
PROMPTS, NEW_TOKENS = [TOKENS[:1].tolist(), TOKENS[1:6].tolist(), TOKENS[6:43].tolist()], 24

BASE = {
    "vocab_size": 40,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GEMMA = {
    "head_dim": 16,
    "num_hidden_layers": 4,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 24,
    "rope_parameters": GEMMA_ROPE,
}
HYBRID = {
    "num_hidden_layers": 6,
    "full_attention_interval": 3,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
SHARED = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 20,
}
MROPE = {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
S, F = "sliding_attention", "full_attention"
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": [S, F, S, F],
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 6,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": False,  # tied and random, it would only repeat itself
    "rope_parameters": {
        S: {"rope_type": "default", "rope_theta": 100.0},
        F: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1000.0},
    },
}
GEMMA4_SIDE = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 40, "use_double_wide_mlp": True}
GEMMA4_SIDE |= {"num_hidden_layers": 8, "layer_types": [S, S, F, S, F, S, S, F], "num_kv_shared_layers": 3}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_alpha": 1.5, "swiglu_limit": 1.0}
GPT_OSS |= {"head_dim": 16, "sliding_window": 6, "rope_parameters": YARN | {"rope_theta": 100.0, "truncate": False}}
SMOLLM3 = {"num_hidden_layers": 4, "no_rope_layer_interval": 2, "pad_token_id": 0, "tie_word_embeddings": False}
# What a multimodal type has beside its language model.
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "qwen3_5_moe": {"vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "patch_size": 2}},
    "gemma4": {
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        "audio_config": TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 16},
    },
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
        "audio_config": {},
    },
}
# These have greedy answers too.
RECENT = {
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5-moe": ("qwen3_5_moe", HYBRID | SHARED | {"num_hidden_layers": 3, "rope_parameters": MROPE | YARN}),
    "qwen3-next": ("qwen3_next", HYBRID | SHARED | {"num_hidden_layers": 3, "norm_topk_prob": False}),
    "gemma4-side": ("gemma4", GEMMA4 | GEMMA4_SIDE),
    "gemma4-moe": ("gemma4_text", GEMMA4_LARGE | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma4-unified": ("gemma4_unified", GEMMA4_LARGE),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "smollm3": ("smollm3", SMOLLM3),
}
CASES = {
    "gemma3": ("gemma3_text", GEMMA),
    "gpt2": ("gpt2", {"vocab_size": 41, "num_key_value_heads": None, "intermediate_size": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "moe-qwen3": ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}),
    "moe-qwen3-renormalised": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True},
    ),
    "llama": ("llama", {}),
    "llama-gelu-dynamic": ("llama", {"hidden_act": "gelu", "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama-relu": ("llama", {"hidden_act": "relu"}),
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    "llama-llama3": (
        "llama",
        {"head_dim": 16, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3},
    ),
    "mistral-window": ("mistral", {"sliding_window": 8}),
    "qwen2-window": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3-yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN | {"rope_theta": 100.0}}),
    "qwen3-yarn-tuned": (
        "qwen3",
        {
            "head_dim": 16,
            "rope_parameters": YARN
            | {"rope_theta": 100.0, "beta_fast": 3, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5},
        },
    ),
}


def tensors(shapes):
    biased = any(name.endswith("sinks") for name in shapes)  # so heavily that a small embedding would decide nothing

    def draw(name, shape):
        x = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if biased and "embed_tokens" in name:
            return x
        if name.endswith("A_log"):  # from states that last for a token to ones that outlast the text
            return 1.5 * x - 2
        return x / np.sqrt(shape[-1]) if len(shape) > 1 else 0.3 * x + name.endswith(("weight", "scale", "scalar"))

    return {name: np.asarray(draw(name, shape), np.float32) for name, shape in shapes.items()}


def main(names):
    import torch
    from safetensors.numpy import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    @torch.no_grad()
    def logits_of(model, tokens):
        return model(torch.tensor(tokens)[None]).logits[0].numpy()

    def answer(model, prompt):
        tokens, logprobs = list(prompt), []
        for _ in range(NEW_TOKENS):
            last = logits_of(model, tokens)[-1]
            assert np.diff(np.sort(last)[-2:]) > 2e-4, "too near a tie to be a test"
            tokens.append(int(last.argmax()))
            logprobs.append(-np.log(np.exp(last - last.max()).sum()))
        return tokens[len(prompt) :], logprobs

    for name in names:
        (family, changes), kind = (CASES | RECENT)[name], AutoModelForCausalLM
        settings = {key: value for key, value in (BASE | changes).items() if value is not None}
        if family in TOWERS:
            settings = TOWERS[family] | {"text_config": settings, "tie_word_embeddings": False}
            kind = AutoModelForImageTextToText
        with tempfile.TemporaryDirectory() as folder:
            kind.from_config(AutoConfig.for_model(family, **settings)).save_pretrained(folder)
            file = Path(folder) / "model.safetensors"
            shapes = {key: x.shape for key, x in load_file(file).items()}
            save_file(tensors(shapes), file, {"format": "pt"})
            model = kind.from_pretrained(folder, attn_implementation="eager").eval()
            outputs = {"logits": logits_of(model, TOKENS)}
            if name in RECENT:
                outputs["answers"], outputs["logprobs"] = zip(*(answer(model, x) for x in PROMPTS), strict=True)
            config = (Path(folder) / "config.json").read_text()
        np.savez_compressed(HERE / f"{name}.npz", config=config, shapes=json.dumps(shapes), **outputs)


def load(name):
    """The config, the tensors, and transformers' logits on TOKENS."""
    stored = np.load(HERE / f"{name}.npz")
    return json.loads(stored["config"].item()), tensors(json.loads(stored["shapes"].item())), stored["logits"]


def answers(name):
    """transformers' greedy tokens after each of PROMPTS, and their log-probabilities."""
    stored = np.load(HERE / f"{name}.npz")
    return stored["answers"].tolist(), stored["logprobs"]


if __name__ == "__main__":
    main(sys.argv[1:] or CASES | RECENT)
