"""The cache of a model whose layers are unlike: one part for each stack."""

from typing import Any

from flax import struct
from jaxtyping import Array, Int

from jspec.models.cache import KVCache, caches
from jspec.models.states import States


class Caches(struct.PyTreeNode):
    """It is used as a `KVCache` is, with a tuple where that takes or gives entries."""

    parts: tuple[KVCache | States | None, ...]  # None for layers that borrow

    @property
    def length(self) -> Int[Array, " rows"]:
        return caches(self)[0].length

    def scratch(self, slots: int) -> tuple:
        return tuple(part and part.scratch(slots) for part in self.parts)

    def append(self, block: tuple, *where: Any, **layout: Any) -> "Caches":
        return Caches(tuple(x and x.append(own, *where, **layout) for x, own in zip(self.parts, block, strict=True)))


Cache = KVCache | Caches


def parts_of(whole: Any) -> tuple:
    """Of a cache or of entries, by stack."""
    return whole.parts if isinstance(whole, Caches) else whole if type(whole) is tuple else (whole,)
