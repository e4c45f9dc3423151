"""GPT-2. Its matrices are stored as [inputs, outputs], with queries, keys and values in one."""

import dataclasses
import re
from functools import partial

import numpy as np

from jspec.checkpoints.families.family import Family, Tensors, Values, renamed, undone
from jspec.checkpoints.keys import Raw, llama_layer, llama_model
from jspec.models.config import TransformerConfig

NAMES = {
    "wte.": "embed_tokens.",
    "wpe.": "embed_positions.",
    ".ln_1.": ".input_layernorm.",
    ".ln_2.": ".post_attention_layernorm.",
    ".attn.c_proj.": ".self_attn.o_proj.",
    ".mlp.c_fc.": ".mlp.up_proj.",
    ".mlp.c_proj.": ".mlp.down_proj.",
}


def _implied(raw: Raw) -> Raw:
    inner = raw.get("n_inner") or 4 * raw.get("hidden_size", 0)
    return {"intermediate_size": inner, "attention_bias": True, "mlp_bias": True}


def _read(tensors: Tensors, config: TransformerConfig) -> Tensors:
    result: Tensors = {}
    for stored_name, tensor in renamed(tensors, {"transformer.": "", "ln_f.": "norm."} | NAMES).items():
        name = re.sub(r"^h\.", "layers.", stored_name)
        tensor = tensor.transposed() if name.startswith("layers.") else tensor
        if ".attn.c_attn." in name:
            for part, view in zip("qkv", tensor.split(3), strict=True):
                result[name.replace(".attn.c_attn.", f".self_attn.{part}_proj.")] = view
        elif not name.endswith((".attn.bias", ".attn.masked_bias")):  # the causal mask
            result[name] = tensor
    return result


def _write(values: Values, config: TransformerConfig) -> Values:
    for name in [name for name in values if ".q_proj." in name]:
        fused = np.concatenate([values.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
        values[name.replace("self_attn.q_proj", "attn.c_attn")] = fused
    values = {re.sub(r"^layers\.", "h.", n): x.T if n.startswith("layers.") else x for n, x in values.items()}
    return renamed({re.sub(r"^norm\.", "ln_f.", name): value for name, value in values.items()}, undone(NAMES))


GPT2 = Family(
    defaults={
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "n_positions": 1024,
        "tie_word_embeddings": True,
    },
    aliases={
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
    },
    implied=_implied,
    layer=partial(llama_layer, norm="layer", gated=False),
    model=lambda raw, layer: dataclasses.replace(llama_model(raw, layer), rotary=None),
    root="transformer.",
    read=_read,
    write=_write,
)
