"""Without Pallas: a loop over the tiles that are filled, so an empty cache costs nothing."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.tree_attention import reference
from pallas_kernels.tree_attention.operands import Attended, Operands
from pallas_kernels.tree_attention.softmax import Running

TILE = 128
LONG_TILE = 512  # has less overhead, and is used only while a row fills it
# On a GPU each turn of a loop waits for the host. Up to this size, reading every slot is expected to cost less.
MOST_BYTES_AT_ONCE = 64 << 20
MOST_FLOAT16_BYTES_AT_ONCE = 4 << 20  # float16 is for GPUs such as the T4, whose memory is a tenth as fast


def attend(x: Operands, scale: float) -> Attended:
    rows, heads, lines, head_dim = x.queries.shape
    most_bytes = MOST_FLOAT16_BYTES_AT_ONCE if x.keys.dtype == jnp.float16 else MOST_BYTES_AT_ONCE
    if rows * heads * x.slots * (2 * head_dim * x.keys.dtype.itemsize + 4 * lines) > most_bytes:
        return _by_tiles(x, scale)
    return lax.platform_dependent(cuda=lambda: reference.attend(x, scale), default=lambda: _by_tiles(x, scale))


def _by_tiles(x: Operands, scale: float) -> Attended:
    # Devices without Pallas (CPUs, GPUs before Ampere) have no fast bfloat16 products. Those GPUs do have float16's.
    dtype = jnp.float16 if x.keys.dtype == jnp.float16 else jnp.float32
    x = x._replace(queries=x.queries.astype(dtype))
    block = x.block_keys.astype(dtype), x.block_values.astype(dtype)
    running = Running.empty(x.queries.shape).absorb(x.queries, *block, x.mask[:, None], scale)
    # A step of a loop costs an accelerator more than the padding does. A CPU reads each row to its own length.
    together, apart = (partial(way, x, scale=scale) for way in (_all_rows, _each_row))
    running = together(running) if len(x.end) == 1 else lax.platform_dependent(running, cpu=apart, default=together)
    output, log_sum = running.result()
    return output, log_sum[..., 0]


def _each_row(x: Operands, running: Running, scale: float) -> Running:
    def absorb_row(row: jax.Array, running: Running) -> Running:
        own = partial(lax.dynamic_slice_in_dim, start_index=row, slice_size=1, allow_negative_indices=False)
        alone = x._replace(queries=own(x.queries), first=own(x.first), end=own(x.end), table=own(x.table))
        new = _all_rows(alone, jax.tree.map(own, running), scale)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=row, axis=0, allow_negative_indices=False)
        return jax.tree.map(write, running, new)

    return lax.fori_loop(0, len(x.end), absorb_row, running)


@jax.named_scope("tiles")
def _all_rows(x: Operands, running: Running, scale: float) -> Running:
    """Up to the end of the longest."""

    def absorb_tile(tile: int, origin: ArrayLike, index: jax.Array, running: Running) -> Running:
        slot = origin + index * tile + jnp.arange(tile)
        keys, values = (entries.astype(x.queries.dtype) for entries in x.read(slot))
        visible = (slot >= x.first[..., None]) & (slot < x.end[:, None, None])
        return running.absorb(x.queries, keys, values, visible[:, None], scale)

    begin, end = x.first.min(), x.end.max()
    tile = min(TILE, x.slots)
    if x.keys.dtype == jnp.float16:  # a GPU reads a long tile's padding sooner than it starts a second loop
        tile = min(LONG_TILE, x.slots)
    elif x.slots >= 4 * LONG_TILE:
        count = jnp.maximum(end - begin, 0) // LONG_TILE
        running = lax.fori_loop(0, count, partial(absorb_tile, LONG_TILE, begin), running)
        begin += count * LONG_TILE
    return lax.fori_loop(0, lax.div(end - begin + tile - 1, tile), partial(absorb_tile, tile, begin), running)
