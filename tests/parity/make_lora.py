"""Writes lora.npz: tiny bases, the adapters that peft saves for them, and the logits of peft's own model.

Needs torch and peft. It was last run with peft 0.22.0 and transformers 5.27.1.
"""

import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "vocab_size": 16, "head_dim": 4}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0}
BASES = {
    "llama": transformers.LlamaConfig(**SIZES, tie_word_embeddings=False),
    "tied": transformers.Qwen2Config(**SIZES, tie_word_embeddings=True),
    "gemma3": transformers.Gemma3TextConfig(**SIZES),
    "gpt2": transformers.GPT2Config(n_embd=8, n_head=2, n_layer=2, vocab_size=16, n_positions=16),
}
EVERY = {"target_modules": "all-linear"}
RANKS = {
    "rank_pattern": {"q_proj": 3, r"layers\.1\.mlp\..*": 1, "proj": 7},
    "alpha_pattern": {"v_proj": 9, "0.mlp.up_proj": 1},
}
CASES = {
    "plain": ("llama", EVERY),
    "rslora": ("llama", EVERY | {"use_rslora": True}),
    "patterns": ("llama", EVERY | RANKS),
    "rslora-patterns": ("llama", EVERY | RANKS | {"use_rslora": True}),
    "some-layers": ("llama", {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]}),
    "dora": ("llama", EVERY | {"use_dora": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "embeddings-dora": ("llama", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "saved-modules": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}),
    "more-tokens": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    "eva": ("llama", EVERY | {"init_lora_weights": "eva", "eva_config": peft.EvaConfig()}),
    "orthogonal": ("llama", EVERY | {"init_lora_weights": "orthogonal"}),
    "mica": ("llama", EVERY | {"init_lora_weights": "mica"}),
    "biases": ("tied", EVERY | {"bias": "all"}),
    "tied-head": ("tied", {"target_modules": ["lm_head"]}),
    "tied-embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied-both": ("tied", {"target_modules": ["embed_tokens", "v_proj"], "ensure_weight_tying": True}),
    "tied-copy": ("tied", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]}),
    "tied-copies": (
        "tied",
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tied-more-tokens": ("tied", {"target_modules": ["v_proj"]}),
    "gemma3": ("gemma3", {"target_modules": ["embed_tokens", "q_proj", "up_proj"]}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "gpt2-dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "gpt2-head": ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
}


def keep(folder: Path, under: str) -> None:
    for path in folder.iterdir():
        if path.suffix in (".json", ".safetensors"):
            content = path.read_bytes().replace(f"{root}/".encode(), b"")
            arrays[f"{under}/{path.name}"] = np.frombuffer(content, np.uint8)


torch.manual_seed(0)
tokens = torch.randint(1, 16, (1, 12))
arrays = {"tokens": tokens[0].numpy()}
with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
    root = Path(temporary)
    for name, config in BASES.items():
        model = transformers.AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
        model.save_pretrained(root / name)
        keep(root / name, f"bases/{name}")
    for name, (base, settings) in CASES.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(root / base)
        if "more-tokens" in name:
            model.resize_token_embeddings(19, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, task_type="CAUSAL_LM", **settings)).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.2 * torch.randn_like(weight))
        model.save_pretrained(root / "adapters" / name)
        keep(root / "adapters" / name, f"adapters/{name}")
        arrays[f"logits/{name}"] = model(tokens).logits[0].numpy()
np.savez_compressed(Path(__file__).with_name("lora.npz"), **arrays)
