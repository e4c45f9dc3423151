"""The TPU kernel. Its pipeline streams the tiles that change through fast memory, and back to where they lay."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def _kernel(order: Any, pages: Any, places: Any, fresh: Any, *blocks: Any) -> None:
    del places  # only the index maps need it
    count = len(blocks) // 3
    wanted = jnp.broadcast_to(fresh[...] * (pages[order[pl.program_id(0)]] >= 0), blocks[0].shape) != 0
    for old, new, out in zip(blocks[:count], blocks[count:-count], blocks[-count:], strict=True):
        out[...] = jnp.where(wanted, new[...].astype(jnp.float32), old[...].astype(jnp.float32)).astype(out.dtype)


def write_tiles(
    pools: Sequence[Array], tiles: Sequence[Array], pages: Array, places: Array, fresh: Array, interpret: bool
) -> list[Array]:
    _, count, heads, size, head_dim = tiles[0].shape
    pages = pages.reshape(-1)

    def in_pool(step: Any, order: Any, pages: Any, places: Any) -> Any:
        return jnp.maximum(pages[order[step]], 0), 0, places[lax.rem(order[step], count)], 0

    shape = None, heads, size, head_dim
    old, new = pl.BlockSpec(shape, in_pool), pl.BlockSpec(shape, lambda step, order, *_: (order[step], 0, 0, 0))
    mask = pl.BlockSpec((None, size, 1), lambda step, order, *_: (lax.rem(order[step], count), 0, 0))
    # Tiles that have a page come first, and the grid ends with them. If none has, one step changes nothing.
    order, steps = jnp.argsort(pages < 0), jnp.maximum(1, (pages >= 0).sum())
    return pl.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pools],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(steps,),
            in_specs=[mask, *[old] * len(pools), *[new] * len(pools)],
            out_specs=[old] * len(pools),
        ),
        input_output_aliases={4 + index: index for index in range(len(pools))},
        interpret=interpret,
        name="write_tiles",
    )(order, pages, places, fresh[..., None].astype(jnp.int32), *pools, *(lax.collapse(x, 0, 2) for x in tiles))
