"""What the Pallas kernels receive, and how they cut it into work: pieces of rows, and the tiles that each sees."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels.backend import pad_axis

WORD = 32  # bits

ByToken = tuple[Float[Array, "tokens heads head_dim"], Float[Array, "tokens heads"]]


class Ragged(NamedTuple):
    """The queries as they lie, with one mask for all heads. Each row has a block of its own, or all share one."""

    queries: Float[Array, "tokens heads head_dim"]
    block_keys: Float[Array, "blocks kv_heads block head_dim"]
    block_values: Float[Array, "blocks kv_heads block head_dim"]  # finite
    mask: Bool[Array, "blocks width block"]
    keys: Float[Array, "pages kv_heads page vector"]
    values: Float[Array, "pages kv_heads page head_dim"] | None  # None if they lie beside their keys
    table: Int[Array, "rows columns"]
    first: Int[Array, "blocks width"]  # a query sees the slots first <= s < end
    end: Int[Array, " rows"]
    row_offsets: Int[Array, " rows+1"] | None  # None if every row owns `width` queries

    @property
    def shares_block(self) -> bool:
        return len(self.mask) < len(self.end)

    @property
    def group(self) -> int:
        """The query heads of one KV head."""
        return self.queries.shape[1] // self.keys.shape[1]

    @property
    def offsets(self) -> Int[Array, " rows+1"]:
        if self.row_offsets is None:
            return self.mask.shape[1] * jnp.arange(len(self.end) + 1)
        return jnp.minimum(self.row_offsets, len(self.queries))

    def owners(self) -> tuple[Int[Array, " tokens"], Bool[Array, " tokens"]]:
        """Returns each query's row, and whether it has one at all."""
        count = len(self.queries)
        if self.row_offsets is None:
            return jnp.asarray(np.arange(count) // self.mask.shape[1]), jnp.ones(count, bool)
        token = jnp.arange(count)
        row = (token[:, None] >= self.row_offsets[1:-1]).sum(1)
        return row, (token >= self.row_offsets[0]) & (token < self.row_offsets[-1])


class Span(NamedTuple):
    """For each piece, a run of tiles."""

    first: Int[Array, " pieces"]
    tiles: Int[Array, " pieces"]


class Pieces(NamedTuple):
    """The rows, cut into runs of at most `size` queries. The number of pieces is fixed, so some may be empty."""

    row: Int[Array, " pieces"]
    start: Int[Array, " pieces"]  # among all queries
    length: Int[Array, " pieces"]
    place: Int[Array, " pieces"]  # of the first query, among the lines of all masks
    first_of_row: Int[Array, " rows"]  # a row's pieces are consecutive
    size: int
    shares_block: bool

    @classmethod
    def of(cls, x: Ragged, size: int) -> Self:
        rows = len(x.end)
        width = x.mask.shape[1]
        offsets = x.offsets
        counts = jnp.minimum(jnp.diff(offsets), width)
        if x.shares_block:
            in_row = (counts + size - 1) // size
            first_of_row = jnp.cumsum(in_row) - in_row
            piece = jnp.arange((width + rows * (size - 1)) // size)  # each row may leave one nearly empty
            row = (piece[:, None] >= first_of_row[1:]).sum(1)
            skipped = (piece - first_of_row[row]) * size
            row_start = offsets[row]
            row_count = counts[row]
            place = row_start + skipped
        else:
            each = -(-width // size)
            first_of_row = each * jnp.arange(rows)
            row, nth = jnp.divmod(jnp.arange(rows * each), each)
            skipped = nth * size
            row_start = jnp.repeat(offsets[:-1], each)
            row_count = jnp.repeat(counts, each)
            place = row * width + skipped
        length = jnp.clip(row_count - skipped, 0, size)
        return cls(row, row_start + skipped, length, place, first_of_row, size, x.shares_block)

    @property
    def filled(self) -> Bool[Array, "pieces size"]:
        return jnp.arange(self.size) < self.length[:, None]

    def cut(self, x: Shaped[Array, "blocks width *rest"]) -> Shaped[Array, "pieces size *rest"]:
        """Gives each piece its part of an array that is shaped as the mask is. What is not `filled` means nothing."""
        if self.shares_block:
            return x[0].at[self.place[:, None] + jnp.arange(self.size)].get(mode="clip")
        return pad_axis(x, 1, self.size).reshape(-1, self.size, *x.shape[2:])

    def of_row(self, x: Int[Array, " rows"]) -> Int[Array, " pieces"]:
        if self.shares_block:
            return x[self.row]
        return jnp.repeat(x, len(self.row) // len(x))

    def cache_span(self, x: Ragged, tile: int) -> Span:
        """The tiles of its row's cache that a piece sees: from the earliest window's start to the row's length."""
        end = self.of_row(x.end)
        earliest = jnp.where(self.filled, self.cut(x.first), end[:, None]).min(1)
        first = earliest // tile
        return Span(first, jnp.where(earliest < end, (end + tile - 1) // tile - first, 0))

    def block_span(self, mask: Bool[Array, "blocks width keys"], tile: int) -> Span:
        """From the first to the last tile of the block in which a piece sees a key. `keys` are whole tiles."""
        tiles = mask.shape[2] // tile
        if tiles == 1:
            return Span(jnp.zeros_like(self.length), jnp.minimum(self.length, 1))
        by_query = mask.reshape(*mask.shape[:2], tiles, tile).any(3)
        seen = (self.cut(by_query) & self.filled[..., None]).any(1)
        first = jnp.where(seen, jnp.arange(tiles), tiles - 1).min(1)
        end = jnp.where(seen, jnp.arange(tiles) + 1, 0).max(1)
        return Span(first, jnp.maximum(end - first, 0))


def as_bits(mask: Bool[Array, "..."], axis: int) -> Int[Array, "..."]:
    """Folds an axis of at most `WORD` entries into the bits of an int32, from the lowest up."""
    return (mask.astype(jnp.int32) << lax.broadcasted_iota(jnp.int32, mask.shape, axis)).sum(axis)
