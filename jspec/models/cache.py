"""The keys and values of committed tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.config import LayerConfig
from jspec.parallel.mesh import Placement
from pallas_kernels.native import library

DIMS = ("layers", "rows", "kv_heads", "slots", "head_dim")
COPIED_SLOTS = 64  # at a time, when a row is replaced


class Entries(NamedTuple):
    """The keys and values of one layer, or of all of them."""

    keys: Float[Array, "*layers rows kv_heads slots head_dim"]
    values: Float[Array, "*layers rows kv_heads slots head_dim"]

    @classmethod
    def stack(cls, layers: Sequence["Entries"]) -> "Entries":
        return cls(*map(jnp.stack, zip(*layers, strict=True)))

    def of(self, layer: ArrayLike) -> "Entries":
        return Entries(self.keys[layer], self.values[layer])

    def write(self, new: "Entries", slot: ArrayLike) -> "Entries":
        """Puts `new` at the same slot of every row."""
        return jax.tree.map(lambda old, x: lax.dynamic_update_slice_in_dim(old, x, slot, x.ndim - 2), self, new)


class SharedPrefix(NamedTuple):
    """In training, many rows draft from one sequence. Each sees its entries from `first` up to the row's length."""

    entries: Entries  # of each sequence, whose rows are consecutive
    first: Int[Array, " rows"]


class KVCache(struct.PyTreeNode):
    """Row r holds positions 0 to `length[r] - 1`. Later slots are scratch, so rejection erases nothing."""

    entries: Entries
    length: Int[Array, " rows"]
    placement: Placement = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, config: LayerConfig, layers: int, rows: int, slots: int, dtype: DTypeLike, placement: Placement
    ) -> "KVCache":
        """This device's share of an empty cache."""
        shape = (
            layers,
            rows,
            max(1, config.kv_heads // placement.size("tensor")),
            -(-slots // placement.size("context")),
            config.head_dim,
        )
        shapes = [jax.ShapeDtypeStruct(shape, dtype)] * 2
        if placement.backend.is_native and layers and slots:
            arrays = library.reserve(placement.backend, *shapes)
        else:
            arrays = [jnp.zeros(x.shape, x.dtype) for x in shapes]
        return cls(Entries(*arrays), jnp.zeros(rows, jnp.int32), placement)

    def specs(self) -> "KVCache":
        return jax.tree.map(lambda x: self.placement.spec(DIMS if x.ndim > 1 else ("rows",)), self)

    def scratch(self, slots: int) -> Entries:
        """Room for the entries of draft nodes, which are no part of the prefix."""
        return jax.tree.map(lambda x: jnp.zeros((*x.shape[:3], slots, x.shape[4]), x.dtype), self.entries)

    def with_row(self, row: Int[Array, ""], other: "KVCache") -> "KVCache":
        """Puts another cache's one row in this row's place. It copies only the slots that are filled."""
        size = min(COPIED_SLOTS, self.entries.keys.shape[3])

        def copy(index: Array, entries: Entries) -> Entries:
            part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * size, size, 3), other.entries)
            return jax.tree.map(
                lambda old, x: lax.dynamic_update_slice(old, x, (0, row, 0, index * size, 0)), entries, part
            )

        count = -(-other.length[0] // (size * self.placement.size("context")))
        entries = lax.fori_loop(0, count, copy, self.entries)
        return self.replace(entries=entries, length=self.length.at[row].set(other.length[0]))

    def append(
        self,
        block: Entries,
        count: Int[Array, " rows"],
        path: Int[Array, "rows steps"] | None = None,
        *,
        striped: bool = False,
    ) -> "KVCache":
        """Commits the first `count` of a block's entries, or of those on `path`, which compacts a tree.

        Each context shard takes the positions that are its own, unless the block is `striped` so already. Entries past
        `count` are written too, so the cache needs spare slots: JAX would shift a write that overruns.
        """
        shards, here = self.placement.size("context"), self.placement.index("context")
        if shards > 1 and not striped:
            steps = block.keys.shape[3] if path is None else path.shape[1]
            own = ((here - self.length) % shards)[:, None] + shards * jnp.arange(-(-steps // shards))
            path = own if path is None else jnp.take_along_axis(path, own, axis=1, mode="clip")

        if path is not None:
            block = jax.tree.map(
                lambda x: jnp.take_along_axis(x, path[None, :, None, :, None], axis=3, mode="clip"), block
            )
        write = scatter_rows if self.placement.device.platform == "gpu" and len(count) > 1 else write_rows
        entries = write(self.entries, block, (self.length - here + shards - 1) // shards)
        return self.replace(entries=entries, length=self.length + count)


def write_rows(entries: Entries, block: Entries, slots: Int[Array, " rows"]) -> Entries:
    """A row at a time, for all layers. A TPU would turn a scatter into a loop over layers, rows and heads."""

    def write_row(row: ArrayLike, entries: Entries) -> Entries:
        def write(cache: Array, new: Array) -> Array:
            return lax.dynamic_update_slice(cache, lax.dynamic_slice_in_dim(new, row, 1, 1), (0, row, 0, slots[row], 0))

        return jax.tree.map(write, entries, block)

    return write_row(0, entries) if len(slots) == 1 else lax.fori_loop(0, len(slots), write_row, entries)


def scatter_rows(entries: Entries, block: Entries, slots: Int[Array, " rows"]) -> Entries:
    """The same as one kernel for each array. Indexing the heads too keeps XLA from transposing the whole cache."""
    write_heads = jax.vmap(lambda old, x, slot: lax.dynamic_update_slice_in_dim(old, x, slot, 0), (0, 0, None))
    write_layers = jax.vmap(jax.vmap(write_heads), (0, 0, None))
    return jax.tree.map(lambda cache, new: write_layers(cache, new, slots), entries, block)
