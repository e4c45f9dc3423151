"""Writes tunix.npz: tiny checkpoints, beside what Tunix's own loaders make of them. Needs google-tunix 0.1.7."""

import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import load_file
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma3 import params_safetensors as gemma3_params
from tunix.models.llama3 import model as llama3
from tunix.models.llama3 import params as llama3_params
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen2 import params as qwen2_params
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params as qwen3_params

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.writing import write_model
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from jspec.parallel.mesh import Placement, make_mesh

OURS = {"num_hidden_layers": 1, "vocab_size": 5, "hidden_size": 6, "intermediate_size": 3, "head_dim": 2}
OURS |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
SIZES = {"num_layers": 1, "embed_dim": 6, "hidden_dim": 3, "head_dim": 2, "num_heads": 4, "num_kv_heads": 2}
REST = {"vocab_size": 5, "rope_theta": 10_000, "norm_eps": 1e-6}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1}
GEMMA = {"num_embed": 5, "sliding_window_size": 4}
FAMILIES = {
    "llama": ({}, llama3_params, llama3.ModelConfig(**SIZES, **REST)),
    "qwen2": ({}, qwen2_params, qwen2.ModelConfig(**SIZES, **REST)),
    "qwen3": ({}, qwen3_params, qwen3.ModelConfig(**SIZES, **REST)),
    "qwen3_moe": (EXPERTS | {"moe_intermediate_size": 3}, qwen3_params, qwen3.ModelConfig(**SIZES, **REST, **EXPERTS)),
    "gemma3_text": ({"tie_word_embeddings": True}, gemma3_params, gemma3.ModelConfig(**SIZES, **GEMMA)),
}

arrays, random = {}, np.random.default_rng(0)
for family, (changes, loader, theirs) in FAMILIES.items():
    raw, folder = OURS | changes | {"model_type": family}, Path(tempfile.mkdtemp())
    config = transformer_config(raw)
    shapes = tensor_shapes(Transformer(config, np.float32, Placement(make_mesh())))
    write_model(folder, raw, config, {name: random.normal(size=x.shape) for name, x in shapes.items()}, np.float32)
    arrays |= {f"{family}/stored/{name}": x for name, x in load_file(folder / "model.safetensors").items()}
    state = nnx.state(loader.create_model_from_safe_tensors(str(folder), theirs, dtype=np.float32), nnx.Param)
    for path, x in jax.tree.leaves_with_path(nnx.to_pure_dict(state)):
        arrays[f"{family}/tunix/{jax.tree_util.keystr(path, simple=True, separator='.')}"] = x
np.savez_compressed(Path(__file__).with_name("tunix.npz"), **arrays)
