"""The keys and values of committed tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.config import LayerConfig
from jspec.parallel.mesh import Placement

DIMS = ("rows", ("stages", "kv_heads"), "slots", "head_dim")


class Entries(NamedTuple):
    """One layer's keys and values."""

    keys: Float[Array, "rows kv_heads slots head_dim"]
    values: Float[Array, "rows kv_heads slots head_dim"]

    def write(self, new: "Entries", slot: ArrayLike) -> "Entries":
        """Puts `new` at the same slot of every row."""
        return jax.tree.map(lambda old, x: lax.dynamic_update_slice_in_dim(old, x, slot, 2), self, new)


class SharedPrefix(NamedTuple):
    """In training, many rows draft from one sequence. Each sees its entries from `first` up to the row's length."""

    entries: Entries  # of each sequence, whose rows are consecutive
    first: Int[Array, " rows"]


Layers = tuple[Entries, ...]


class KVCache(struct.PyTreeNode):
    """Row r holds positions 0 to `length[r] - 1`. Later slots are scratch, so rejection erases nothing.

    Layers are separate arrays, because a kernel given a slice of a stack would get a copy.
    """

    layers: Layers
    length: Int[Array, " rows"]
    placement: Placement = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, config: LayerConfig, layers: int, rows: int, slots: int, dtype: DTypeLike, placement: Placement
    ) -> "KVCache":
        """This device's share of an empty cache."""
        shape = (
            rows,
            max(1, config.kv_heads // placement.size("tensor")),
            -(-slots // placement.size("context")),
            config.head_dim,
        )
        entries = tuple(Entries(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(layers))
        return cls(entries, jnp.zeros(rows, jnp.int32), placement)

    def specs(self) -> "KVCache":
        return jax.tree.map(lambda x: self.placement.spec(DIMS[: x.ndim]), self)

    def scratch(self, slots: int) -> Layers:
        """Room for the entries of draft nodes, which are no part of the prefix."""
        return jax.tree.map(lambda x: jnp.zeros((*x.shape[:2], slots, x.shape[3]), x.dtype), self.layers)

    def append(
        self,
        block: Layers,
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
            steps = block[0].keys.shape[2] if path is None else path.shape[1]
            own = ((here - self.length) % shards)[:, None] + shards * jnp.arange(-(-steps // shards))
            path = own if path is None else jnp.take_along_axis(path, own, axis=1, mode="clip")

        if path is not None:
            block = jax.tree.map(lambda x: jnp.take_along_axis(x, path[:, None, :, None], axis=2, mode="clip"), block)
        write = scatter_rows if self.placement.device.platform == "gpu" and len(count) > 1 else write_rows
        layers = write(self.layers, block, (self.length - here + shards - 1) // shards)
        return self.replace(layers=layers, length=self.length + count)


def write_rows(layers: Layers, block: Layers, slots: Int[Array, " rows"]) -> Layers:
    """One loop over the rows for all layers. A TPU would turn each layer's scatter into a loop over rows and heads."""

    def write_row(row: ArrayLike, layers: Layers) -> Layers:
        def write(cache: Array, new: Array) -> Array:
            return lax.dynamic_update_slice(cache, lax.dynamic_slice_in_dim(new, row, 1), (row, 0, slots[row], 0))

        return jax.tree.map(write, layers, block)

    return write_row(0, layers) if len(slots) == 1 else lax.fori_loop(0, len(slots), write_row, layers)


def scatter_rows(layers: Layers, block: Layers, slots: Int[Array, " rows"]) -> Layers:
    """The same as one kernel for each array. Indexing the heads too keeps XLA from transposing the whole cache."""
    write_head = jax.vmap(lambda old, x, slot: lax.dynamic_update_slice_in_dim(old, x, slot, 0), (0, 0, None))
    return jax.tree.map(lambda cache, new: jax.vmap(write_head)(cache, new, slots), layers, block)
