"""The GPU kernel, for Pallas's Triton back end (Ampere and later).

A small batch has too few heads to occupy the chip, so each row's prefix is split among several programs, as in
Flash-Decoding (Dao et al., 2023), and their partial softmaxes are merged afterwards.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from pallas_kernels.backend import pad_axis
from pallas_kernels.tree_attention.operands import Attended, Operands
from pallas_kernels.tree_attention.softmax import Running, merge

SMALLEST_TILE = 16  # of a tensor-core product
LINE_TILE = 64
TILE_BYTES = 16 << 10  # keys and values, double-buffered, then fit the 99 KiB of shared memory of an L4
PROGRAMS = 256  # about two for each multiprocessor of an H100
SLOTS_PER_SPLIT = 256


def _kernel(
    queries_ref: Any, block_keys: Any, block_values: Any, mask: Any, first_ref: Any, keys: Any, values: Any,
    end_ref: Any, lines: Any, table: Any,
    output: Any, log_sum: Any,
    *, scale: float, tile: int, block_tile: int, splits: int,
) -> None:  # fmt: skip
    row, head = pl.program_id(0), pl.program_id(1)
    line_tile_index, split = lax.div(pl.program_id(2), splits), lax.rem(pl.program_id(2), splits)
    queries, first, end = queries_ref[...], first_ref[...], end_ref[row]
    real = line_tile_index * queries.shape[0] < lines[row]
    channel, page_size = jnp.arange(queries.shape[1]), keys.shape[2]

    def absorb_block_tile(index: jax.Array, running: Running) -> Running:
        span = pl.ds(index * block_tile, block_tile)
        return running.absorb(queries, block_keys[span, :], block_values[span, :], mask[:, span] != 0, scale)

    def absorb_cache_tile(index: jax.Array, running: Running) -> Running:
        slot = index * tile + jnp.arange(tile)
        seen = (slot >= first.min()) & (slot < end)
        page = plgpu.load(table.at[row, lax.div(slot, page_size)], mask=seen, other=0)
        where = page[:, None], head, lax.rem(slot, page_size)[:, None], channel[None, :]
        tile_keys, tile_values = (
            plgpu.load(cache.at[where], mask=seen[:, None] & (channel < keys.shape[3])[None, :], other=0.0)
            for cache in (keys, values)
        )
        visible = (slot[None, :] >= first[:, None]) & (slot < end)[None, :]
        return running.absorb(queries, tile_keys, tile_values, visible, scale)

    # The splits share the tiles that this row really has. The last split, whose share is smallest, takes the block.
    lowest, highest = lax.div(first.min(), tile), jnp.where(real, pl.cdiv(end, tile), 0)
    share = pl.cdiv(jnp.maximum(highest - lowest, 0), splits)
    start = lowest + split * share
    running = lax.fori_loop(start, jnp.minimum(start + share, highest), absorb_cache_tile, Running.empty(queries.shape))
    block_tiles = (real & (split == splits - 1)).astype(jnp.int32) * (block_keys.shape[0] // block_tile)
    output[...], log_sum[...] = lax.fori_loop(0, block_tiles, absorb_block_tile, running).result()


def _tile_size(size: int, largest: int) -> int:
    return max(SMALLEST_TILE, min(largest, pl.next_power_of_2(size)))


def attend(x: Operands, scale: float, interpret: bool) -> Attended:
    rows, kv_heads, lines, head_dim = x.queries.shape
    width = max(SMALLEST_TILE, pl.next_power_of_2(head_dim))
    tile = _tile_size(64, TILE_BYTES // (width * x.keys.dtype.itemsize))
    line_tile, block_tile = _tile_size(lines, min(LINE_TILE, tile)), _tile_size(x.mask.shape[2], tile)

    queries = pad_axis(pad_axis(x.queries, 2, line_tile), 3, width)
    block_keys, block_values = (pad_axis(pad_axis(a, 2, block_tile), 3, width) for a in (x.block_keys, x.block_values))
    mask = pad_axis(pad_axis(x.mask.astype(jnp.int8), 1, line_tile), 2, block_tile)
    # Padding repeats the last line's window, so that it does not widen the range of tiles.
    first = jnp.pad(x.first, ((0, 0), (0, queries.shape[2] - lines)), mode="edge")
    line_tiles, block = queries.shape[2] // line_tile, mask.shape[2]
    splits = max(1, min(PROGRAMS // (rows * kv_heads * line_tiles), x.slots // SLOTS_PER_SPLIT))

    def partial_result(size: int) -> pl.BlockSpec:
        shape = None, None, None, line_tile, size
        return pl.BlockSpec(shape, lambda r, h, i: (lax.rem(i, splits), r, h, lax.div(i, splits), 0))

    block_spec = pl.BlockSpec((None, None, block, width), lambda r, h, i: (r, h, 0, 0))
    outputs, log_sums = pl.pallas_call(
        partial(_kernel, scale=scale, tile=tile, block_tile=block_tile, splits=splits),
        out_shape=[jax.ShapeDtypeStruct((splits, *queries.shape[:3], size), jnp.float32) for size in (width, 1)],
        grid=(rows, kv_heads, line_tiles * splits),
        in_specs=[
            pl.BlockSpec((None, None, line_tile, width), lambda r, h, i: (r, h, lax.div(i, splits), 0)),
            block_spec,
            block_spec,
            pl.BlockSpec((None, line_tile, block), lambda r, h, i: (r, lax.div(i, splits), 0)),
            pl.BlockSpec((None, line_tile), lambda r, h, i: (r, lax.div(i, splits))),
            *[pl.BlockSpec()] * 5,
        ],
        out_specs=[partial_result(width), partial_result(1)],
        compiler_params=plgpu.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="tree_attention",
    )(queries, block_keys, block_values, mask, first, x.keys, x.values, x.end, x.lines, x.table)
    return merge(outputs[..., :lines, :head_dim], log_sums[..., :lines, 0])
