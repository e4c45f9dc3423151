"""The keys and values of committed tokens, in pages."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import struct
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.config import LayerConfig
from jspec.models.packing import Packing, owners
from jspec.parallel.mesh import Placement, Tree
from pallas_kernels import pages as paged
from pallas_kernels.native import library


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
        return Entries(*(written(old, x, slot) for old, x in zip(self, new, strict=True)))


def written(old: Array, new: Array, slot: ArrayLike) -> Array:
    """Puts `new` at the same slot of every row."""
    return lax.dynamic_update_slice_in_dim(old, new, slot, new.ndim - 2)


class SideBySide(NamedTuple):
    """One pool in place of two, for a device that would pad a key and a value each to the length of both."""

    keys: Float[Array, "pages kv_heads page 2*head_dim"]  # each is followed by its value

    @property
    def values(self) -> None:
        """As `tree_attention` takes them."""
        return None


Pools = Entries | SideBySide


class SharedPrefix(NamedTuple):
    """In training, many rows draft from one sequence. Each sees its entries from `first` up to the row's length."""

    entries: Entries  # of each sequence, whose rows are consecutive
    first: Int[Array, " rows"]


class KVCache(struct.PyTreeNode):
    """Row r holds positions 0 to `length[r] - 1`. Later slots are scratch, so rejection erases nothing.

    `entries` are pools, [pages, kv_heads, page, vector], of which each layer has a run of `pages[kind]`. Layers of
    a kind share a table, which lists each row's pages within such a run, with -1 where it has none.
    """

    entries: Pools
    length: Int[Array, " rows"]
    placement: Placement = struct.field(pytree_node=False)
    table: Int[Array, "rows kinds columns"] = struct.field(default=None)
    kinds: tuple[int, ...] = struct.field(pytree_node=False, default=())  # of each layer, on all stages
    pages: tuple[int, ...] = struct.field(pytree_node=False, default=())

    @classmethod
    def empty(
        cls, config: LayerConfig, layers: int, rows: int, slots: int, dtype: DTypeLike, placement: Placement
    ) -> "KVCache":
        """This device's share of a cache in which each row has one long page."""
        kv_heads = max(1, config.kv_heads // placement.size("tensor"))
        like = jnp.zeros((0, kv_heads, 0, config.head_dim), dtype)
        pools: Pools = Entries(like, like)
        if 2 * config.head_dim <= placement.traits.lanes:
            pools = SideBySide(jnp.concatenate(pools, axis=3))
        cache = cls(pools, jnp.zeros(rows, jnp.int32), placement, jnp.arange(rows)[:, None, None])
        return cache.with_pool((0,) * layers * placement.size("pipeline"), (rows,), slots)

    def with_pool(self, kinds: tuple[int, ...], pages: tuple[int, ...], page: int) -> "KVCache":
        """An empty one, whose pages hold `page` positions over all context shards."""
        cache, placement, like = self.replace(kinds=kinds, pages=pages), self.placement, self.entries.keys
        # An array of size 0 would lose its sharding.
        shape = max(1, cache._runs().sum(1).max()), like.shape[1], -(-page // placement.size("context")), like.shape[3]
        if placement.backend.is_native and page:
            pools = library.reserve(placement.backend, *[jax.ShapeDtypeStruct(shape, like.dtype)] * len(self.entries))
            return cache.replace(entries=type(self.entries)(*pools))
        return cache.replace(entries=jax.tree.map(lambda _: jnp.zeros(shape, like.dtype), self.entries))

    def _runs(self) -> Int[np.ndarray, "stages layers"]:
        return np.array([self.pages[kind] for kind in self.kinds], int).reshape(self.placement.size("pipeline"), -1)

    def _own_layers(self) -> tuple[Int[Array, " layers"], Int[Array, " layers"]]:
        """The kind and the first page of each layer on this device."""
        runs, stage = self._runs(), self.placement.index("pipeline")
        kinds, first = np.array(self.kinds, int).reshape(runs.shape), runs.cumsum(1) - runs
        return jnp.asarray(kinds)[stage], jnp.asarray(first)[stage]

    def pages_of(self, layer: ArrayLike) -> dict[str, Any]:
        """As `tree_attention` takes them."""
        if len(self.pages) == 1:
            return {"table": self.table[:, 0], "first_page": layer * self.pages[0]}
        kinds, first = self._own_layers()
        return {"table": self.table[:, kinds[layer]], "first_page": first[layer]}

    def scratch(self, slots: int) -> Entries:
        """Room for the entries of draft nodes, which are no part of the prefix."""
        _, kv_heads, _, vector = self.entries.keys.shape
        head_dim = vector // 2 if isinstance(self.entries, SideBySide) else vector
        zeros = jnp.zeros((self._runs().shape[1], len(self.length), kv_heads, slots, head_dim), self.entries.keys.dtype)
        return Entries(zeros, zeros)

    def append(
        self,
        block: Entries,
        count: Int[ArrayLike, "*rows"],
        path: Int[Array, "rows steps"] | None = None,
        *,
        striped: bool = False,
        packing: Packing | None = None,
    ) -> "KVCache":
        """Commits the first `count` of a block's entries, or of those on `path`, which compacts a tree.

        Each context shard takes the positions that are its own, and a block that is `striped` has no others. The
        `packing` is that of the block's pass. By default each row has entries of its own.
        """
        page = self.entries.keys.shape[2]
        whole_tiles = page % paged.TILE == 0 or page < paged.TILE or self.table.shape[2] == 1
        tiled = self.placement.backend.of("write_tiles").name == "tpu" and block.keys.size and page and whole_tiles
        write = self._with_tiles if tiled else self._with_lines
        packing = packing or Packing.regular(len(self.length), block.keys.shape[3])
        vectors = SideBySide(jnp.concatenate(block, axis=-1)) if isinstance(self.entries, SideBySide) else block
        pools = write(vectors, jnp.asarray(count), path, striped, packing)
        return self.replace(entries=type(self.entries)(*pools), length=self.length + count)

    def _with_lines(
        self, block: Pools, count: Array, path: Array | None, striped: bool, packing: Packing
    ) -> list[Array]:
        """`append` from the block's side: finds the place of each entry."""
        shards, here = self.placement.size("context"), self.placement.index("context")
        count = jnp.broadcast_to(count, self.length.shape)
        # The native write skips an entry for nothing, which is far less than gathering the path's would cost.
        gathers = path is not None and not self.placement.backend.is_native
        if path is not None and gathers:
            block = jax.tree.map(lambda x: jnp.take_along_axis(x, path[None, :, None, :, None], 3, mode="clip"), block)
        block_slots = jnp.arange(block.keys.shape[3])[None]
        if striped:
            block_slots = block_slots * shards + here
        row, step = packing.owners(block_slots)
        if path is not None and not gathers:
            is_step = path[:, None, :] == block_slots[..., None]
            step = jnp.where(is_step.any(-1), is_step.argmax(-1), count[:, None])
        slot, owner = jnp.divmod(self.length[row] + step, shards)
        column, slot = jnp.divmod(slot, self.entries.keys.shape[2])
        pages = self.table.at[row, :, column].get(mode="fill", fill_value=-1)
        pages = self._in_pool(jnp.where(((step < count[row]) & (owner == here))[..., None], pages, -1))
        lines, backend = paged.line_numbers(self.entries.keys, pages, slot), self.placement.backend
        return [paged.write(pool, lines, x, backend) for pool, x in zip(self.entries, block, strict=True)]

    def _with_tiles(
        self, block: Pools, count: Array, path: Array | None, striped: bool, packing: Packing
    ) -> list[Array]:
        """`append` from the pool's side: lists the tiles that gain entries, and finds the entry for each slot."""
        shards, here = self.placement.size("context"), self.placement.index("context")
        page, (block_rows, _, width, _) = self.entries.keys.shape[2], block.keys.shape[1:]
        size = min(paged.TILE, page)
        start, end = (-((here - x) // shards) for x in (self.length, self.length + count))  # among this shard's slots
        bounds = jnp.pad(jnp.cumsum(jnp.where(end > start, -(-end // size) - start // size, 0)), (1, 0))
        # Each row may leave all but one slot unused in its first tile, and in its last.
        steps, sharing = width if path is None else path.shape[1], len(count) // block_rows
        index = jnp.arange(block_rows * ((steps + 2 * (size - 1) * sharing) // size))
        row, nth = owners(bounds, index)
        first = (start[row] // size + nth) * size
        slots = first[:, None] + jnp.arange(size)
        fresh = (slots >= start[row, None]) & (slots < end[row, None])

        source = slots * shards + here - self.length[row, None]
        source = source if path is None else path.at[row[:, None], source].get(mode="clip")
        block_row, source = packing.locate(row[:, None], source)
        if striped:
            source //= shards
        source += width * block_row
        # With the tokens first, one index fetches a token's entries for all layers and heads.
        by_token = (rearrange(x, "l r h w d -> (r w) l h d").astype(self.entries.keys.dtype) for x in block)
        tiles = [rearrange(jnp.take(x, source, 0, mode="clip"), "n t l h d -> l n h t d") for x in by_token]

        pages = self.table.at[row, :, first // page].get(mode="fill", fill_value=-1)
        pages = jnp.where((index < bounds[-1])[:, None], pages, -1)
        pages = pages[:, self.kinds[0]] if len(set(self.kinds)) == 1 else self._in_pool(pages)
        places, backend = first % page // size, self.placement.backend
        return paged.write_tiles(self.entries, tiles, pages, places, fresh, backend=backend)

    def with_copies(self, sources: Int[Array, "copies kinds"], destinations: Int[Array, "copies kinds"]) -> "KVCache":
        """Copies pages in every layer, unless the destination is -1."""
        old, new = self._in_pool(sources), self._in_pool(destinations)
        pools = (paged.copy(pool, old, new, self.placement.backend) for pool in self.entries)
        return self.replace(entries=type(self.entries)(*pools))

    def _in_pool(self, pages: Int[Array, "*n kinds"]) -> Int[Array, "layers *n"]:
        kinds, first = self._own_layers()
        by_layer = jnp.moveaxis(pages, -1, 0)[kinds]
        return jnp.where(by_layer < 0, -1, by_layer + first.reshape(-1, *[1] * (pages.ndim - 1)))


def is_cache(node: Any) -> bool:
    return isinstance(node, KVCache)


def caches(tree: Any) -> list[KVCache]:
    return [node for node in jax.tree.leaves(tree, is_leaf=is_cache) if is_cache(node)]


def map_caches(function: Callable[[KVCache], KVCache], tree: Any) -> Any:
    return jax.tree.map(lambda node: function(node) if is_cache(node) else node, tree, is_leaf=is_cache)


def with_length(tree: Tree, length: Int[Array, " rows"]) -> Tree:
    return map_caches(lambda cache: cache.replace(length=length), tree)


def map_rows(function: Callable[..., Array], *trees: Any) -> Any:
    """Over the arrays that have an axis of rows. Pools have none, and come from the last tree as they are."""

    def is_pool(node: Any) -> bool:
        return isinstance(node, Pools | SharedPrefix)

    return jax.tree.map(lambda *nodes: nodes[-1] if is_pool(nodes[0]) else function(*nodes), *trees, is_leaf=is_pool)
