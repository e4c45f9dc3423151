"""New values for a network that is already placed, and perhaps quantised, so that its programs still suit it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import from_layout, kv_heads_of
from jspec.checkpoints.model import canonical_tensors, renamed
from jspec.checkpoints.stored import Stored, in_memory
from jspec.checkpoints.tensors import fill
from jspec.checkpoints.writing import Values
from jspec.models.linear import QuantizedWeight
from jspec.models.quantization import named_matrices, widened
from jspec.models.transformer import Transformer
from jspec.models.weights import Net, is_stacked, named_weights, tensor_names, tensor_shapes
from jspec.parallel import hosts

OWNER = "the new weights"


def updated(old: Transformer, given: Any, quantize: str | None) -> Transformer:
    """`given` is a model, a mapping of its checkpoint's names, or a checkpoint. The result shares no array with it."""
    empty = Transformer(old.config, old.dtype, old.placement)
    if isinstance(given, Transformer):
        _check_config(given, old)
        if _layout(given) == _layout(old):
            return _with_leaves(old, jax.device_put(jax.tree.leaves(given), may_alias=False))
        tensors = {name: in_memory(x) for name, x in canonical_values(given, empty).items()}
    elif isinstance(given, Mapping) and all(isinstance(name, str) and hasattr(x, "shape") for name, x in given.items()):
        kind = Checkpoint(old.config.source).config["model_type"] if old.config.source else "llama"
        tensors = renamed({name: in_memory(_on_host(x)) for name, x in given.items()}, kind, old.config)
    elif isinstance(given, str | os.PathLike):
        tensors = canonical_tensors(Checkpoint(given), old.config)
    else:
        raise ValueError(
            f"a {type(given).__name__} is no model: give one from load_model, "
            "a flat mapping from the checkpoint's names to arrays, or a folder"
        )
    return refilled(old, empty, tensors, quantize)


def refilled(old: Net, empty: Net, tensors: dict[str, Stored], quantize: str | None) -> Net:
    new = fill(empty, tensors, OWNER, quantize)
    if _layout(new) != _layout(old):
        raise ValueError(f"{OWNER} are not quantised as those that were loaded: make a new LLM for them")
    return _with_leaves(old, jax.tree.leaves(new))


def canonical_values(network: Any, empty: Any) -> Values:
    """A network's tensors on the host, as its checkpoint has them. Quantised ones are multiplied out."""
    weights, shapes, values = named_weights(empty), tensor_shapes(empty), {}
    held = named_weights(network) | named_matrices(network)
    for name, weight in weights.items():
        own = held[name]
        value = hosts.to_host(widened(own, network.placement) if isinstance(own, QuantizedWeight) else own.get_value())
        for tensor, x in zip(tensor_names(name, weight), value if is_stacked(weight) else [value], strict=True):
            values[tensor] = from_layout(x, shapes[tensor], kv_heads_of(empty.config, tensor))
    return values


def _on_host(value: Any) -> np.ndarray:
    return value.detach().float().cpu().numpy() if hasattr(value, "detach") else np.asarray(hosts.to_host(value))


def _check_config(given: Transformer, old: Transformer) -> None:
    for name in (field.name for field in dataclasses.fields(old.config) if field.name != "source"):
        if getattr(given.config, name) != getattr(old.config, name):
            raise ValueError(f"{OWNER} are of another model, whose {name} differs: make a new LLM for them")


def _layout(network: Any) -> list[tuple]:
    def place(x: Any) -> Any:
        return x.sharding.devices_indices_map(x.shape) if isinstance(x, jax.Array) else None

    return [(path, x.shape, x.dtype, place(x)) for path, x in jax.tree.leaves_with_path(network)]


def _with_leaves(old: Net, leaves: list[jax.Array]) -> Net:
    before, structure = jax.tree.flatten(old)
    return jax.block_until_ready(jax.tree.unflatten(structure, jax.device_put(leaves, [x.sharding for x in before])))
