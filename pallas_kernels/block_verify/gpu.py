"""The sweep on a GPU: one program for each tile of each node, so that one row fills a chip.

A tile goes straight from global memory to registers. Nothing here differs between GPUs.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backend import Backend, pad_axis
from pallas_kernels.block_verify.tiles import Reduce

TILE = 4096
SMALLEST_TILE = 512  # four numbers for each thread


def sweep(
    name: str, reduce: Reduce, wide: Sequence[Array], narrow: Sequence[Array], outputs: int, *, backend: Backend
) -> Sequence[Array]:
    rows, nodes, vocab = wide[0].shape
    wide = [pad_axis(x, 2, SMALLEST_TILE) for x in wide] if vocab < SMALLEST_TILE else wide
    size = wide[0].shape[2]
    tile = min(TILE, size - size % SMALLEST_TILE)
    tiles = pl.cdiv(size, tile)
    layout = plgpu.Layout.WG_STRIDED((tile,), vec_size=math.gcd(size, 4))  # a thread's read must be aligned

    def kernel(*refs: mosaic.Ref) -> None:
        row, node, index = map(lax.axis_index, ("row", "node", "tile"))
        start = jnp.minimum(index * tile, size - tile)  # the last tile overlaps the one before, to stay within bounds
        token = start + plgpu.layout_cast(lax.iota(jnp.int32, tile), layout)
        parts = (ref.at[row, lax.rem(node, ref.shape[1]), pl.ds(start, tile)] for ref in refs[: len(wide)])
        operands = [plgpu.load(part, layout=layout, optimized=False) for part in parts]
        numbers = [jnp.full(tile, ref[row, node]) for ref in refs[len(wide) : -outputs]]
        results = reduce(token, (token >= index * tile) & (token < vocab), *operands, *numbers)
        for ref, result in zip(refs[-outputs:], results, strict=True):
            ref[row, node, index] = result

    results = [jax.ShapeDtypeStruct((rows, nodes, tiles), jnp.float32)] * outputs
    grid = {"row": rows, "node": nodes, "tile": tiles}
    return mosaic.kernel(kernel, name, backend, grid=grid, outputs=results)(*wide, *narrow)
