"""The TPU kernel. A step multiplies one tile of tokens by some whole lines of its matrix."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.backend import precision_for, round_up
from pallas_kernels.matmul.quantized import Quantized, levels_of

Ref = Any

LANES = 128
MOST_LINES = 512
BLOCK_BYTES = 2 << 20  # of weights in a step
SPARE_BYTES = 8 << 20  # of VMEM, beside the buffers of the operands


def _dot(x: Array, lines: Array) -> Array:
    return lax.dot_general(x, lines, (((1,), (1,)), ((), ())), precision_for(x.dtype), jnp.float32)


def _kernel(_: Ref, x: list[Ref], stacks: list[Ref], output: Ref) -> None:
    output[...] = _dot(x[0][...], stacks[0][...])


class Form(NamedTuple):
    """What a kernel needs to know of a `Quantized`, beside its arrays."""

    bits: int
    floating: bool
    group_bytes: int


def _scaling_results(form: Form, _: Ref, x: list[Ref], stacks: list[Ref], output: Ref) -> None:
    """Multiplies by the bare levels, one register's width of bytes at a time, and scales each group's result.

    A register's width holds several groups. The tokens are repeated for each, with zero for the inputs of the others,
    so that one product gives all their results apart. A zero takes its multiple of the group's sum of inputs away.
    """
    values, *of_groups = stacks
    tile = output.shape[0]
    width = values.shape[1]
    total = jnp.zeros(output.shape, jnp.float32)
    for start in range(0, width, LANES):
        register, first = divmod(start // form.group_bytes, LANES)
        if first == 0:  # a result has its lines along the lanes
            scales, *zeros = (stack[:, pl.ds(register * LANES, LANES)].astype(jnp.float32).T for stack in of_groups)
        size = min(LANES, width - start)
        columns = pl.ds(start, size)
        groups = size // form.group_bytes
        tokens = [_once_for_each_group(strand[:, columns], groups) for strand in x]
        levels = levels_of(values[:, columns], form.bits, form.floating)
        dtype = x[0].dtype  # which holds every level exactly
        results = reduce(jnp.add, (_dot(a.astype(dtype), b.astype(dtype)) for a, b in zip(tokens, levels, strict=True)))
        if zeros:
            input_sums = reduce(jnp.add, tokens).sum(1, keepdims=True)
        for group in range(groups):
            rows = slice(group * tile, (group + 1) * tile)
            place = slice(first + group, first + group + 1)
            result = results[rows]
            if zeros:
                result -= input_sums[rows] * zeros[0][place]
            total += result * scales[place]
    output[...] = total


def _once_for_each_group(x: Array, groups: int) -> Array:
    """Stacks copies of the tokens, each with only one group's inputs. In float32, 8 tokens are a whole register."""
    tile, width = x.shape
    x = x.astype(jnp.float32)
    if groups == 1:
        return x
    shape = groups * tile, width
    group_of_row = lax.div(lax.broadcasted_iota(jnp.int32, shape, 0), tile)
    group_of_lane = lax.div(lax.broadcasted_iota(jnp.int32, shape, 1), width // groups)
    return jnp.where(group_of_row == group_of_lane, jnp.concatenate([x] * groups), 0)


def _scaling_weights(form: Form, _: Ref, x: list[Ref], stacks: list[Ref], output: Ref) -> None:
    """Widens one register's width of bytes at a time. A gather reaches only across one register."""
    values, *of_groups = stacks
    lines, width = values.shape
    group_of_lane = lax.div(lax.broadcasted_iota(jnp.int32, (lines, LANES), 1), form.group_bytes)
    total = jnp.zeros(output.shape, jnp.float32)
    for start in range(0, width, LANES):
        register, first = divmod(start // form.group_bytes, LANES)
        if first == 0:
            near = [stack[:, pl.ds(register * LANES, LANES)].astype(jnp.float32) for stack in of_groups]
        columns = pl.ds(start, min(LANES, width - start))
        spread = partial(jnp.take_along_axis, indices=first + group_of_lane, axis=1, mode="promise_in_bounds")
        scales, *zeros = (spread(numbers)[:, : columns.size] for numbers in near)
        for strand, levels in zip(x, levels_of(values[:, columns], form.bits, form.floating), strict=True):
            weights = (levels - zeros[0] if zeros else levels) * scales
            total += _dot(strand[:, columns], weights.astype(strand.dtype))
    output[...] = total


def _quantized_kernel(weights: Quantized, tile: int) -> Callable[..., None]:
    """Scales the results, unless a group has more of them, one for each token, than it has bytes, as in prefill."""
    form = Form(weights.bits, weights.floating, weights.group * weights.bits // 8)
    return partial(_scaling_results if tile <= form.group_bytes else _scaling_weights, form)


def multiply(x: list[Array], layers: Array, weights: Array | Quantized, name: str, interpret: bool) -> Array:
    """`x` has the inputs for each strand of the weights."""
    kernel: Callable[..., None] = _kernel
    stacks = [weights]
    if isinstance(weights, Quantized):
        kernel = _quantized_kernel(weights, tile=x[0].shape[1])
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
