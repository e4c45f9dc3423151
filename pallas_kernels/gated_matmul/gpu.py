"""The GPU kernel. A program streams the same 64 lines of both matrices past one tile of tokens."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backend import Backend, pad_axis
from pallas_kernels.mosaic import Ref

TOKENS = 128  # in a tile
LINES = 64  # of each matrix, for a program
DEPTH = 64  # inputs in a step
SHARED_BYTES = 110 << 10  # for a program, so that two fit on a multiprocessor of an H100


def _kernel(
    x: Ref, indices: Ref, gate: Ref, up: Ref, output: Ref, shared_x: Ref, shared_weights: Ref, *, backend: Backend
) -> None:
    """All operands are matrices, as `cp.async` copies only from those."""
    part, tile = map(lax.axis_index, ("lines", "tile"))
    layer = indices[0]
    live = indices[1] - tile * TOKENS
    tokens = pl.ds(tile * TOKENS, TOKENS)
    lines = pl.ds((layer * (output.shape[1] // LINES) + part) * LINES, LINES)

    def fetch(step: Array, stage: Array, copy: mosaic.Copy) -> None:
        inputs = pl.ds(step * DEPTH, DEPTH)
        copy(gate.at[lines, inputs], shared_weights.at[stage, :LINES])
        copy(up.at[lines, inputs], shared_weights.at[stage, LINES:])
        copy(x.at[tokens, inputs], shared_x.at[stage])

    def add(_: Array, stage: Array, total: Array) -> Array:
        return mosaic.product(total, shared_x.at[stage], shared_weights.at[stage], backend, transposed=True)

    steps = jnp.where(live > 0, x.shape[1] // DEPTH, 0)
    zeros = mosaic.accumulator(jnp.zeros((TOKENS, 2 * LINES), jnp.float32))
    total = mosaic.pipeline(fetch, add, zeros, backend, steps=steps, stages=shared_x.shape[0], copies=3)
    gates = total[:, :LINES]
    gated = gates / (1 + jnp.exp(-gates)) * total[:, LINES:]
    token = mosaic.accumulator(lax.broadcasted_iota(jnp.int32, gated.shape, 0))

    # Straight from the accumulator's layout, a warp would store only parts of the memory's sectors.
    staged = shared_x.at[0]
    staged[...] = jnp.where(token < live, gated, 0).astype(output.dtype)
    layout = plgpu.Layout.SMEM_GMEM_COPY(staged.shape, output.dtype, swizzle=2 * LINES)
    output[tokens, pl.ds(part * LINES, LINES)] = plgpu.load(staged, layout=layout)


@partial(jax.jit, static_argnames="backend")  # so that layers that are alike lower it once
def multiply(x: Array, gate: Array, up: Array, layer: Array, count: Array, *, backend: Backend) -> Array:
    outputs, inputs = gate.shape[-2:]
    tokens = pad_axis(x.astype(gate.dtype), 0, TOKENS)
    last_layer = gate.size // (outputs * inputs) - 1
    room = min(SHARED_BYTES, mosaic.shared_bytes(backend) - (4 << 10))
    stages = room // (2 * DEPTH * (TOKENS + 2 * LINES))
    gated = mosaic.kernel(
        partial(_kernel, backend=backend),
        "gated_matmul",
        backend,
        # Tiles vary fastest, so that those with the same weights find them in the L2 cache.
        grid={"lines": outputs // LINES, "tile": len(tokens) // TOKENS},
        outputs=jax.ShapeDtypeStruct((len(tokens), outputs), gate.dtype),
        scratch=[mosaic.shared((stages, rows, DEPTH), gate.dtype) for rows in (TOKENS, 2 * LINES)],
    )(tokens, jnp.stack([jnp.minimum(layer, last_layer), count]), gate.reshape(-1, inputs), up.reshape(-1, inputs))
    return gated[: len(x)]
