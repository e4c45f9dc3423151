"""The sweep on a TPU: a grid step holds one tile of all of a row's nodes, a node to a sublane."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.backend import Backend, round_up
from pallas_kernels.block_verify.tiles import Reduce

TILE_ELEMENTS = 1 << 17  # 512 KiB for each operand
SUBLANES = 8
LANES = 128


def sweep(
    name: str, reduce: Reduce, wide: Sequence[Array], narrow: Sequence[Array], outputs: int, *, backend: Backend
) -> Sequence[Array]:
    rows, nodes, vocab = wide[0].shape
    tile = min(vocab, round_up(TILE_ELEMENTS // round_up(nodes, SUBLANES), LANES))
    tiles = pl.cdiv(vocab, tile)

    def kernel(*refs: Any) -> None:
        token = pl.program_id(1) * tile + lax.broadcasted_iota(jnp.int32, (nodes, tile), 1)
        results = reduce(token, token < vocab, *(ref[...] for ref in refs[:-outputs]))
        for ref, result in zip(refs[-outputs:], results, strict=True):
            ref[...] = result

    results = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct((rows, tiles, nodes, 1), jnp.float32)] * outputs,
        grid=(rows, tiles),
        in_specs=[pl.BlockSpec((None, x.shape[1], tile), lambda r, t: (r, 0, t)) for x in wide]
        + [pl.BlockSpec((None, nodes, 1), lambda r, t: (r, 0, 0))] * len(narrow),
        out_specs=[pl.BlockSpec((None, None, nodes, 1), lambda r, t: (r, t, 0, 0))] * outputs,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=backend.interpret,
        name=name,
    )(*wide, *(x[..., None] for x in narrow))
    return [result[..., 0].swapaxes(1, 2) for result in results]
