"""The GPU kernel. A program takes one piece of a row, for one KV head, through tiles of 64 keys: the cache's, then the
block's.

A line is one query head of one token. The tensor cores take 64, so a program reads on into its neighbours' lines, and
writes only its own. Nothing is padded in main memory but the ends of whole lists.

A row that is long beside the others is split among several programs, as in Flash-Decoding (Dao et al., 2023), whose
partial softmaxes are merged afterwards. A head of 512 takes two programs, which both compute its scores, and each sum
half of its values.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backend import Backend, pad_axis, round_up
from pallas_kernels.mosaic import Ref
from pallas_kernels.tree_attention.operands import read_slots
from pallas_kernels.tree_attention.pieces import WORD, ByToken, Pieces, Ragged, Span, as_bits
from pallas_kernels.tree_attention.softmax import LOWEST, Running, merge

TILE = mosaic.ROWS  # of lines, and of keys
DEPTH = 16  # of one instruction's product
ALIGNMENT = 8  # keys, on a multiple of which a copy must start
PROGRAMS = 128  # about one for each multiprocessor of an A100 or an H100
TILES_PER_SPLIT = 4  # at least: a split may write as many bytes as a tile has
MOST_PARTIAL_BYTES = 4 << 20  # of all splits' results, which the merge reads whether or not they were used
MOST_CHANNELS = 256  # of the values that a program sums, which fill half of its registers
BANKS = 32  # of shared memory, and the float32s in a cache line. Mosaic refuses a store that fills only part of one
# Lines that are this much longer than a multiple of `BANKS` enter shared memory with no bank conflict. With a conflict,
# Mosaic searches for a layout for many minutes.
STAGGER = 16
STORED_LINES = 8  # at once: the fewest whose channels always divide among a program's threads


class Job(NamedTuple):
    """What the programs of one piece read about it. Outside the kernel each is an array, for all pieces."""

    row: Array
    start: Array  # of its queries
    length: Array
    place: Array  # of its first query in `first` and in the mask
    end: Array  # of its row's slots
    first_cached: Array  # tiles
    cached: Array
    block_origin: Array  # in a head's list of block keys, in units of `ALIGNMENT`
    first_in_block: Array  # tiles, from that origin
    in_block: Array
    splits: Array


class Sizes(NamedTuple):
    kv_heads: int
    group: int
    piece: int  # queries
    page: int
    head_dim: int
    parts: int  # of a head's values
    stages: int

    @property
    def channels(self) -> int:
        return self.head_dim // self.parts

    @property
    def stored(self) -> int:
        """A line's output is followed by copies of its log-sum-exp, so that one store writes both."""
        return round_up(self.channels, BANKS) + STAGGER


def _kernel(
    jobs: Ref, table: Ref, first: Ref, mask: Ref, queries: Ref, cache: list[Ref], block: list[Ref], results: Ref,
    *, scale: float, sizes: Sizes, backend: Backend,
) -> None:  # fmt: skip
    """Keys and values are lists of vectors, as `cp.async` copies only from matrices. `own` is in shared memory."""
    piece, head, split, part = map(lax.axis_index, ("piece", "head", "split", "part"))
    job = Job(*(jobs[piece, field] for field in range(len(Job._fields))))
    channels = sizes.channels
    tiles = job.cached + job.in_block
    share = pl.cdiv(tiles, job.splits)
    begin = split * share  # counting through the cache's tiles, and on through the block's

    def block_tile(step: Array) -> Array:
        return job.first_in_block + begin + step - job.cached

    def fetch(own_keys: Ref, own_values: Ref, step: Array, stage: Array, copy: mosaic.Copy) -> None:
        def copy_both(sources: list[Ref], start: Array) -> None:
            copy(sources[0].at[pl.ds(start, TILE)], own_keys.at[stage])
            copy(sources[1].at[pl.ds(start, TILE), pl.ds(part * channels, channels)], own_values.at[stage])

        def from_cache() -> None:
            tile = job.first_cached + begin + step
            page_tiles = sizes.page // TILE
            page = table[job.row, lax.div(tile, page_tiles)]
            copy_both(cache, ((page * sizes.kv_heads + head) * page_tiles + lax.rem(tile, page_tiles)) * TILE)

        def from_block() -> None:
            origin = head * (block[0].shape[0] // (sizes.kv_heads * ALIGNMENT)) + job.block_origin
            copy_both(block, (origin + block_tile(step) * (TILE // ALIGNMENT)) * ALIGNMENT)

        lax.cond(begin + step < job.cached, from_cache, from_block)

    def attend(own_queries: Ref, own_keys: Ref, own_values: Ref) -> Running:
        window_start = _for_each_line(first, job.place, sizes)

        def load_queries() -> None:
            lines = queries.at[head, pl.ds(job.start * sizes.group, TILE)]
            own_queries[...] = mosaic.accumulator(plgpu.load(lines, optimized=False))
            mosaic.commit(backend)

        def absorb(step: Array, stage: Array, running: Running) -> Running:
            tile_keys = own_keys.at[stage]
            tile_values = own_values.at[stage]
            scores = mosaic.product(_zeros(TILE), own_queries, tile_keys, backend, transposed=True) * scale

            def in_cache() -> Array:
                start = (job.first_cached + begin + step) * TILE

                @pl.when(start + TILE > job.end)
                def _clear_unused_slots() -> None:  # a weight of zero does not hide a NaN
                    held = start + _index(channels, 0) < job.end
                    tile_values[...] = jnp.where(held, tile_values[...], jnp.zeros((), tile_values.dtype))
                    mosaic.commit(backend)

                slot = start + _index(TILE, 1)
                return jnp.where((slot >= _across(window_start, TILE)) & (slot < job.end), scores, -jnp.inf)

            def in_block() -> Array:
                low, high = (_for_each_line(mask.at[2 * block_tile(step) + half], job.place, sizes) for half in (0, 1))
                key = _index(TILE, 1)
                word = jnp.where(key < WORD, _across(low, TILE), _across(high, TILE))
                return jnp.where((word >> (key & (WORD - 1))) & 1 != 0, scores, -jnp.inf)

            seen = lax.cond(begin + step < job.cached, in_cache, in_block)
            peak = jnp.maximum(running.peak, seen.max(1))
            weights = jnp.exp(seen - _across(peak, TILE))
            decay = jnp.exp(running.peak - peak)
            earlier = _across(decay, channels) * running.weighted
            spent = tile_keys.at[:, :TILE] if sizes.head_dim >= TILE else None
            weighted = mosaic.product(earlier, weights.astype(tile_values.dtype), tile_values, backend, spare=spent)
            return Running(peak, decay * running.total + weights.sum(1), weighted)

        zero = _per_line(jnp.zeros(TILE, jnp.float32))
        return mosaic.pipeline(
            partial(fetch, own_keys, own_values), absorb, Running(zero + LOWEST, zero, _zeros(channels)), backend,
            steps=jnp.clip(tiles - begin, 0, share), stages=sizes.stages, copies=2, meanwhile=load_queries,
        )  # fmt: skip

    @pl.when((job.length > 0) & (split < job.splits))
    def _attend_and_store() -> None:
        shapes = (TILE, sizes.head_dim), (sizes.stages, TILE, sizes.head_dim), (sizes.stages, TILE, channels)
        peak, total, weighted = pl.run_scoped(attend, *(mosaic.shared(shape, queries.dtype) for shape in shapes))
        output = weighted * _across(1 / jnp.where(total == 0, 1.0, total), channels)
        log_sum = mosaic.accumulator(_across(peak + jnp.log(total), sizes.stored - channels))
        lines = jnp.concatenate([output, log_sum], axis=1)
        _store(lines, results.at[split, part, head], job.start * sizes.group, job.length * sizes.group)


def _store(lines: Array, destination: Ref, start: Array, count: Array) -> None:
    """Writes the first `count` lines. Mosaic has no masked store, so they go by way of shared memory."""

    def by_way_of(staged: Ref) -> None:
        staged[...] = lines
        runs = lax.div(count, STORED_LINES)

        @pl.loop(0, runs)
        def _store_run(run: Array) -> None:
            line = run * STORED_LINES
            destination[pl.ds(start + line, STORED_LINES)] = staged[pl.ds(line, STORED_LINES)]

        @pl.loop(runs * STORED_LINES, count)
        def _store_line(line: Array) -> None:
            whole = pl.ds(0, lines.shape[1] - STAGGER)
            last = lines.shape[1] - 1
            output = plgpu.load(staged.at[line, whole], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
            destination[start + line, whole] = output
            destination[start + line, last] = staged[line, last]

    pl.run_scoped(by_way_of, plgpu.SMEM(lines.shape, lines.dtype))


def _for_each_line(by_query: Ref, place: Array, sizes: Sizes) -> Array:
    """Repeats the number of each of a piece's queries for its heads, in registers."""
    if sizes.group == 1:
        return _per_line(plgpu.load(by_query.at[pl.ds(place, TILE)], optimized=False))
    line = _per_line(lax.broadcasted_iota(jnp.int32, (TILE,), 0))
    numbers = _per_line(jnp.zeros(TILE, jnp.int32))
    for query in range(sizes.piece):
        numbers = jnp.where(line >= query * sizes.group, by_query[place + query], numbers)
    return numbers


def _per_line(x: Array) -> Array:
    return plgpu.layout_cast(x, plgpu.Layout.WGMMA.reduce(1))


def _zeros(width: int) -> Array:
    return mosaic.accumulator(jnp.zeros((TILE, width), jnp.float32))


def _index(width: int, axis: int) -> Array:
    return mosaic.accumulator(lax.broadcasted_iota(jnp.int32, (TILE, width), axis))


def _across(per_line: Array, width: int) -> Array:
    return lax.broadcast_in_dim(per_line, (TILE, width), (0,))


def _with_tail(x: Array, axis: int, length: int = TILE) -> Array:
    """The last piece, too, reads a whole tile."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, length)
    return jnp.pad(x, widths)


def _in_whole_tiles(x: Ragged, pieces: Pieces) -> Ragged:
    """Pages or heads of an odd size cost a copy of what the rows hold of this layer."""
    if x.values is not None and x.keys.shape[2] % TILE == 0 and x.queries.shape[2] % DEPTH == 0:
        return x
    rows = jnp.arange(len(x.end), dtype=jnp.int32)[:, None]
    slot = jnp.arange(round_up(x.table.shape[1] * x.keys.shape[2], TILE))
    seen = pieces.cache_span(x, tile=1)
    earliest = jnp.where((pieces.row == rows) & (seen.tiles > 0), seen.first, len(slot)).min(1, keepdims=True)
    keys, values = read_slots(x.keys, x.values, x.table, slot, (slot >= earliest) & (slot < x.end[:, None]))
    return x._replace(
        queries=pad_axis(x.queries, 2, DEPTH),
        block_keys=pad_axis(x.block_keys, 3, DEPTH),
        block_values=pad_axis(x.block_values, 3, DEPTH),
        keys=pad_axis(keys, 3, DEPTH),
        values=pad_axis(values, 3, DEPTH),
        table=rows,
    )


def _mask_from_origins(mask: Array) -> Array:
    """All blocks' keys make one list, so a block's first tile may begin with some keys of the block before it."""
    blocks, _, keys = mask.shape
    if blocks == 1 or keys % ALIGNMENT == 0:
        return pad_axis(mask, 2, TILE)
    foreign = jnp.arange(blocks) * keys % ALIGNMENT
    key = jnp.arange(round_up(keys + ALIGNMENT - 1, TILE)) - foreign[:, None, None]
    return jnp.take_along_axis(mask, jnp.clip(key, 0, keys - 1), axis=2) & (key >= 0) & (key < keys)


def _listed(entries: Array, tail: int) -> Array:
    by_head = rearrange(entries, "b k n d -> k (b n) d")
    return lax.collapse(pad_axis(_with_tail(by_head, 1, tail), 1, ALIGNMENT), 0, 2)


def _most_splits(x: Ragged, programs_per_piece: int) -> int:
    to_fill_the_chip = PROGRAMS // programs_per_piece
    by_slots = x.table.shape[1] * x.keys.shape[2] // (TILES_PER_SPLIT * TILE)
    by_bytes = MOST_PARTIAL_BYTES // (4 * x.queries.size)
    return max(1, min(to_fill_the_chip, by_slots, by_bytes))


def splits_of_rows(pieces: Pieces, cached: Span, programs_per_piece: int, most: int) -> Array:
    """A row is split only as far as it has more tiles than one multiprocessor's share of all rows'."""
    share = jnp.maximum(TILES_PER_SPLIT, cached.tiles.sum() * programs_per_piece // PROGRAMS)
    tiles = cached.tiles.at[pieces.first_of_row].get(mode="clip")
    return jnp.clip(pl.cdiv(tiles, share), 1, most)


def _sizes(x: Ragged, piece: int, backend: Backend) -> Sizes:
    _, kv_heads, page, head_dim = x.keys.shape
    room = (mosaic.shared_bytes(backend) - (3 << 10)) // (2 * TILE)  # channels of tiles, beside Mosaic's own needs
    parts = 2 if head_dim == 2 * MOST_CHANNELS and room >= 2 * head_dim + MOST_CHANNELS else 1
    if head_dim > parts * MOST_CHANNELS or (x.keys.dtype.itemsize != 2 and not backend.interpret):
        raise ValueError(
            f"attention on a GPU's tensor cores takes heads of up to {MOST_CHANNELS} in bfloat16, or of 512 with "
            f"163 KB of shared memory, not of {head_dim} in {x.keys.dtype}: use kernels='auto' or 'xla'"
        )
    stages = 2 if room >= 5 * head_dim else 1  # each has keys and values, and the queries take one tile
    return Sizes(kv_heads, x.group, piece, page, head_dim, parts, stages)


@partial(jax.jit, static_argnums=(1, 2))  # so that layers that are alike lower it once
def attend(x: Ragged, scale: float, backend: Backend) -> ByToken:
    tokens, _, head_dim = x.queries.shape
    blocks, width, block = x.mask.shape
    if x.group > TILE:
        raise ValueError(
            f"attention on a GPU's tensor cores takes up to {TILE} query heads for each KV head, not {x.group}: "
            "use kernels='auto' or 'xla'"
        )
    pieces = Pieces.of(x, min(width, TILE // x.group))
    x = _in_whole_tiles(x, pieces)
    sizes = _sizes(x, pieces.size, backend)
    mask = _mask_from_origins(x.mask)
    cached = pieces.cache_span(x, TILE)
    in_block = pieces.block_span(mask, TILE)
    most_splits = _most_splits(x, sizes.kv_heads * sizes.parts)
    splits = splits_of_rows(pieces, cached, sizes.kv_heads * sizes.parts, most_splits)
    jobs = Job(
        row=pieces.row,
        start=pieces.start,
        length=pieces.length,
        place=pieces.place,
        end=pieces.of_row(x.end),
        first_cached=cached.first,
        cached=cached.tiles,
        block_origin=pieces.row % blocks * block // ALIGNMENT,
        first_in_block=in_block.first,
        in_block=in_block.tiles,
        splits=pieces.of_row(splits),
    )
    words = as_bits(rearrange(mask, "b w (n bit) -> n (b w) bit", bit=WORD), 2)
    shape = most_splits, sizes.parts, sizes.kv_heads, tokens * sizes.group, sizes.stored
    results = mosaic.kernel(
        partial(_kernel, scale=scale, sizes=sizes, backend=backend),
        "tree_attention",
        backend,
        grid={"piece": len(pieces.row), "head": sizes.kv_heads, "split": most_splits, "part": sizes.parts},
        outputs=jax.ShapeDtypeStruct(shape, jnp.float32),
    )(
        jnp.stack(jobs, axis=1),
        x.table,
        _with_tail(x.first.reshape(-1), 0),
        _with_tail(words, 1),
        _with_tail(rearrange(x.queries, "t (k g) d -> k (t g) d", g=sizes.group), 1),
        jax.tree.map(lambda pool: lax.collapse(pool, 0, 3), [x.keys, x.values]),
        [_listed(entries, mask.shape[2] - block) for entries in (x.block_keys, x.block_values)],
    )
    output, log_sum = _merged(results, x, splits, sizes)
    return output[..., :head_dim], log_sum


def _merged(results: Array, x: Ragged, splits: Array, sizes: Sizes) -> ByToken:
    """What no program wrote may hold anything."""
    outputs = rearrange(results[..., : sizes.channels], "s p k (t g) c -> s t (k g) (p c)", g=x.group)
    log_sums = rearrange(results[:, 0, ..., -1], "s k (t g) -> s t (k g)", g=x.group)
    row, is_owned = x.owners()
    written = is_owned & (jnp.arange(len(results))[:, None] < splits[row])
    outputs = jnp.where(written[..., None, None], outputs, 0)
    log_sums = jnp.where(written[..., None], log_sums, -jnp.inf)
    if len(results) == 1:
        return outputs[0], log_sums[0]
    return merge(outputs, log_sums)
