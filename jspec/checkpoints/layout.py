"""From a network's canonical weights to the arrays that a mesh holds, each read straight into its shards.

Layers are stacked. On several devices, a vocabulary is padded to split evenly, and KV heads are repeated if there are
fewer than devices.
"""

import dataclasses
import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.checkpoints.stored import Index, Stored, in_memory, joined
from jspec.models.weights import Net, is_stacked, map_weights, named_weights, tensor_names, tensor_shapes, to_tensors
from jspec.runtime import progress

READERS = 4
ALIGNMENT = 64  # bytes, at which a CPU device takes a host array without copying it

# Splitting a layer adds two all-reduces of about 10 microseconds, in which a chip reads some tens of megabytes.
SMALLEST_SPLIT_LAYER_BYTES = 64 << 20


def as_drafter(network: Any) -> Any:
    """Narrows a placement: the cache follows the context axis, and the weights are replicated unless large.

    Layers that read the target's cache are split as that is.
    """
    last = f"layers.{network.config.num_layers - 1}."
    layer_bytes = sum(w.size * w.dtype.itemsize for name, w in tensor_shapes(network).items() if name.startswith(last))
    layers = getattr(network.config, "unlike", ()) or [network.config.layer]
    divides = not any(layer.objection("tensor", network.placement.size("tensor")) for layer in layers)
    wanted = layer_bytes >= SMALLEST_SPLIT_LAYER_BYTES or network.config.layer.borrows_from is not None
    axes = ("context", "tensor") if divides and wanted else ("context",)
    return network.replace(placement=dataclasses.replace(network.placement, axes=axes))


def distribute(network: Net, tensors: dict[str, Stored], description: str) -> Net:
    """The host holds one shard of one weight at a time, whose layers several threads read."""
    tensors = _fitted(network, tensors)

    def read(name: str, weight: nnx.Variable, index: Index, shape: tuple[int, ...]) -> np.ndarray:
        shard, names = _aligned(shape, weight.dtype), tensor_names(name, weight)
        parts, names, index = (shard, names[index[0]], index[1:]) if is_stacked(weight) else (shard[None], names, index)
        list(readers.map(lambda part, name: _copy(tensors[name].read(index), part), parts, names))
        return shard

    def load(name: str, weight: nnx.Variable) -> jax.Array:
        shape, sharding = _shape(name, weight, tensors), network.sharding(weight)
        holders, arrays = defaultdict(list), []
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            holders[tuple(x.indices(size) for x, size in zip(index or (), shape, strict=True))].append(device)
        for bounds, devices in holders.items():
            shard = read(name, weight, tuple(slice(*x) for x in bounds), sharding.shard_shape(shape))
            arrays += jax.block_until_ready([jax.device_put(shard, device, may_alias=True) for device in devices])
        advance()
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays)

    with progress.step(description, len(named_weights(network))) as advance, ThreadPoolExecutor(READERS) as readers:
        return map_weights(load, network)


def abstract(network: Net) -> Net:
    """Shapes with their shardings: enough to compile against."""
    nothing = {name: in_memory(np.broadcast_to(np.int8(0), w.shape)) for name, w in tensor_shapes(network).items()}
    tensors = _fitted(network, nothing)
    return map_weights(
        lambda n, w: jax.ShapeDtypeStruct(_shape(n, w, tensors), w.dtype, sharding=network.sharding(w)), network
    )


def moved(network: Net) -> Net:
    """Puts canonical weights where the network's placement now says."""
    return distribute(network, {name: in_memory(x) for name, x in to_tensors(network).items()}, "Splitting the weights")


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


def kv_heads_of(config: Any, name: str) -> int:
    """Of the layer that a tensor belongs to."""
    unlike = getattr(config, "unlike", ()) if name.startswith("layers.") else ()
    return (unlike[int(name.split(".")[1])] if unlike else config.layer).kv_heads


def _fitted(network: Any, tensors: dict[str, Stored]) -> dict[str, Stored]:
    devices = network.placement.size("tensor")

    def fit(name: str, first_dim: str) -> Stored:
        tensor = tensors[name]
        if first_dim == "vocab" and (missing := -tensor.shape[0] % devices):
            return joined([tensor, in_memory(np.zeros((missing, *tensor.shape[1:]), tensor.dtype))])
        if first_dim == "kv_heads" and (kv_heads := kv_heads_of(network.config, name)) < devices:
            return joined([head for head in tensor.split(kv_heads) for _ in range(devices // kv_heads)])
        return tensor

    return {name: fit(name, weight.dims[0]) for name, weight in tensor_shapes(network).items()}


def _shape(name: str, weight: nnx.Variable, tensors: dict[str, Stored]) -> tuple[int, ...]:
    return weight.shape[: is_stacked(weight)] + tensors[tensor_names(name, weight)[0]].shape


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def _copy(source: np.ndarray, to: np.ndarray) -> None:
    if source.dtype == to.dtype:  # NumPy copies its own types faster than bfloat16, and without Python's lock
        source, to = (x.view(f"u{x.itemsize}") for x in (source, to))
    np.copyto(to, source, "unsafe")
