"""Each family's tensors under our names, which are Llama's, and back."""

import re
from typing import Any

import numpy as np

from jspec.checkpoints.stored import Stored, stacked
from jspec.models.config import TransformerConfig

Tensors = dict[str, Stored]

MIXTRAL = {"block_sparse_moe.": "mlp.", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
# Gemma's `post_attention_layernorm` is on attention's output. Llama's is on the MLP's input.
GEMMA = {
    "language_model.": "",
    "model.": "",
    "post_attention_layernorm": "attention_output_norm",
    "pre_feedforward_layernorm": "post_attention_layernorm",
    "post_feedforward_layernorm": "mlp_output_norm",
}
GPT2 = {
    "transformer.": "",
    "wte.": "embed_tokens.",
    "wpe.": "embed_positions.",
    "ln_f.": "norm.",
    ".ln_1.": ".input_layernorm.",
    ".ln_2.": ".post_attention_layernorm.",
    ".attn.c_proj.": ".self_attn.o_proj.",
    ".mlp.c_fc.": ".mlp.up_proj.",
    ".mlp.c_proj.": ".mlp.down_proj.",
}


def canonical_names(tensors: Tensors, family: str, config: TransformerConfig) -> Tensors:
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    if family == "gpt2":
        return _gpt2(_renamed(tensors, GPT2))
    if family.startswith("gemma3"):
        text = {n: t for n, t in tensors.items() if not n.startswith(("vision_tower.", "multi_modal_projector."))}
        return _renamed(text, GEMMA)
    return _experts(_renamed(tensors, MIXTRAL), config) if config.layer.experts else tensors


def published_names(values: dict[str, np.ndarray], family: str) -> dict[str, np.ndarray]:
    """The inverse of `canonical_names`."""
    values = dict(values)
    for name in [name for name, value in values.items() if value.ndim == 3]:
        prefix, _, matrix = name.rpartition(".")
        values |= {f"{prefix}.experts.{expert}.{matrix}.weight": x for expert, x in enumerate(values.pop(name))}
    if family == "gpt2":
        for name in [name for name in values if ".q_proj." in name]:
            fused = np.concatenate([values.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
            values[name.replace("self_attn.q_proj", "attn.c_attn")] = fused
        values = {re.sub(r"^layers\.", "h.", n): x.T if n.startswith("layers.") else x for n, x in values.items()}
        values = {re.sub(r"^norm\.", "ln_f.", name): value for name, value in values.items()}
    theirs = {"gpt2": GPT2, "gemma3_text": GEMMA, "mixtral": MIXTRAL}.get(family, {})
    inverse = {ours: name for name, ours in reversed(theirs.items()) if ours not in ("", "norm.")}
    values = _renamed(values, {".mlp.router": ".mlp.gate.weight"} | inverse)
    root = "transformer." if family == "gpt2" else "model."
    return {name if name == "lm_head.weight" else root + name: value for name, value in values.items()}


def _renamed(tensors: dict[str, Any], replacements: dict[str, str]) -> dict[str, Any]:
    for old, new in replacements.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def _gpt2(tensors: Tensors) -> Tensors:
    """Its matrices are stored as [inputs, outputs], with queries, keys and values in one."""
    result: Tensors = {}
    for stored_name, tensor in tensors.items():
        name = re.sub(r"^h\.", "layers.", stored_name)
        tensor = tensor.transposed() if name.startswith("layers.") else tensor
        if ".attn.c_attn." in name:
            for part, view in zip("qkv", tensor.split(3), strict=True):
                result[name.replace(".attn.c_attn.", f".self_attn.{part}_proj.")] = view
        elif not name.endswith((".attn.bias", ".attn.masked_bias")):  # the causal mask
            result[name] = tensor
    return result


def _experts(tensors: Tensors, config: TransformerConfig) -> Tensors:
    """Experts are stored one by one, or by transformers 5 as one tensor with the gate and the up projection fused."""
    tensors = _renamed(tensors, {".mlp.gate.weight": ".mlp.router", ".mlp.experts.down_proj": ".mlp.down_proj"})
    for prefix in (f"layers.{index}.mlp" for index in range(config.num_layers)):
        if fused := tensors.pop(f"{prefix}.experts.gate_up_proj", None):
            tensors[f"{prefix}.gate_proj"], tensors[f"{prefix}.up_proj"] = fused.split(2, axis=1)
            continue
        for matrix in ("gate_proj", "up_proj", "down_proj"):
            names = [f"{prefix}.experts.{expert}.{matrix}.weight" for expert in range(config.layer.experts)]
            for name in names:
                if name not in tensors or tensors[name].shape != tensors[names[0]].shape:
                    raise ValueError(f"the expert's tensor {name} is missing, or has another shape than its siblings")
            tensors[f"{prefix}.{matrix}"] = stacked([tensors.pop(name) for name in names])
    return tensors
