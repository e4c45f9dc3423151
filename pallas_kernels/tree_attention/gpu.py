"""The GPU kernel. A program takes 64 lines of one KV head through tiles of 64 keys: the cache's, then the block's.

A small batch has too few heads to occupy the chip, so each row's tiles are split among several programs, as in
Flash-Decoding (Dao et al., 2023), and their partial softmaxes are merged afterwards. A head of 512 takes two programs,
which both compute its scores, and each sum half of its values.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backend import Backend, pad_axis, round_up
from pallas_kernels.mosaic import Ref
from pallas_kernels.tree_attention.operands import Attended, Operands
from pallas_kernels.tree_attention.softmax import LOWEST, Running, merge

TILE = mosaic.ROWS  # of lines, and of keys
DEPTH = 16  # of one instruction's product
PROGRAMS = 128  # about one for each multiprocessor of an A100 or an H100
TILES_PER_SPLIT = 4  # of a full row, at least: a split writes as many bytes as a tile has
MOST_CHANNELS = 256  # of the values that a program sums, which fill half of its registers


def _kernel(
    queries: Ref, mask: Ref, first_ref: Ref, spans: Ref, table: Ref,
    keys: Ref, values: Ref, block_keys: Ref, block_values: Ref,
    output: Ref, log_sum: Ref,
    own_queries: Ref, own_keys: Ref, own_values: Ref,
    *, scale: float, page: int, backend: Backend,
) -> None:  # fmt: skip
    """Keys and values are lists of vectors, as `cp.async` copies only from matrices. `own` is in shared memory."""
    row, head, line_tile, split = map(lax.axis_index, ("row", "head", "lines", "split"))
    (splits, _, heads, _, head_dim), block, width = output.shape, mask.shape[2], own_values.shape[2]
    split, part = (split, 0) if width == head_dim else (lax.div(split, 2), lax.rem(split, 2))
    lines, channels = pl.ds(line_tile * TILE, TILE), pl.ds(part * width, width)
    lowest, cached, end = spans[row, 0], spans[row, 1], spans[row, 2]
    share = pl.cdiv(cached + block // TILE, splits)
    begin = split * share  # counting through the `cached` tiles that the row really has, and on through the block

    def fetch(step: Array, stage: Array, copy: mosaic.Copy) -> None:
        def copy_both(sources: tuple[Ref, Ref], start: Array) -> None:
            copy(sources[0].at[pl.ds(start * TILE, TILE)], own_keys.at[stage])
            copy(sources[1].at[pl.ds(start * TILE, TILE), channels], own_values.at[stage])

        def from_cache() -> None:
            column, within = lax.div(lowest + begin + step, page // TILE), lax.rem(lowest + begin + step, page // TILE)
            copy_both((keys, values), (table[row, column] * heads + head) * (page // TILE) + within)

        def from_block() -> None:
            owner = lax.rem(row, block_keys.shape[0] // (heads * block))  # rows may share one block
            copy_both((block_keys, block_values), (owner * heads + head) * (block // TILE) + begin + step - cached)

        lax.cond(begin + step < cached, from_cache, from_block)

    def load_queries() -> None:
        own_queries[...] = _load(queries.at[row, head, lines])
        mosaic.commit(backend)

    def absorb(first: Array, step: Array, stage: Array, running: Running) -> Running:
        tile_keys, tile_values, start = own_keys.at[stage], own_values.at[stage], (lowest + begin + step) * TILE
        scores = mosaic.product(_zeros(TILE), own_queries, tile_keys, backend, transposed=True) * scale

        def in_cache() -> Array:
            @pl.when(start + TILE > end)
            def _clear_unused_slots() -> None:  # a weight of zero does not hide a NaN
                held = start + _index(width, 0) < end
                tile_values[...] = jnp.where(held, tile_values[...], jnp.zeros((), tile_values.dtype))
                mosaic.commit(backend)

            slot = start + _index(TILE, 1)
            return jnp.where((slot >= _across(first, TILE)) & (slot < end), scores, -jnp.inf)

        def in_block() -> Array:
            visible = _load(mask.at[row, lines, pl.ds((begin + step - cached) * TILE, TILE)])
            return jnp.where(visible != 0, scores, -jnp.inf)

        seen = lax.cond(begin + step < cached, in_cache, in_block)
        peak = jnp.maximum(running.peak, seen.max(1))
        weights, decay = jnp.exp(seen - _across(peak, TILE)), jnp.exp(running.peak - peak)
        earlier, narrow = _across(decay, width) * running.weighted, weights.astype(tile_values.dtype)
        spent = tile_keys.at[:, :TILE] if head_dim >= TILE else None
        weighted = mosaic.product(earlier, narrow, tile_values, backend, spare=spent)
        return Running(peak, decay * running.total + weights.sum(1), weighted)

    @pl.when(line_tile * TILE < spans[row, 3])
    def _attend() -> None:
        per_line = partial(plgpu.layout_cast, new_layout=plgpu.Layout.WGMMA.reduce(1))
        first = per_line(plgpu.load(first_ref.at[row, lines], optimized=False))
        zero = per_line(jnp.zeros(TILE, jnp.float32))
        empty = Running(zero + LOWEST, zero, _zeros(width))
        steps = jnp.clip(cached + block // TILE - begin, 0, share)
        peak, total, weighted = mosaic.pipeline(
            fetch, partial(absorb, first), empty, backend,
            steps=steps, stages=own_keys.shape[0], copies=2, meanwhile=load_queries,
        )  # fmt: skip
        output[split, row, head, lines, channels] = weighted * _across(1 / jnp.where(total == 0, 1.0, total), width)

        @pl.when(part == 0)
        def _write_once() -> None:
            log_sum[split, row, head, lines] = peak + jnp.log(total)


def _load(matrix: Ref) -> Array:
    return mosaic.accumulator(plgpu.load(matrix, optimized=False))


def _zeros(width: int) -> Array:
    return mosaic.accumulator(jnp.zeros((TILE, width), jnp.float32))


def _index(width: int, axis: int) -> Array:
    return mosaic.accumulator(lax.broadcasted_iota(jnp.int32, (TILE, width), axis))


def _across(per_line: Array, width: int) -> Array:
    return lax.broadcast_in_dim(per_line, (TILE, width), (0,))


def _in_whole_tiles(x: Operands) -> Operands:
    """Pages or heads of an odd size cost a copy of what the rows hold of this layer."""
    rows, head_dim = len(x.end), x.keys.shape[3]
    if x.keys.shape[2] % TILE or head_dim % DEPTH:
        keys, values = (pad_axis(entries, 3, DEPTH) for entries in x.read(jnp.arange(round_up(x.slots, TILE))))
        x = x._replace(keys=keys, values=values, table=jnp.arange(rows, dtype=jnp.int32)[:, None])
    names = "queries", "block_keys", "block_values"
    padded = {name: pad_axis(pad_axis(getattr(x, name), 2, TILE), 3, DEPTH) for name in names}
    mask = pad_axis(pad_axis(x.mask.astype(jnp.int16), 1, TILE), 2, TILE)
    return x._replace(**padded, mask=mask, first=pad_axis(x.first, 1, TILE))


@partial(jax.jit, static_argnums=(1, 2))  # so that layers that are alike lower it once
def attend(x: Operands, scale: float, backend: Backend) -> Attended:
    (rows, heads, lines, head_dim), dtype = x.queries.shape, x.keys.dtype
    room = (mosaic.shared_bytes(backend) - (3 << 10)) // (2 * TILE)  # channels of tiles, beside Mosaic's own needs
    parts = 2 if head_dim == 2 * MOST_CHANNELS and room >= 2 * head_dim + MOST_CHANNELS else 1
    if head_dim > parts * MOST_CHANNELS or (dtype.itemsize != 2 and not backend.interpret):
        raise ValueError(
            f"attention on a GPU's tensor cores takes heads of up to {MOST_CHANNELS} in bfloat16, or of 512 with "
            f"163 KB of shared memory, not of {head_dim} in {dtype}: use kernels='auto' or 'xla'"
        )
    lowest = x.first.min(1) // TILE
    spans = jnp.stack([lowest, jnp.maximum(pl.cdiv(x.end, TILE) - lowest, 0), x.end, x.lines], 1)
    x = _in_whole_tiles(x)
    line_tiles, width = x.queries.shape[2] // TILE, x.queries.shape[3]
    splits = max(1, min(PROGRAMS // (rows * heads * line_tiles * parts), x.slots // (TILES_PER_SPLIT * TILE)))
    stages = 2 if room >= 5 * width else 1  # each has keys and values, and the queries take one tile
    buffers = (TILE, width), (stages, TILE, width), (stages, TILE, width // parts)
    outputs, log_sums = mosaic.kernel(
        partial(_kernel, scale=scale, page=x.keys.shape[2], backend=backend),
        "tree_attention",
        backend,
        grid={"row": rows, "head": heads, "lines": line_tiles, "split": splits * parts},
        outputs=[jax.ShapeDtypeStruct((splits, *x.queries.shape[:rank]), jnp.float32) for rank in (4, 3)],
        scratch=[mosaic.shared(shape, dtype) for shape in buffers],
    )(
        x.queries, x.mask, x.first, spans, x.table,
        *(lax.collapse(entries, 0, 3) for entries in (x.keys, x.values, x.block_keys, x.block_values)),
    )  # fmt: skip
    outputs, log_sums = outputs[..., :lines, :head_dim], log_sums[..., :lines]
    return (outputs[0], log_sums[0]) if splits == 1 else merge(outputs, log_sums)
