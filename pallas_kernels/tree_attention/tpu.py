"""The TPU kernel. Its grid is a list of the steps that the pieces really need, one piece after another.

A step takes several KV heads through several tiles of the cache, and through one tile of the block. Pages lie anywhere,
so the pool is passed once for each of a step's tiles, and the pipeline fetches them all ahead, from row to row too.

A line is one query head of one token. A piece has the lines of its first head, then those of the next, so that its
mask is repeated for the heads by whole registers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.backend import Backend, pad_axis, round_up
from pallas_kernels.tree_attention.pieces import WORD, ByToken, Pieces, Ragged, as_bits
from pallas_kernels.tree_attention.softmax import Running

Ref = Any

KEY_TILE = 512  # at most, of the cache and of the block
WIDE_VECTOR = 256  # beyond which tiles have half as many keys
MOST_TILES = 8  # of the cache in a step. Each is another copy of the kernel's body
LINE_TILE = 256
SUBLANES = 8  # of a 32-bit register
PACKED_SUBLANES = 16  # of a bfloat16 register
LANES = 128
VMEM_BUDGET = 10 << 20  # of the 16 MiB that the compiler grants a kernel on every generation


class Tiling(NamedTuple):
    piece: int  # queries
    lines: int  # of a piece, for one KV head
    tile: int  # slots of the cache, within one page
    block_tile: int
    heads: int  # KV heads in a step
    tiles: int  # of the cache in a step

    @classmethod
    def of(cls, x: Ragged) -> Self:
        """A step has a fixed cost, so it takes as many heads as leave room for two tiles, and then as many tiles."""
        _, kv_heads, page, vector = x.keys.shape
        _, width, block = x.mask.shape
        piece = _piece_size(width, x.group)
        most_keys = KEY_TILE if vector <= WIDE_VECTOR else KEY_TILE // 2
        tile = min(most_keys, page)
        block_tile = min(most_keys, round_up(block, LANES if block > LANES else PACKED_SUBLANES))
        most_tiles = min(MOST_TILES, x.table.shape[1] * pl.cdiv(page, tile))
        least = cls(piece, round_up(piece * x.group, PACKED_SUBLANES), tile, block_tile, 1, min(2, most_tiles))

        def fits(**sizes: int) -> bool:
            return least._replace(**sizes).vmem_bytes(x) <= VMEM_BUDGET

        heads = max((n for n in range(1, kv_heads + 1) if kv_heads % n == 0 and fits(heads=n)), default=1)
        tiles = max((n for n in range(1, most_tiles + 1) if fits(heads=heads, tiles=n)), default=1)
        return least._replace(heads=heads, tiles=tiles)

    def vmem_bytes(self, x: Ragged) -> int:
        """An estimate. The pipeline has two buffers for each operand and result."""
        vector = round_up(x.keys.shape[3], LANES)
        itemsize = x.keys.dtype.itemsize
        pools = 1 if x.values is None else 2
        keys = round_up(max(self.tile, self.block_tile), LANES)
        operands = 2 * itemsize * vector * (self.lines + pools * (self.tiles * self.tile + self.block_tile))
        results_and_state = 4 * self.lines * (3 * vector + 4 * LANES)
        scores_and_values = 4 * (3 * self.lines * keys + (self.lines + keys) * vector)
        masks = 4 * (2 * self.piece * (keys + LANES) + self.lines * keys)
        return self.heads * (operands + results_and_state + scores_and_values) + masks


def _piece_size(width: int, group: int) -> int:
    """One query, or whole registers of them."""
    if width == 1:
        return 1
    if width <= SUBLANES or group * PACKED_SUBLANES > LINE_TILE:
        return SUBLANES
    return min(round_up(width, PACKED_SUBLANES), LINE_TILE // group // PACKED_SUBLANES * PACKED_SUBLANES)


class Schedule(NamedTuple):
    """Lists in scalar memory. Those without a remark have an entry for each piece."""

    piece: Ref  # of each step
    first_step: Ref  # and after the last piece's, the number of steps
    row: Ref
    end: Ref  # of the row's slots
    first_cached: Ref  # tiles
    cached: Ref
    first_in_block: Ref
    in_block: Ref
    last_user: Ref  # for each piece and each of a step's tiles: the latest piece, up to this, that has so many tiles
    table: Ref  # flat

    @classmethod
    def of(cls, x: Ragged, pieces: Pieces, mask: Array, tiling: Tiling) -> Self:
        cached = pieces.cache_span(x, tiling.tile)
        in_block = pieces.block_span(mask, tiling.block_tile)
        steps = jnp.maximum(pl.cdiv(cached.tiles, tiling.tiles), in_block.tiles)
        steps = jnp.where(pieces.length > 0, jnp.maximum(steps, 1), 0)
        first_step = jnp.pad(jnp.cumsum(steps), (1, 0))

        row_tiles = x.table.shape[1] * pl.cdiv(x.keys.shape[2], tiling.tile)
        most_steps = len(steps) * max(pl.cdiv(row_tiles, tiling.tiles), mask.shape[2] // tiling.block_tile)
        uses = jnp.arange(tiling.tiles) < cached.tiles[:, None]
        return cls(
            piece=(jnp.arange(most_steps)[:, None] >= first_step[1:-1]).sum(1),
            first_step=first_step,
            row=pieces.row,
            end=pieces.of_row(x.end),
            first_cached=cached.first,
            cached=cached.tiles,
            first_in_block=in_block.first,
            in_block=in_block.tiles,
            last_user=lax.cummax(jnp.where(uses, jnp.arange(len(steps))[:, None], 0)).reshape(-1),
            table=x.table.reshape(-1),
        )

    def locate(self, step: Array) -> tuple[Array, Array]:
        """Returns a step's piece, and which of that piece's steps it is."""
        piece = self.piece[step]
        return piece, step - self.first_step[piece]

    def block_tile(self, step: Array) -> Array:
        """Past a piece's last tile it stays there, and the pipeline fetches nothing new."""
        piece, nth = self.locate(step)
        return self.first_in_block[piece] + jnp.minimum(nth, jnp.maximum(self.in_block[piece] - 1, 0))

    def cache_tile(self, step: Array, index: int, tiles: int) -> tuple[Array, Array]:
        """Returns the row and the place in it of one of a step's tiles. One that is not needed stays what it was."""
        piece, nth = self.locate(step)
        user = self.last_user[piece * tiles + index]
        last = lax.div(jnp.maximum(self.cached[user] - 1 - index, 0), tiles)
        nth = jnp.where(user == piece, jnp.minimum(nth, last), last)
        return self.row[user], self.first_cached[user] + nth * tiles + index


def _kernel(*refs: Any, scale: float, tiling: Tiling) -> None:
    """The block and each tile of the cache are a list: of keys and values, or of both side by side."""
    schedule = Schedule(*refs[: len(Schedule._fields)])
    queries, first, mask, block, cache, output, log_sum, state = refs[len(Schedule._fields) :]
    step = pl.program_id(1)
    piece, nth = schedule.locate(step)
    end = schedule.end[piece]

    def load() -> Running:
        return Running(*(ref[...] for ref in state))

    def store(running: Running) -> None:
        for ref, value in zip(state, running, strict=True):
            ref[...] = value

    def for_each_line(by_query: Array) -> Array:
        if tiling.piece == 1:
            return jnp.broadcast_to(by_query, (tiling.lines, by_query.shape[1]))
        return jnp.concatenate([by_query] * (tiling.lines // tiling.piece), axis=0)

    def attend_to_cache(tile: Array, entries: list[Ref]) -> None:
        start = (schedule.first_cached[piece] + tile) * tiling.tile
        slot = start + lax.broadcasted_iota(jnp.int32, (tiling.piece, tiling.tile), 1)
        visible = for_each_line(jnp.where(slot < end, slot - first[...], -1)) >= 0
        held = start + lax.broadcasted_iota(jnp.int32, entries[-1].shape, 1) < end
        values = jnp.where(held, entries[-1][...].astype(jnp.float32), 0).astype(entries[-1].dtype)  # 0 * NaN is NaN
        store(load().absorb(queries[...], entries[0][...], values, visible[None], scale))

    @pl.when(nth == 0)
    def _begin() -> None:
        store(Running.empty(queries.shape))

    @pl.when(nth < schedule.in_block[piece])
    def _attend_to_block() -> None:
        bit = jnp.left_shift(1, lax.rem(schedule.block_tile(step), WORD))
        visible = for_each_line(mask[...] & bit) != 0
        store(load().absorb(queries[...], block[0][...], block[-1][...], visible[None], scale))

    for index, entries in enumerate(cache):
        tile = nth * tiling.tiles + index
        pl.when(tile < schedule.cached[piece])(partial(attend_to_cache, tile, entries))

    @pl.when(step + 1 >= schedule.first_step[piece + 1])
    def _finish() -> None:
        output[...], log_sum[...] = load().result()


def _call(x: Ragged, tiling: Tiling, scale: float, steps: Array, pieces: int, backend: Backend) -> Callable[..., Any]:
    _, kv_heads, page, vector = x.keys.shape
    columns = x.table.shape[1]
    page_tiles = pl.cdiv(page, tiling.tile)
    pools = 1 if x.values is None else 2

    def spec(shape: tuple[int | None, ...], place: Callable[[Array, Array, Schedule], Any]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda heads, step, *lists: place(heads, step, Schedule(*lists)))

    def of_lines(width: int) -> pl.BlockSpec:
        shape = None, tiling.heads, tiling.lines, width
        return spec(shape, lambda heads, step, schedule: (schedule.piece[step], heads, 0, 0))

    def in_mask(_: Array, step: Array, schedule: Schedule) -> Any:
        return schedule.piece[step], 0, lax.div(schedule.block_tile(step), WORD)

    def in_block(heads: Array, step: Array, schedule: Schedule) -> Any:
        owner = 0 if x.shares_block else schedule.row[schedule.piece[step]]
        return owner, heads, schedule.block_tile(step), 0

    def in_pool(index: int, heads: Array, step: Array, schedule: Schedule) -> Any:
        row, tile = schedule.cache_tile(step, index, tiling.tiles)
        column = jnp.minimum(lax.div(tile, page_tiles), columns - 1)
        return schedule.table[row * columns + column], heads, lax.rem(tile, page_tiles), 0

    first = spec((None, tiling.piece, 1), lambda _, step, schedule: (schedule.piece[step], 0, 0))
    mask = spec((None, tiling.piece, tiling.block_tile), in_mask)
    block = [spec((None, tiling.heads, tiling.block_tile, vector), in_block)] * pools
    tile_shape = None, tiling.heads, tiling.tile, vector
    cache = [[spec(tile_shape, partial(in_pool, index))] * pools for index in range(tiling.tiles)]
    return pl.pallas_call(
        partial(_kernel, scale=scale, tiling=tiling),
        out_shape=[jax.ShapeDtypeStruct((pieces, kv_heads, tiling.lines, n), jnp.float32) for n in (vector, 1)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(Schedule._fields),
            grid=(kv_heads // tiling.heads, steps),
            in_specs=[of_lines(vector), first, mask, block, cache],
            out_specs=[of_lines(vector), of_lines(1)],
            scratch_shapes=[[pltpu.VMEM((tiling.heads, tiling.lines, n), jnp.float32) for n in (1, 1, vector)]],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=backend.interpret,
        name="tree_attention",
    )


def _mask_in_bits(mask: Array, tile: int) -> Array:
    """A key keeps its lane, and its tile chooses the bit. So one vector holds 32 tiles."""
    tiles = mask.reshape(*mask.shape[:2], -1, tile)
    bits = min(WORD, tiles.shape[2])
    words = as_bits(rearrange(pad_axis(tiles, 2, bits), "b w (n bit) key -> b w n bit key", bit=bits), 3)
    return lax.collapse(words, 2)


def _to_lines(x: Ragged, pieces: Pieces, lines: int) -> Array:
    if x.row_offsets is None:
        queries = pieces.cut(x.queries.reshape(*x.first.shape, *x.queries.shape[1:]))
    else:
        queries = x.queries.at[pieces.start[:, None] + jnp.arange(pieces.size)].get(mode="clip")
    return pad_axis(rearrange(queries, "p t (k g) d -> p k (g t) d", g=x.group), 2, lines)


def _to_tokens(results: Array, x: Ragged, pieces: Pieces, unowned: float) -> Array:
    results = rearrange(results[:, :, : x.group * pieces.size], "p k (g t) d -> (p t) (k g) d", g=x.group)
    if x.row_offsets is None:
        rows, width = x.first.shape
        return lax.collapse(results.reshape(rows, -1, *results.shape[1:])[:, :width], 0, 2)
    row, is_owned = x.owners()
    source = (pieces.first_of_row * pieces.size - x.row_offsets[:-1])[row] + jnp.arange(len(row))
    return jnp.where(is_owned[:, None, None], results.at[source].get(mode="clip"), unowned)


def attend(x: Ragged, scale: float, backend: Backend) -> ByToken:
    head_dim = x.queries.shape[2]
    tiling = Tiling.of(x)
    pieces = Pieces.of(x, tiling.piece)
    mask = pad_axis(x.mask, 2, tiling.block_tile)
    schedule = Schedule.of(x, pieces, mask, tiling)
    queries = _to_lines(x, pieces, tiling.lines)
    block = [x.block_keys, x.block_values]
    pools = [x.keys, x.values]
    if x.values is None:
        # No lane has to move: a query's zeros meet the value, and the sum of the keys is dropped from the output.
        queries = pad_axis(queries, 3, 2 * head_dim)
        block = [jnp.concatenate(block, axis=3)]
        pools = [x.keys]

    steps = jnp.maximum(1, schedule.first_step[-1])  # where no row has a query, one step that does nothing
    output, log_sum = _call(x, tiling, scale, steps, len(queries), backend)(
        *schedule,
        queries,
        pieces.cut(x.first)[..., None],
        pieces.cut(_mask_in_bits(mask, tiling.block_tile)),
        [pad_axis(entries, 2, tiling.block_tile) for entries in block],
        [pools] * tiling.tiles,
    )
    return _to_tokens(output[..., -head_dim:], x, pieces, 0), _to_tokens(log_sum, x, pieces, -jnp.inf)[..., 0]
