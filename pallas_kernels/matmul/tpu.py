"""The TPU kernel. A step multiplies one tile of tokens by some whole lines of its matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.backend import precision_for, round_up
from pallas_kernels.matmul.quantized import GROUP

LANES = 128
MOST_LINES = 512
BLOCK_BYTES = 2 << 20  # of weights in a step
SPARE_BYTES = 8 << 20  # of VMEM, beside the buffers of the operands


def _dot(x: Array, lines: Array) -> Array:
    return lax.dot_general(x, lines, (((1,), (1,)), ((), ())), precision_for(x.dtype), jnp.float32)


def _kernel(_: Any, x: Any, values: Any, output: Any) -> None:
    output[...] = _dot(x[...], values[...])


def _quantized_kernel(_: Any, x: Any, values: Any, scales: Any, output: Any) -> None:
    """Widens one register's width of inputs at a time. A gather reaches only across one register."""
    lines, inputs = values.shape
    group_of_lane = lax.div(lax.broadcasted_iota(jnp.int32, (lines, LANES), 1), GROUP)
    total = jnp.zeros(output.shape, jnp.float32)
    for start in range(0, inputs, LANES):
        (register, first), columns = divmod(start // GROUP, LANES), slice(start, min(start + LANES, inputs))
        if first == 0:
            near = scales[:, pl.ds(register * LANES, LANES)].astype(jnp.float32)
        levels = values[:, columns].astype(jnp.float32)
        spread = jnp.take_along_axis(near, first + group_of_lane, axis=1, mode="promise_in_bounds")
        total += _dot(x[:, columns], (levels * spread[:, : levels.shape[1]]).astype(x.dtype))
    output[...] = total


def multiply(x: Array, layers: Array, stacks: list[Array], name: str, interpret: bool) -> Array:
    (tiles, tile, inputs), (values, *scales) = x.shape, stacks
    outputs, line_bytes = values.shape[1], inputs * values.dtype.itemsize
    sizes = [n for n in range(LANES, MOST_LINES + 1, LANES) if n == LANES or n * line_bytes <= BLOCK_BYTES]
    lines = min(outputs, max(sizes, key=lambda n: (round_up(outputs, n) - outputs <= outputs // 16, n)))
    used = jnp.where(layers >= 0, jnp.arange(tiles), 0).max() + 1  # the grid ends with the last tile that is wanted
    widths = [inputs, *(round_up(stack.shape[2], LANES) for stack in scales)]
    step_bytes = tile * inputs * x.dtype.itemsize + lines * (line_bytes + 2 * sum(widths[1:]) + 4 * tile)

    def lines_of(width: int) -> pl.BlockSpec:
        # Tiles vary fastest, and a block is not fetched again for a tile that has the same layer as the last.
        return pl.BlockSpec((None, lines, width), lambda part, i, layers: (jnp.maximum(layers[i], 0), part, 0))

    return pl.pallas_call(
        _quantized_kernel if scales else _kernel,
        out_shape=jax.ShapeDtypeStruct((tiles, tile, outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(outputs, lines), used),
            in_specs=[pl.BlockSpec((None, tile, inputs), lambda part, i, _: (i, 0, 0)), *map(lines_of, widths)],
            out_specs=pl.BlockSpec((None, tile, lines), lambda part, i, _: (i, 0, part)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=2 * step_bytes + SPARE_BYTES
        ),
        interpret=interpret,
        name=name,
    )(layers, x, *stacks)
