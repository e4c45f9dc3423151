"""The TPU kernel. Its pipeline streams the tiles that change through fast memory, and back to where they lay."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.backend import round_up

LANES = 128
BLOCK_BYTES = 512 << 10  # in float32. A step has twelve such buffers, and the compiler grants it 16 MiB


def _kernel(order: Any, pages: Any, places: Any, fresh: Any, *blocks: Any) -> None:
    del places  # only the index maps need it
    count = len(blocks) // 3
    wanted = jnp.broadcast_to(fresh[...] * (pages[order[pl.program_id(1)]] >= 0), blocks[0].shape) != 0
    for old, new, out in zip(blocks[:count], blocks[count:-count], blocks[-count:], strict=True):
        out[...] = jnp.where(wanted, new[...].astype(jnp.float32), old[...].astype(jnp.float32)).astype(out.dtype)


def _layers_per_step(layers: int, heads: int, size: int, vector: int) -> int:
    """As many as fit: a step has a fixed cost that one layer's tile is too small to hide."""
    fitting = max(1, BLOCK_BYTES // (4 * heads * size * round_up(vector, LANES)))
    return max(n for n in range(1, min(layers, fitting) + 1) if layers % n == 0)


def write_tiles(
    pools: Sequence[Array], tiles: Sequence[Array], pages: Array, places: Array, fresh: Array, interpret: bool
) -> list[Array]:
    layers, count, heads, size, vector = tiles[0].shape
    if pages.ndim == 2:  # no block spans pages that lie unevenly, so they count as the many tiles of one layer
        layers = 1
        pages = pages.reshape(-1)
    by_layer = [pool.reshape(layers, -1, *pool.shape[1:]) for pool in pools]
    tiles = [x.reshape(layers, -1, heads, size, vector) for x in tiles]

    def in_pool(group: Any, step: Any, order: Any, pages: Any, places: Any) -> Any:
        return group, jnp.maximum(pages[order[step]], 0), 0, places[lax.rem(order[step], count)], 0

    together = _layers_per_step(layers, heads, size, vector)
    shape = together, None, heads, size, vector
    old = pl.BlockSpec(shape, in_pool)
    new = pl.BlockSpec(shape, lambda group, step, order, *_: (group, order[step], 0, 0, 0))
    mask = pl.BlockSpec((None, size, 1), lambda group, step, order, *_: (lax.rem(order[step], count), 0, 0))
    # Tiles that have a page come first, and the grid ends with them. If none has, one step changes nothing.
    order = jnp.argsort(pages < 0)
    steps = jnp.maximum(1, (pages >= 0).sum())
    written = pl.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in by_layer],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(layers // together, steps),
            in_specs=[mask, *[old] * len(pools), *[new] * len(pools)],
            out_specs=[old] * len(pools),
        ),
        input_output_aliases={4 + index: index for index in range(len(pools))},
        interpret=interpret,
        name="write_tiles",
    )(order, pages, places, fresh[..., None].astype(jnp.int32), *by_layer, *tiles)
    return [lax.collapse(pool, 0, 2) for pool in written]
