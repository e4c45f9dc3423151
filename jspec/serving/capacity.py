"""How many rows the devices have room for, worked out from shapes before anything is allocated."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from rich.filesize import decimal

from jspec.decoding.drafter import Drafter
from jspec.decoding.state import State
from jspec.models.cache import KVCache
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.parallel.mesh import Placement
from jspec.runtime import host_memory
from jspec.serving.jobs import IDLE, Shape, bucket

LOGIT_COPIES = 4  # the target's and the drafter's, each before and after the row's settings
ROOMY_SLOTS, ROOMY_BYTES = 8192, 1 << 20
DEFAULT_SHARE = 0.7  # of the free memory; the rest is for the compiler and for what this estimate leaves out


class DoesNotFit(ValueError):
    """A request needs more memory than a device has."""


def most_useful_rows(placement: Placement) -> int:
    """Beyond this a pass is bound by arithmetic, and more rows only leave more of them idle at the end."""
    return (16 if placement.device.platform == "cpu" else 256) * placement.row_shards


def free_bytes(placement: Placement) -> int | None:
    """On one device, if it can tell. Simulated devices share the host's."""
    devices = placement.mesh.local_devices
    if devices[0].platform == "cpu":
        free = host_memory.free_bytes() // len(devices)
    else:
        reports = [device.memory_stats() or {} for device in devices]
        free = min(report.get("bytes_limit", 0) - report.get("bytes_in_use", 0) for report in reports)
    return int(hosts.agree(np.int32(max(0, free) >> 20))) << 20 or None


def row_bytes(target: Transformer, drafter: Drafter, slots: int, lazy: bool = True) -> int:
    """What one more row takes on each device that holds it. `lazy` counts the caches that take memory as they fill."""

    def is_lazy(node: Any) -> bool:
        return not lazy and isinstance(node, KVCache) and node.placement.backend.is_native

    state = jax.eval_shape(lambda idle: State.empty(target, drafter, idle), Shape(1, slots, 1).request([IDLE]))
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state, is_leaf=is_lazy) if not is_lazy(x))
    return size + LOGIT_COPIES * 4 * drafter.nodes * target.config.vocab


def roomy_slots(bytes_of: Callable[..., int], rows: int, needed: int, positions: int, spare: int) -> int:
    """Where an empty cache costs nothing, room for much longer rows than these, which will then compile nothing.

    A system may refuse far more addresses than it has memory, and a drafter's own arrays may not be lazy.
    """
    if jax.process_count() > 1:  # their memories may differ, and their programs must not
        return needed
    roomy = bucket(min(positions, ROOMY_SLOTS), 1)
    while roomy + spare > needed and (
        rows * bytes_of(roomy + spare) > host_memory.total_bytes() // 2
        or bytes_of(roomy + spare, False) - bytes_of(needed, False) > ROOMY_BYTES
    ):
        roomy //= 2
    return max(needed, roomy + spare)


def fit_rows(wanted: int, each: int, placement: Placement, tokens: int, may_shrink: bool) -> int:
    """The rows to decode at once. Prefill needs room for one more on each shard."""
    free, shards = free_bytes(placement), placement.row_shards
    if free is None:
        return wanted
    if may_shrink and (room := int(DEFAULT_SHARE * free) // each - 1) < wanted // shards:
        wanted = shards << max(0, max(1, room).bit_length() - 1)  # a power of two, so that few sizes are compiled
    if (needed := (wanted // shards + 1) * each) > free:
        room = (free // each - 1) * shards
        fewer = f"batch_size to {room}, or " if room > 0 else ""
        raise DoesNotFit(
            f"decoding {wanted} {'row' if wanted == 1 else 'rows'} of up to {tokens} tokens takes {decimal(needed)} on "
            f"each device, and {decimal(free)} is free: lower {fewer}max_new_tokens or max_length"
        )
    return wanted
