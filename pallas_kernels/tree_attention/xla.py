"""Without Pallas: a loop over the tiles that are filled, so an empty cache costs nothing."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.tree_attention.operands import Attended, Operands
from pallas_kernels.tree_attention.softmax import Running

TILE = 128
LONG_TILE = 512  # has less overhead, and is used only while a row fills it


def attend(x: Operands, scale: float) -> Attended:
    # Devices without Pallas (CPUs, GPUs before Ampere) have no fast bfloat16 products either.
    x = x._replace(queries=x.queries.astype(jnp.float32))
    block = x.block_keys.astype(jnp.float32), x.block_values.astype(jnp.float32)
    running = Running.empty(x.queries.shape).absorb(x.queries, *block, x.mask[:, None], scale)
    # A step of a loop costs an accelerator more than the padding does. A CPU reads each row to its own length.
    together, apart = (partial(way, x, scale=scale) for way in (_all_rows, _each_row))
    running = together(running) if len(x.end) == 1 else lax.platform_dependent(running, cpu=apart, default=together)
    output, log_sum = running.result()
    return output, log_sum[..., 0]


def _each_row(x: Operands, running: Running, scale: float) -> Running:
    def absorb_row(row: jax.Array, running: Running) -> Running:
        own = partial(lax.dynamic_slice_in_dim, start_index=row, slice_size=1, allow_negative_indices=False)
        alone = x._replace(queries=own(x.queries), first=own(x.first), end=own(x.end), first_row=x.first_row + row)
        new = _all_rows(alone, jax.tree.map(own, running), scale)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=row, axis=0, allow_negative_indices=False)
        return jax.tree.map(write, running, new)

    return lax.fori_loop(0, len(x.end), absorb_row, running)


def _all_rows(x: Operands, running: Running, scale: float) -> Running:
    """Up to the end of the longest."""
    rows, kv_heads, _, head_dim = x.queries.shape
    slots = x.keys.shape[2]

    def absorb_tile(tile: int, origin: ArrayLike, index: jax.Array, running: Running) -> Running:
        start = jnp.minimum(origin + index * tile, slots - tile)  # the last tile may overlap the one before
        slot = start + jnp.arange(tile)
        held = (slot >= origin + index * tile) & (slot < x.end[:, None])
        corner, size = (x.first_row, 0, start, 0), (rows, kv_heads, tile, head_dim)
        keys, values = (
            lax.dynamic_slice(cache, corner, size, allow_negative_indices=False).astype(jnp.float32)
            for cache in (x.keys, x.values)
        )
        visible = held[:, None] & (slot >= x.first[..., None])
        return running.absorb(x.queries, keys, jnp.where(held[:, None, :, None], values, 0), visible[:, None], scale)

    begin, end = x.first.min(), x.end.max()
    if slots >= 4 * LONG_TILE:
        count = jnp.maximum(end - begin, 0) // LONG_TILE
        running = lax.fori_loop(0, count, partial(absorb_tile, LONG_TILE, begin), running)
        begin += count * LONG_TILE
    tile = min(TILE, slots)
    return lax.fori_loop(0, lax.div(end - begin + tile - 1, tile), partial(absorb_tile, tile, begin), running)
