"""The cache of a whole model: one part for each stack of layers."""

from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from jspec.models.cache import Entries, KVCache, caches
from jspec.models.packing import Packing
from jspec.models.recurrent import RecurrentState, Updates

# What a block would add to each part. It is None for a stack that borrows its keys and values.
ModelEntries = tuple[Entries | Updates | None, ...]


class ModelCache(struct.PyTreeNode):
    """It is used as a `KVCache` is, with a tuple where that takes or gives entries."""

    parts: tuple[KVCache | RecurrentState | None, ...]  # None for layers that borrow

    @property
    def length(self) -> Int[Array, " rows"]:
        return caches(self)[0].length

    def scratch(self, slots: int) -> ModelEntries:
        return tuple(None if part is None else part.scratch(slots) for part in self.parts)

    def append(
        self,
        block: ModelEntries,
        count: Int[ArrayLike, "*rows"],
        path: Int[Array, "rows steps"] | None = None,
        *,
        striped: bool = False,
        packing: Packing | None = None,
    ) -> "ModelCache":
        parts = []
        for part, entries in zip(self.parts, block, strict=True):
            if part is not None:
                part = part.append(entries, count, path, striped=striped, packing=packing)  # type: ignore[arg-type]
            parts.append(part)
        return ModelCache(tuple(parts))
