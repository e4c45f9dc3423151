"""Remakes the expected logits with transformers: `pip install ".[peers]" && python -m tests.parity.make`.

The weights follow from their names, so only each model's config, tensor shapes and logits are stored.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
TOKENS = np.random.RandomState(0).randint(0, 40, 45)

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
    def draw(name, shape):
        x = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        return x / np.sqrt(shape[-1]) if len(shape) > 1 else 0.3 * x + name.endswith("weight")

    return {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}


def main():
    import torch
    from safetensors.numpy import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    for name, (family, changes) in CASES.items():
        settings = {key: value for key, value in (BASE | changes).items() if value is not None}
        with tempfile.TemporaryDirectory() as folder:
            AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).save_pretrained(folder)
            file = Path(folder) / "model.safetensors"
            shapes = {key: x.shape for key, x in load_file(file).items()}
            save_file(tensors(shapes), file, {"format": "pt"})
            model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
            with torch.no_grad():
                logits = model(torch.tensor(TOKENS)[None]).logits[0].numpy()
            config = (Path(folder) / "config.json").read_text()
        np.savez_compressed(HERE / f"{name}.npz", config=config, shapes=json.dumps(shapes), logits=logits)


def load(name):
    """The config, the tensors, and transformers' logits on TOKENS."""
    stored = np.load(HERE / f"{name}.npz")
    return json.loads(stored["config"].item()), tensors(json.loads(stored["shapes"].item())), stored["logits"]


if __name__ == "__main__":
    main()
