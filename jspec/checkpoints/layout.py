"""From a network's canonical weights to the arrays that a mesh holds, each read straight into its shards.

On one device nothing changes. On more, a vocabulary is padded to split evenly, KV heads are repeated if there are fewer
than devices, and layer j of every pipeline stage is joined into one.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec import progress
from jspec.checkpoints.stored import Stored, in_memory, joined
from jspec.models.weights import Net, is_weight, map_weights, named_weights

# Splitting a layer adds two all-reduces of about 10 microseconds, in which a chip reads some tens of megabytes.
SMALLEST_SPLIT_LAYER_BYTES = 64 << 20


def as_drafter(network: Any) -> Any:
    """Narrows a placement: the cache follows the context axis, and the weights are replicated unless large."""
    layer_bytes = sum(w.size * w.dtype.itemsize for w in named_weights(network.layers[-1]).values())
    divides = not network.config.layer.divisible(1).objection("tensor", network.placement.size("tensor"))
    axes = ("context", "tensor") if divides and layer_bytes >= SMALLEST_SPLIT_LAYER_BYTES else ("context",)
    return network.replace(placement=dataclasses.replace(network.placement, axes=axes))


def distribute(network: Net, tensors: dict[str, Stored], description: str) -> Net:
    network, tensors = _arrange(network, tensors)

    def load(name: str, weight: nnx.Variable) -> jax.Array:
        def shard(index: Any) -> np.ndarray:
            return np.ascontiguousarray(tensors[name].read(index), weight.dtype)

        advance()
        return jax.block_until_ready(jax.make_array_from_callback(tensors[name].shape, network.sharding(weight), shard))

    with progress.step(description, len(named_weights(network))) as advance:
        return map_weights(load, network)


def abstract(network: Net) -> Net:
    """Shapes with their shardings: enough to compile against."""
    nothing = {name: in_memory(np.broadcast_to(np.int8(0), w.shape)) for name, w in named_weights(network).items()}
    network, tensors = _arrange(network, nothing)
    return map_weights(
        lambda n, w: jax.ShapeDtypeStruct(tensors[n].shape, w.dtype, sharding=network.sharding(w)), network
    )


def moved(network: Net) -> Net:
    """Puts canonical weights where the network's placement now says."""
    tensors = {name: in_memory(np.asarray(weight[...])) for name, weight in named_weights(network).items()}
    return distribute(network, tensors, "Splitting the weights")


def to_layout(value: jax.Array, placed: nnx.Variable, kv_heads: int) -> jax.Array:
    """As `distribute` does for the tensor axis, but with a gradient."""
    if value.shape == placed.shape:
        return value
    if placed.dims[0] == "vocab":
        return jnp.pad(value, ((0, placed.shape[0] - len(value)), (0, 0)))
    copies = placed.shape[0] // len(value)
    return jnp.repeat(value.reshape(kv_heads, -1), copies, axis=0).reshape(placed.shape)


def from_layout(value: np.ndarray, canonical: nnx.Variable, kv_heads: int) -> np.ndarray:
    if value.shape == canonical.shape or canonical.dims[0] == "vocab":
        return value[: canonical.shape[0]]
    return value.reshape(kv_heads, len(value) // canonical.shape[0], -1)[:, 0].reshape(canonical.shape)


def _arrange(network: Any, tensors: dict[str, Stored]) -> tuple[Any, dict[str, Stored]]:
    devices, stages, kv_heads = (
        network.placement.size("tensor"),
        network.placement.size("pipeline"),
        network.config.layer.kv_heads,
    )

    def fit(tensor: Stored, first_dim: str) -> Stored:
        if first_dim == "vocab" and (missing := -tensor.shape[0] % devices):
            return joined([tensor, in_memory(np.zeros((missing, *tensor.shape[1:]), tensor.dtype))])
        if first_dim == "kv_heads" and kv_heads < devices:
            return joined([head for head in tensor.split(kv_heads) for _ in range(devices // kv_heads)])
        return tensor

    tensors = {name: fit(tensors[name], weight.dims[0]) for name, weight in named_weights(network).items()}
    if stages == 1:
        return network, tensors

    def staged(weight: nnx.Variable) -> nnx.Variable:
        return nnx.Param(weight.get_value(), dims=(("stages", weight.dims[0]), *weight.dims[1:]))

    count = len(network.layers) // stages
    layers = [jax.tree.map(staged, network.layers[index], is_leaf=is_weight) for index in range(count)]
    for index, layer in enumerate(layers):
        for name in named_weights(layer):
            parts = [tensors[f"layers.{stage * count + index}.{name}"] for stage in range(stages)]
            tensors[f"layers.{index}.{name}"] = joined(parts)
    return network.replace(layers=nnx.List(layers)), tensors
