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


@struct.dataclass
class KVCache:
    """Row r holds positions 0 to `length[r] - 1`. Later slots are scratch, so rejection erases nothing.

    Layers are separate arrays, because a kernel given a slice of a stack would get a copy.
    """

    layers: tuple[Entries, ...]
    length: Int[Array, " rows"]
    placement: Placement = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, config: LayerConfig, layers: int, rows: int, slots: int, dtype: DTypeLike, placement: Placement
    ) -> "KVCache":
        """This device's share of an empty cache."""
        shape = (rows, max(1, config.kv_heads // placement.size("tensor")), slots, config.head_dim)
        entries = tuple(Entries(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(layers))
        return cls(entries, jnp.zeros(rows, jnp.int32), placement)

    def specs(self) -> "KVCache":
        return jax.tree.map(lambda x: self.placement.spec(DIMS[: x.ndim]), self)

    def scratch(self, slots: int) -> tuple[Entries, ...]:
        """Room for the entries of draft nodes, which are no part of the prefix."""
        return jax.tree.map(lambda x: jnp.zeros((*x.shape[:2], slots, x.shape[3]), x.dtype), self.layers)

    def append(
        self, block: tuple[Entries, ...], count: Int[Array, " rows"], path: Int[Array, "rows steps"] | None = None
    ) -> "KVCache":
        """Commits the first `count` of a block's entries, or of those on `path`, which compacts a tree.

        All of them are written, so the cache needs that many spare slots: JAX would shift a write that overruns.
        """

        def write(cache: Array, new: Array) -> Array:
            if path is not None:
                new = jnp.take_along_axis(new, path[:, None, :, None], axis=2, mode="clip")
            return _write_rows(cache, new, self.length)

        return self.replace(layers=jax.tree.map(write, self.layers, block), length=self.length + count)


def _write_rows(cache: Array, new: Array, slots: Int[Array, " rows"]) -> Array:
    if len(cache) == 1:
        return lax.dynamic_update_slice_in_dim(cache, new, slots[0], 2)
    # Indexing the heads too keeps the scattered axes leading. Otherwise XLA transposes the whole cache.
    write_head = jax.vmap(lambda old, x, slot: lax.dynamic_update_slice_in_dim(old, x, slot, 0), (0, 0, None))
    return jax.vmap(write_head)(cache, new, slots)
