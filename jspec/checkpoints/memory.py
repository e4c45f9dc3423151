"""Refuses weights that the devices have no room for, before any of them is read."""

import contextlib
import gc
import math
import threading
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from rich.filesize import decimal

from jspec.models.quantization import BITS, bits_for, named_matrices
from jspec.models.weights import Network, named_weights
from jspec.parallel.kernels import predates_ampere
from jspec.parallel.mesh import AXES, RULES, Placement
from jspec.runtime import host_memory
from pallas_kernels.matmul.quantized import GROUP

SCALE_BITS = 16 / GROUP  # for each weight that we round ourselves

# A target and its drafter are read at the same time. For each load under way: its devices, and the bytes it leaves.
_under_way: list[tuple[frozenset[jax.Device], int]] = []
_lock = threading.Lock()


def check_config_fits(network: Network, owner: str, quantize: str | None, stored_bits: int | None) -> None:
    """Refuses a network by its shapes alone, which are known before a download.

    A config does not say which matrices are quantised, so all are taken to have the checkpoint's fewest `stored_bits`.
    """
    _room_after(_least_bytes(network, quantize, stored_bits), network, owner, quantize)


@contextlib.contextmanager
def reserving(
    outline: Network, network: Network, owner: str, quantize: str | None, widened: Sequence[str]
) -> Iterator[None]:
    """Refuses the arrays of `outline` if they do not fit, and otherwise keeps other loads from counting on their room.

    `network` is the same one, before it was given those arrays' shapes. `widened` names its matrices that are stored
    quantised and will be held in float32.
    """
    with _lock:
        left = _room_after(_exact_bytes(outline), network, owner, quantize, widened)
        load = frozenset(network.placement.mesh.local_devices), left
        _under_way.append(load)
    try:
        yield
    finally:
        _under_way.remove(load)


def _room_after(needed: int, network: Network, owner: str, quantize: str | None, widened: Sequence[str] = ()) -> int:
    """Returns the bytes that would be left, or raises the refusal."""
    room = _room(network.placement)
    if needed > room:  # a model that the caller has dropped may only be waiting for the collector
        gc.collect()
        host_memory.release()
        room = _room(network.placement)
    if needed <= room:
        return room - needed
    holder = "this machine" if _is_host(network.placement) else f"each {network.placement.device.device_kind}"
    message = f"{owner} needs at least {decimal(needed)} for weights on {holder}, which has {decimal(room)} free: "
    message += ", or ".join(_ways_out(network, needed, quantize))
    if widened:
        message += f". {widened[0]} cannot stay quantised, and would be held in float32"
    if widened and network.placement.size("tensor") > 1:
        message += ", perhaps because the tensor axis cuts its groups: the pipeline and expert axes cut none"
    raise ValueError(message)


def _ways_out(network: Network, needed: int, quantize: str | None) -> Iterator[str]:
    if network.placement.axes != AXES:  # only a drafter keeps to some of the axes
        yield "use a smaller drafter, such as 'ngram'"
        yield "make the model smaller with quantize"
        return
    for kind in BITS:
        size = _least_bytes(network, kind, None, SCALE_BITS)
        if kind != quantize and size < needed:
            yield f"give LLM quantize={kind!r} (about {decimal(size)})"
    if getattr(network, "dtype", None) == jnp.float32:
        half = "float16" if predates_ampere(network.placement.device) else "bfloat16"
        yield f"give dtype={half!r}, which halves the weights that are not quantised"
    if _is_host(network.placement):
        yield "split it over several machines with a mesh"
    else:
        yield f"split it over more devices, as with mesh={{'tensor': {2 * network.placement.size('tensor')}}}"
    yield "use a smaller model"


def _is_host(placement: Placement) -> bool:
    """Whether the devices are a CPU's, which all draw on the host's memory."""
    return placement.traits.is_host


def _room(placement: Placement) -> int:
    """Returns the free bytes of the host, or of the fullest accelerator."""
    devices = placement.mesh.local_devices
    free = host_memory.most_bytes() if _is_host(placement) else min(map(_free_on_device, devices))
    promised = [left for theirs, left in list(_under_way) if _is_host(placement) or not theirs.isdisjoint(devices)]
    return min([free, *promised])


def _free_on_device(device: jax.Device) -> int:
    report = device.memory_stats() or {}
    if not report.get("bytes_limit"):  # some allocators keep no count, and then nothing can be refused
        return 1 << 62
    return report["bytes_limit"] - report.get("bytes_in_use", 0)


def _exact_bytes(outline: Network) -> int:
    """Returns the bytes on one accelerator, or on the host, where devices that hold the same shard share it."""
    total = 0
    for array in jax.tree.leaves(outline):
        shards = 1
        if _is_host(outline.placement):
            shards = len(set(map(str, array.sharding.addressable_devices_indices_map(array.shape).values())))
        total += shards * math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
    return total


def _least_bytes(network: Network, quantize: str | None, stored_bits: int | None, scale_bits: float = 0) -> int:
    """Returns a lower bound of `_exact_bytes`. `scale_bits` are added for each weight that `quantize` rounds."""
    placement = network.placement
    matrices = named_matrices(network)
    total = 0.0
    for name, weight in named_weights(network).items():
        bits: float = 8 * weight.dtype.itemsize
        if name in matrices and stored_bits:
            bits = stored_bits
        if name in matrices and (asked := bits_for(network, matrices[name], quantize)):
            bits = min(bits, asked + scale_bits)
        shards = math.prod(placement.size(RULES[dim]) for dim in weight.dims if dim in RULES)
        if _is_host(placement):
            shards = min(shards, jax.process_count())
        total += math.prod(weight.shape) * bits / 8 / shards
    return int(total)
