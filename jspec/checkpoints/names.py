"""Each family's tensors under our names, which are Llama's."""

import re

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


def _renamed(tensors: Tensors, replacements: dict[str, str]) -> Tensors:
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
    for prefix in (f"layers.{index}.mlp" for index in range(config.depth)):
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
