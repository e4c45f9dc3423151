"""Without Pallas: a loop over the tiles that the longest row has filled, so an empty cache costs nothing."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.tree_attention.operands import Attended, Operands
from pallas_kernels.tree_attention.softmax import Running

TILE, SMALLEST_TILE = 128, 16
CPU_TILE_ELEMENTS = 1 << 18  # XLA copies a tile before it multiplies, and the copy should stay in the processor's cache


def attend(x: Operands, scale: float) -> Attended:
    rows, kv_heads, _, head_dim = x.queries.shape
    slots = x.keys.shape[2]
    tile = min(TILE, slots)
    if jax.default_backend() == "cpu":
        tile = min(tile, max(SMALLEST_TILE, CPU_TILE_ELEMENTS // (rows * kv_heads * head_dim) // 16 * 16))
    # Devices without Pallas (CPUs, GPUs before Ampere) have no fast bfloat16 products either.
    queries = x.queries.astype(jnp.float32)

    def absorb_tile(index: jax.Array, running: Running) -> Running:
        start = jnp.minimum(index * tile, slots - tile)  # the last tile may overlap the one before
        slot = start + jnp.arange(tile)
        held = (slot >= index * tile) & (slot < x.end[:, None])
        keys, values = (
            lax.dynamic_slice(cache, (x.first_row, 0, start, 0), (rows, kv_heads, tile, head_dim)).astype(jnp.float32)
            for cache in (x.keys, x.values)
        )
        visible = held[:, None] & (slot >= x.first[..., None])
        return running.absorb(queries, keys, jnp.where(held[:, None, :, None], values, 0), visible[:, None], scale)

    block = x.block_keys.astype(jnp.float32), x.block_values.astype(jnp.float32)
    running = Running.empty(queries.shape).absorb(queries, *block, x.mask[:, None], scale)
    output, log_sum = lax.fori_loop(x.first.min() // tile, -(-x.end.max() // tile), absorb_tile, running).result()
    return output, log_sum[..., 0]
