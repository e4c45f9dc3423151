"""Copies of recurrent states. A hybrid model can go on from a cached prefix only where it has one."""

from collections import OrderedDict
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool

from jspec.models.states import States
from jspec.models.unlike import Caches
from jspec.parallel import hosts
from jspec.parallel.mapping import shard_map
from jspec.parallel.mesh import AXES, Placement
from jspec.serving.pages import Lease, Name

Key = tuple[int, int, Name]  # a shard of the rows, a length, and the name of the text so far
Snapshot = list[States]


class Snapshots:
    """Keeps the `most` that were used last."""

    def __init__(self, placement: Placement, most: int) -> None:
        self.placement, self.most = placement, most
        self._kept = OrderedDict[Key, Snapshot]()

    def find(self, shard: int, lease: Lease, limit: int) -> tuple[int, Snapshot | None]:
        """The longest beginning of a row's text, up to `limit`, that has one."""
        for length in sorted({length for _, length, _ in self._kept if length <= limit}, reverse=True):
            if (key := (shard, length, lease.name(length + 1))) in self._kept:
                self._kept.move_to_end(key)
                return length, self._kept[key]
        return 0, None

    def take(self, cache: Caches, row: int, key: Key, replacing: Key | None = None) -> None:
        for old in (replacing, key):
            self._kept.pop(old, None)  # type: ignore[arg-type]
        while len(self._kept) >= self.most:
            self._kept.popitem(last=False)
        self._kept[key] = _taken(_states(cache), self._only(row, cache), self.placement)

    def restore(self, cache: Caches, row: int, snapshot: Snapshot) -> Caches:
        """Consumes the cache's states."""
        new = iter(_restored(_states(cache), self._only(row, cache), snapshot, self.placement))
        return Caches(tuple(next(new) if isinstance(part, States) else part for part in cache.parts))

    def _only(self, row: int, cache: Caches) -> Array:
        return hosts.to_devices(np.arange(len(cache.length)) == row, self.placement.sharding(("rows",)))


def _states(cache: Caches) -> list[States]:
    return [part for part in cache.parts if isinstance(part, States)]


@partial(jax.jit, static_argnames="placement")
def _taken(states: list[States], chosen: Bool[Array, " rows"], placement: Placement) -> Snapshot:
    """Each device keeps its own share. On the other shards of the rows, that is of no use."""

    def on_device(states: list[States], chosen: Array) -> Any:
        return jax.tree.map(lambda x: x[chosen.argmax(), None], states)

    return shard_map(on_device, placement.mesh, placement.spec(("rows",)), PartitionSpec(AXES))(states, chosen)


@partial(jax.jit, static_argnames="placement", donate_argnames="states")
def _restored(states: list[States], chosen: Bool[Array, " rows"], snapshot: Snapshot, placement: Placement) -> Any:
    def on_device(states: list[States], chosen: Array, snapshot: Snapshot) -> Any:
        row = jnp.where(chosen.any(), chosen.argmax(), len(chosen))
        return jax.tree.map(lambda x, kept: x.at[row].set(kept[0], mode="drop"), states, snapshot)

    by_row = placement.spec(("rows",))
    in_specs = by_row, by_row, PartitionSpec(AXES)
    return shard_map(on_device, placement.mesh, in_specs, by_row)(states, chosen, snapshot)
