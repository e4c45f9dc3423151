"""Shows a drafter the chunks of a pass of prefill.

The chunks lie end to end, but a drafter takes a rectangle, which may reach only a row's spare slots past its end. So it
observes them in pieces: wide ones of a single row, or narrow ones of all rows at once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.drafter import CATCH_UP_WIDTH, Chunk, Drafter
from jspec.models.cache import map_rows
from jspec.models.packing import owners
from jspec.models.transformer import Transformer

Memory = Any  # a pytree of the drafter's own
FEWEST_FOR_NARROW_PIECES = 256  # places in a pass. With fewer, they would not repay compiling the drafter twice


class PackedChunks(NamedTuple):
    """Row r has `counts[r]` tokens from position `start[r]` on, whose features begin at `offsets[r]`."""

    context: Context
    features: Float[Array, "places features"]
    offsets: Int[Array, " rows"]
    start: Int[Array, " rows"]
    counts: Int[Array, " rows"]

    def of_rows(self, pick: Callable[[Array], Array]) -> "PackedChunks":
        context = self.context.map_rows(pick)
        return PackedChunks(context, self.features, pick(self.offsets), pick(self.start), pick(self.counts))

    def piece(self, index: ArrayLike, width: int) -> Chunk:
        """The tokens of each row that follow `index` pieces of this width."""
        before = jnp.minimum(index * width, self.counts)
        start = self.start + before
        places = (self.offsets + before)[:, None] + jnp.arange(width)
        return Chunk(
            tokens=self.context.read(start, width),
            next_tokens=self.context.read(start + 1, width),
            features=self.features.at[places].get(mode="clip"),
            start=start,
            count=jnp.minimum(self.counts - before, width),
            prefill=True,
        )


def observe_together(
    target: Transformer, drafter: Drafter, memory: Memory, chunks: PackedChunks, width: int, pieces: Array | int
) -> Memory:
    """Observes all rows at once, in so many pieces of this width."""

    def observe_piece(index: ArrayLike, memory: Memory) -> Memory:
        return drafter.observe(target, memory, chunks.piece(index, width))

    if isinstance(pieces, int) and pieces == 1:
        return observe_piece(0, memory)
    return lax.fori_loop(0, pieces, observe_piece, memory)


def observe_packed(target: Transformer, drafter: Drafter, memory: Memory, chunks: PackedChunks, widest: int) -> Memory:
    """For a pass that any one row may fill. No piece is wider than `widest`."""
    rows = len(chunks.counts)
    places = len(chunks.features)
    wide = min(widest, places)
    if rows == 1 and places == wide:
        return observe_together(target, drafter, memory, chunks, wide, 1)
    if rows == 1 or places < FEWEST_FOR_NARROW_PIECES:
        return _observe_apart(target, drafter, memory, chunks, wide)

    narrow = max(wide // rows, CATCH_UP_WIDTH)
    pieces = _narrow_pieces(chunks.counts, narrow, wide, places)
    is_short = chunks.counts <= pieces * narrow
    short = chunks._replace(counts=jnp.where(is_short, chunks.counts, 0))
    long = chunks._replace(counts=jnp.where(is_short, 0, chunks.counts))
    memory = observe_together(target, drafter, memory, short, narrow, _most_on_any_shard(target, pieces, places))
    return _observe_apart(target, drafter, memory, long, wide)


def _narrow_pieces(counts: Int[Array, " rows"], narrow: int, wide: int, places: int) -> Int[Array, ""]:
    """How many narrow pieces give the fewest calls of the drafter, if rows that need more take wide ones instead."""
    candidates = jnp.arange(-(-places // narrow) + 1)
    is_left = counts > narrow * candidates[:, None]
    wide_pieces = jnp.where(is_left, -(-counts // wide), 0).sum(1)
    return jnp.argmin(candidates + wide_pieces)


def _observe_apart(target: Transformer, drafter: Drafter, memory: Memory, chunks: PackedChunks, width: int) -> Memory:
    """Observes one row at a time, each in as many pieces as its chunk needs."""
    first_pieces = jnp.pad(jnp.cumsum(-(-chunks.counts // width)), (1, 0))

    def observe_piece(turn: Array, memory: Memory) -> Memory:
        row, index = owners(first_pieces, turn)  # a turn that only another shard needs gets an empty piece
        pick = partial(lax.dynamic_slice_in_dim, start_index=row, slice_size=1)
        observed = drafter.observe(target, map_rows(pick, memory), chunks.of_rows(pick).piece(index, width))
        return map_rows(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, row, 0), memory, observed)

    limit = len(chunks.features) // width + len(chunks.counts)
    return lax.fori_loop(0, _most_on_any_shard(target, first_pieces[-1], limit), observe_piece, memory)


def _most_on_any_shard(target: Transformer, turns: Int[Array, ""], limit: int) -> Int[Array, ""]:
    """All shards of the rows must take the same turns, as a drafter may have collectives."""
    if target.placement.row_shards == 1:
        return turns
    is_needed = (jnp.arange(limit) < turns).astype(jnp.int32)
    return jnp.count_nonzero(target.placement.over_rows(is_needed))
