"""The sweep on a GPU, for Pallas's Triton back end: one program for each tile of each node, so one row fills a chip."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from pallas_kernels.block_verify.tiles import Reduce

TILE = 4096


def sweep(
    name: str, reduce: Reduce, wide: Sequence[Array], narrow: Sequence[Array], outputs: int, *, interpret: bool
) -> Sequence[Array]:
    rows, nodes, vocab = wide[0].shape
    tile = min(TILE, pl.next_power_of_2(vocab))
    tiles = pl.cdiv(vocab, tile)

    def kernel(*refs: Any) -> None:
        token = pl.program_id(2) * tile + jnp.arange(tile)
        inside = token < vocab
        operands = [plgpu.load(ref, mask=inside, other=0.0) for ref in refs[: len(wide)]]
        results = reduce(token, inside, *operands, *(ref[...] for ref in refs[len(wide) : -outputs]))
        for ref, result in zip(refs[-outputs:], results, strict=True):
            ref[...] = result

    per_node = pl.BlockSpec((None, None, tile), lambda r, n, t: (r, n, t))
    per_row = pl.BlockSpec((None, None, tile), lambda r, n, t: (r, 0, t))
    return pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct((rows, nodes, tiles), jnp.float32)] * outputs,
        grid=(rows, nodes, tiles),
        in_specs=[per_node if x.shape[1] == nodes else per_row for x in wide]
        + [pl.BlockSpec((None, 1), lambda r, n, t: (r, n))] * len(narrow),
        out_specs=[pl.BlockSpec((None, None, 1), lambda r, n, t: (r, n, t))] * outputs,
        compiler_params=plgpu.CompilerParams(num_warps=8, num_stages=1),
        interpret=interpret,
        name=name,
    )(*wide, *narrow)
