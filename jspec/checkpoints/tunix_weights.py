"""The weights of Tunix's Llama 3, Qwen 2, Qwen 3 and Gemma 3, and qwix's LoRA for them, as checkpoints have them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jspec.checkpoints.families.family import Values
from jspec.checkpoints.lora import rounded_without_bias
from jspec.checkpoints.stored import in_memory
from jspec.parallel import hosts

LORA_A, LORA_B = "_lora_a", "_lora_b"  # qwix adds these to the name of the weight that they adapt
HEADS_FIRST = ("q_einsum", "kv_einsum", "qkv_einsum")  # Gemma's, whose axis of inputs is the last but one
# Parts of Tunix's names, and of the checkpoints' in their place. The first that fits is taken.
RENAMED = {
    "embedder.input_embedding": "embed_tokens",
    "final_norm": "norm",
    "attn._query_norm": "self_attn.q_norm",
    "attn._key_norm": "self_attn.k_norm",
    "attn.attn_vec_einsum": "self_attn.o_proj",
    "attn.q_einsum": "self_attn.q_proj",
    "attn.": "self_attn.",
    "pre_attention_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "_ffw_norm": "_feedforward_layernorm",
    "mlp.router": "mlp.gate",
}


def host_values(params: nnx.State) -> Values:
    """Returns the parameters by their dotted paths. What else a model's state holds is left out."""
    values = {}
    for path, value in jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.filter_state(params, nnx.Param))):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if "qvalue" in name:
            raise ValueError(f"{name} is a weight that qwix has quantised: leave weight_qtype out of the actor's rules")
        values[name] = np.asarray(hosts.to_host(value))
    return values


def is_factor(name: str) -> bool:
    return name.endswith((LORA_A, LORA_B))


def lora_scales(actor: nnx.Module, values: Values, alpha: float | None) -> dict[str, float]:
    """Returns alpha / rank for each adapted weight. qwix keeps its rules on the actor's class, and not in its state."""
    rules = getattr(getattr(actor, "_qwix_provider", None), "_rules", ())
    scales = {}
    for weight in (name.removesuffix(LORA_A) for name in values if name.endswith(LORA_A)):
        module = "/".join(weight.split(".")[:-1])
        stated = {getattr(rule, "alpha", None) for rule in _first_rules(rules, module)} - {None}
        if len(stated) != 1 and alpha is not None:
            stated = {alpha}
        if len(stated) != 1:
            raise ValueError(
                f"the actor does not show which alpha qwix gives {weight}: give lora_alpha to rollout_engine"
            )
        scales[weight] = stated.pop() / values[weight + LORA_A].shape[-1]
    return scales


def _first_rules(rules: Iterable[Any], module: str) -> Iterator[Any]:
    """Yields the rules that may decide a module's LoRA: qwix takes the first that fits the module and the operation."""
    for rule in rules:
        if re.fullmatch(rule.module_path, module):
            yield rule
            if not rule.op_names:
                return


def with_lora(base: Values, factors: Values, scales: Mapping[str, float], dtype: DTypeLike) -> Values:
    """Returns the base with qwix's factors merged in float32, for a model of type `dtype`."""
    merged = dict(base)
    for name, scale in scales.items():
        weight = base[name]
        if name + LORA_A not in factors or name + LORA_B not in factors:
            raise ValueError(f"the new weights lack the LoRA of {name}: give all of the actor's nnx.LoRAParam")
        if "embedder" in name or (".mlp." in name and weight.ndim == 3):
            raise ValueError(
                f"a LoRA of {name} cannot be merged: leave the embedder and the experts out of module_path"
            )
        a, b = (np.asarray(factors[name + part], np.float32) for part in (LORA_A, LORA_B))
        change = np.tensordot(a * scale, b, 1)  # its inputs come first
        if name.split(".")[-2] in HEADS_FIRST:
            change = np.moveaxis(change.reshape(weight.shape[-2], *weight.shape[:-2], -1), 0, -2)
        total = change.reshape(weight.shape) + weight.astype(np.float32)
        if dtype != np.float32 and weight.dtype in (jnp.bfloat16, dtype):
            matrix = in_memory(total.reshape(len(total), -1))
            total = rounded_without_bias(matrix, name, dtype).whole().reshape(weight.shape)
        merged[name] = total
    return merged


def checkpoint_names(values: Values) -> Values:
    found: Values = {}
    for path, value in values.items():
        old = next((old for old in RENAMED if old in path), "")
        name = re.sub(r"\.(w|kernel|scale)$", "", path.replace(old, RENAMED.get(old, ""), 1))
        found.update(_tensors(name, value, einsum="q_einsum" in old))
    return found


def _tensors(name: str, x: np.ndarray, einsum: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Tunix's matrices have their inputs first, and an axis of heads."""
    stem, _, last = name.rpartition(".")
    if last in ("kv_einsum", "qkv_einsum"):
        for letter, part in zip(last.removesuffix("_einsum"), x, strict=True):
            yield from _tensors(f"{stem}.{letter}_proj", part, einsum=True)
    elif last.endswith("_bias"):
        yield f"{stem}.{last.removesuffix('_bias')}_proj.bias", x.ravel()
    elif stem.endswith("mlp") and x.ndim == 3:
        yield from ((f"{stem}.experts.{number}.{last}.weight", own.T) for number, own in enumerate(x))
    elif x.ndim == 1 or name == "embed_tokens":
        yield f"{name}.weight", x
    else:
        x = x.swapaxes(0, 1) if einsum else x
        yield f"{name}.weight", (x.reshape(-1, x.shape[-1]) if last == "o_proj" else x.reshape(len(x), -1)).T
