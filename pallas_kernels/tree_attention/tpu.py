"""The TPU kernel. The grid walks a row's cache tile by tile, several KV heads at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.backend import Backend, pad_axis, round_up
from pallas_kernels.tree_attention.operands import Attended, Operands
from pallas_kernels.tree_attention.softmax import Running

SLOT_TILE = 512
LINE_TILE = 256
SUBLANES = 16  # of a bfloat16 register
LANES = 128
VMEM_BUDGET = 10 << 20  # of the 16 MiB that the compiler grants a kernel on every generation


def _kernel(
    first_tile: Any, end: Any, lines: Any, table: Any,
    queries: Any, block_keys: Any, block_values: Any, mask: Any, first: Any, keys: Any, values: Any,
    output: Any, log_sum: Any,
    *state: Any,
    scale: float,
) -> None:  # fmt: skip
    del table  # only the index maps need it
    row, step = pl.program_id(0), pl.program_id(3)
    tile = keys.shape[1]
    start = (first_tile[row] + step) * tile
    real = pl.program_id(2) * queries.shape[1] < lines[row]

    def load() -> Running:
        return Running(*(ref[...] for ref in state))

    def store(running: Running) -> None:
        for ref, value in zip(state, running, strict=True):
            ref[...] = value

    @pl.when(step == 0)
    def _attend_to_block() -> None:
        visible = (mask[...] != 0)[None]
        store(Running.empty(queries.shape).absorb(queries[...], block_keys[...], block_values[...], visible, scale))

    @pl.when(real & (start < end[row]))
    def _attend_to_tile() -> None:
        slot = start + lax.broadcasted_iota(jnp.int32, (queries.shape[1], tile), 1)
        visible = (slot >= first[...]) & (slot < end[row])
        held = start + lax.broadcasted_iota(jnp.int32, values.shape, 1) < end[row]
        clean = jnp.where(held, values[...].astype(jnp.float32), 0).astype(values.dtype)  # 0 * NaN is NaN
        store(load().absorb(queries[...], keys[...], clean, visible[None], scale))

    @pl.when(step == pl.num_programs(3) - 1)
    def _finish() -> None:
        output[...], log_sum[...] = load().result()


def _heads_per_step(kv_heads: int, line_tile: int, key_tile: int, head_dim: int, itemsize: int) -> int:
    """As many as fit: a grid step has a fixed cost that one head's tile is too small to hide."""
    width = round_up(head_dim, LANES)
    buffers = key_tile * width * (4 * itemsize + 8)
    scores_and_state = 4 * line_tile * (4 * key_tile + 6 * width + 4 * LANES)
    fitting = max(1, VMEM_BUDGET // (buffers + scores_and_state))
    return max(n for n in range(1, kv_heads + 1) if kv_heads % n == 0 and n <= fitting)


def attend(x: Operands, scale: float, backend: Backend) -> Attended:
    rows, kv_heads, lines, head_dim = x.queries.shape
    line_tile = min(LINE_TILE, round_up(lines, SUBLANES))
    tile = min(SLOT_TILE, x.keys.shape[2])
    queries = pad_axis(x.queries, 2, line_tile)
    block_keys, block_values = pad_axis(x.block_keys, 2, LANES), pad_axis(x.block_values, 2, LANES)
    mask = pad_axis(pad_axis(x.mask.astype(jnp.int32), 1, line_tile), 2, LANES)
    block = mask.shape[2]
    heads = _heads_per_step(kv_heads, line_tile, tile + block, head_dim, x.keys.dtype.itemsize)

    # A tile lies within a page, so the one that a window starts in is still whole.
    columns, page_tiles = x.table.shape[1], pl.cdiv(x.keys.shape[2], tile)
    first_tile = x.first.min(1) // tile
    steps = jnp.maximum(1, (pl.cdiv(x.end, tile) - first_tile).max())

    def cache_tile(r: Any, h: Any, _: Any, step: Any, first_tile: Any, end: Any, lines: Any, table: Any) -> Any:
        # Past a row's end the index stays where it is, and the pipeline fetches nothing new.
        index = jnp.minimum(first_tile[r] + step, lax.div(jnp.maximum(end[r] - 1, 0), tile))
        return table[r * columns + lax.div(index, page_tiles)], h, lax.rem(index, page_tiles), 0

    def per_line(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, heads, line_tile, width), lambda r, h, i, *_: (r, h, i, 0))

    def shared_by_heads(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, line_tile, width), lambda r, h, i, *_: (r, i, 0))

    block_spec = pl.BlockSpec((None, heads, block, head_dim), lambda r, h, *_: (r, h, 0, 0))
    block_specs = per_line(head_dim), block_spec, block_spec, shared_by_heads(block), shared_by_heads(1)
    cache_spec = pl.BlockSpec((None, heads, tile, head_dim), cache_tile)
    output, log_sum = pl.pallas_call(
        partial(_kernel, scale=scale),
        out_shape=[jax.ShapeDtypeStruct((*queries.shape[:3], width), jnp.float32) for width in (head_dim, 1)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(rows, kv_heads // heads, queries.shape[2] // line_tile, steps),
            in_specs=[*block_specs, cache_spec, cache_spec],
            out_specs=[per_line(head_dim), per_line(1)],
            scratch_shapes=[pltpu.VMEM((heads, line_tile, width), jnp.float32) for width in (1, 1, head_dim)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        interpret=backend.interpret,
        name="tree_attention",
    )(
        first_tile, x.end, x.lines, x.table.reshape(-1),
        queries, block_keys, block_values, mask, pad_axis(x.first, 1, line_tile)[..., None], x.keys, x.values,
    )  # fmt: skip
    return output[:, :, :lines], log_sum[:, :, :lines, 0]
