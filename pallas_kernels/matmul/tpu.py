"""The TPU kernel. A step multiplies one tile of tokens by some whole lines of its matrix."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.backend import precision_for, round_up
from pallas_kernels.matmul.quantized import Quantized, levels_of

LANES = 128
MOST_LINES = 512
BLOCK_BYTES = 2 << 20  # of weights in a step
SPARE_BYTES = 8 << 20  # of VMEM, beside the buffers of the operands


def _dot(x: Array, lines: Array) -> Array:
    return lax.dot_general(x, lines, (((1,), (1,)), ((), ())), precision_for(x.dtype), jnp.float32)


def _kernel(_: Any, x: list[Any], stacks: list[Any], output: Any) -> None:
    output[...] = _dot(x[0][...], stacks[0][...])


def _quantized_kernel(bits: int, group: int, floating: bool, _: Any, x: list[Any], stacks: Any, output: Any) -> None:
    """Widens one register's width of bytes at a time. A gather reaches only across one register."""
    values, *of_groups = stacks
    (lines, width), group_bytes = values.shape, group * bits // 8
    group_of_lane = lax.div(lax.broadcasted_iota(jnp.int32, (lines, LANES), 1), group_bytes)
    total = jnp.zeros(output.shape, jnp.float32)
    for start in range(0, width, LANES):
        (register, first), size = divmod(start // group_bytes, LANES), min(LANES, width - start)
        if first == 0:
            near = [stack[:, pl.ds(register * LANES, LANES)].astype(jnp.float32) for stack in of_groups]
        spread = partial(jnp.take_along_axis, indices=first + group_of_lane, axis=1, mode="promise_in_bounds")
        columns, (scales, *zeros) = pl.ds(start, size), (spread(numbers)[:, :size] for numbers in near)
        for strand, levels in zip(x, levels_of(values[:, columns], bits, floating), strict=True):
            weights = (levels - zeros[0] if zeros else levels) * scales
            total += _dot(strand[:, columns], weights.astype(strand.dtype))
    output[...] = total


def multiply(x: list[Array], layers: Array, weights: Array | Quantized, name: str, interpret: bool) -> Array:
    """`x` has the inputs for each strand of the weights."""
    kernel: Any = _kernel
    stacks = [weights]
    if isinstance(weights, Quantized):
        kernel = partial(_quantized_kernel, weights.bits, weights.group, weights.floating)
        stacks = jax.tree.leaves((weights.values, weights.scales, weights.zeros))
    (tiles, tile, inputs), (values, *of_groups) = x[0].shape, stacks
    outputs, line_bytes = values.shape[1], inputs * values.dtype.itemsize
    sizes = [n for n in range(LANES, MOST_LINES + 1, LANES) if n == LANES or n * line_bytes <= BLOCK_BYTES]
    lines = min(outputs, max(sizes, key=lambda n: (round_up(outputs, n) - outputs <= outputs // 16, n)))
    used = jnp.where(layers >= 0, jnp.arange(tiles), 0).max() + 1  # the grid ends with the last tile that is wanted
    widths = [inputs, *(round_up(stack.shape[2], LANES) for stack in of_groups)]
    step_bytes = len(x) * tile * inputs * x[0].dtype.itemsize + lines * (line_bytes + 4 * sum(widths[1:]) + 4 * tile)
    tokens = pl.BlockSpec((None, tile, inputs), lambda part, i, _: (i, 0, 0))

    def lines_of(width: int) -> pl.BlockSpec:
        # Tiles vary fastest, and a block is not fetched again for a tile that has the same layer as the last.
        return pl.BlockSpec((None, lines, width), lambda part, i, layers: (jnp.maximum(layers[i], 0), part, 0))

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((tiles, tile, outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(outputs, lines), used),
            in_specs=[[tokens] * len(x), [lines_of(width) for width in widths]],
            out_specs=pl.BlockSpec((None, tile, lines), lambda part, i, _: (i, 0, part)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=2 * step_bytes + SPARE_BYTES
        ),
        interpret=interpret,
        name=name,
    )(layers, x, stacks)
