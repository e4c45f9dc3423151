"""From a network's canonical weights to the arrays that a mesh holds, each read straight into its shards.

Layers are stacked. On several devices, a vocabulary is padded to split evenly, and KV heads are repeated if there are
fewer than devices.
"""

import dataclasses
import math
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from jspec.checkpoints.memory import reserving
from jspec.checkpoints.quantized.shards import Form, steps_to_fill
from jspec.checkpoints.stored import Index, Stored, in_memory, joined
from jspec.models.linear import QuantizedWeight
from jspec.models.quantization import bits_for, is_quantized, map_matrices, named_matrices
from jspec.models.weights import Net, is_stacked, map_weights, named_weights, tensor_names, tensor_shapes, to_tensors
from jspec.runtime import progress
from pallas_kernels.matmul import Quantized, panel_for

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


def distribute(
    network: Net,
    tensors: dict[str, Stored],
    owner: str,
    quantize: str | None = None,
    stop: threading.Event | None = None,
) -> Net:
    """The host holds one shard of one weight at a time, which several threads read, already in its final form.

    Once `stop` is set, it raises `CancelledError`.
    """
    tensors, panel = _fitted(network, tensors), panel_for(network.placement.backend)
    forms = _forms(network, tensors, quantize)

    def unless_stopped(step: Callable[[], object]) -> None:
        if stop is not None and stop.is_set():
            raise CancelledError
        step()

    def read(name: str, weight: nnx.Variable, index: Index, device: jax.Device) -> Any:
        shape, names, form = tuple(x.stop - x.start for x in index), tensor_names(name, weight), forms.get(name)
        shard: Any
        if form:
            shard = form.blank(shape, panel, weight.dtype, _aligned)
        else:
            shard = _aligned(shape, _plain_dtype(name, weight, tensors))
        stack, names, index = (
            (shard, names[index[0]], index[1:])
            if is_stacked(weight)
            else (jax.tree.map(lambda x: x[None], shard), names, index)
        )
        own = [tensors[name] for name in names]
        if form:
            steps = steps_to_fill(stack, own, [n in form.kept for n in names], index, device)
        else:
            steps = (partial(tensor.read_into, index, part) for tensor, part in zip(own, stack, strict=True))
        list(readers.map(unless_stopped, steps))
        return shard

    def load(name: str, weight: nnx.Variable) -> Any:
        shape, sharding = _shape(name, weight, tensors), network.sharding(weight)
        holders, shards = defaultdict(list), []
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            holders[tuple(x.indices(size) for x, size in zip(index or (), shape, strict=True))].append(device)
        for bounds, devices in holders.items():
            shard = read(name, weight, tuple(slice(*x) for x in bounds), devices[0])
            shards += jax.block_until_ready([jax.device_put(shard, device, may_alias=True) for device in devices])
            del shard
        advance()

        def whole(*arrays: jax.Array) -> jax.Array:
            return jax.make_array_from_single_device_arrays(_whole(arrays[0].shape, shape, sharding), sharding, arrays)

        return jax.tree.map(whole, *shards)

    weights = named_weights(network)
    widened = [name for name, weight in weights.items() if name not in forms and _is_coded(name, weight, tensors)]
    with (
        reserving(_outline(network, tensors, forms), network, owner, quantize, widened),
        progress.step(f"Loading {owner}", len(weights)) as advance,
        ThreadPoolExecutor(READERS) as readers,
    ):
        return _filled(load, network)


def abstract(network: Net, tensors: dict[str, Stored] | None = None, quantize: str | None = None) -> Net:
    """The shapes that `distribute` gives, with their shardings: enough to compile against."""
    nothing = {name: in_memory(np.broadcast_to(np.int8(0), w.shape)) for name, w in tensor_shapes(network).items()}
    fitted = _fitted(network, tensors or nothing)
    return _outline(network, fitted, _forms(network, fitted, quantize))


def _outline(network: Net, fitted: dict[str, Stored], forms: dict[str, Form]) -> Net:
    panel = panel_for(network.placement.backend)

    def outline(name: str, weight: nnx.Variable) -> Any:
        shape, sharding = _shape(name, weight, fitted), network.sharding(weight)

        def whole(share: tuple[int, ...], dtype: np.dtype) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(_whole(share, shape, sharding), dtype, sharding=sharding)

        share = sharding.shard_shape(shape)
        if name in forms:
            return forms[name].blank(share, panel, weight.dtype, whole)
        return whole(share, _plain_dtype(name, weight, fitted))

    return _filled(outline, network)


def moved(network: Net) -> Net:
    """Puts canonical weights where the network's placement now says."""
    if is_quantized(network):
        raise ValueError("quantised weights cannot move to other devices: load them again, with the mesh")
    return distribute(network, {name: in_memory(x) for name, x in to_tensors(network).items()}, "the model")


def _forms(network: Net, tensors: dict[str, Stored], quantize: str | None) -> dict[str, Form]:
    """Of the matrices that will be quantised."""
    forms = {}
    for name, matrix in named_matrices(network).items():
        if isinstance(matrix, nnx.Param):
            inputs = network.sharding(matrix).shard_shape(_shape(name, matrix, tensors))[-1]
            own = {tensor: tensors[tensor] for tensor in tensor_names(name, matrix)}
            forms[name] = Form.of(own, inputs, bits_for(network, matrix, quantize))
    return {name: form for name, form in forms.items() if form}


def _plain_dtype(name: str, weight: nnx.Variable, tensors: dict[str, Stored]) -> np.dtype:
    """A quantised tensor that cannot stay so is multiplied out, and its products have more bits than bfloat16 holds."""
    return np.dtype(np.float32) if _is_coded(name, weight, tensors) else weight.dtype


def _is_coded(name: str, weight: nnx.Variable, tensors: dict[str, Stored]) -> bool:
    return any(tensors[tensor].coding for tensor in tensor_names(name, weight))


def _filled(value_of: Callable[[str, nnx.Variable], Any], network: Net) -> Net:
    """As `map_weights`, but a matrix's value may be `Quantized`."""
    values = {name: value_of(name, weight) for name, weight in named_weights(network).items()}
    plain = map_weights(lambda name, w: w.get_value() if isinstance(values[name], Quantized) else values[name], network)
    return map_matrices(
        lambda name, w: QuantizedWeight(x, w) if isinstance(x := values.get(name), Quantized) else w, plain
    )


def _whole(part: tuple[int, ...], shape: tuple[int, ...], sharding: NamedSharding) -> tuple[int, ...]:
    """The shape of an array of which each device has such a part, where it has a shard of one of `shape`."""
    return tuple(n * (size // own) for n, size, own in zip(part, shape, sharding.shard_shape(shape), strict=True))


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
            return tensor.padded(missing)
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
