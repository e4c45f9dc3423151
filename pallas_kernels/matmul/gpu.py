"""The GPU kernel. A program streams some lines of one matrix past one tile of tokens.

The weights are the product's left side, which must have 64 lines, so that the tokens can be as few as 8. A small
matrix has too few lines to occupy the chip, so its inputs are split among programs too, whose sums are then added.
Quantised weights reach shared memory as they are stored, and are unpacked on their way to the tensor cores.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backend import Backend, round_up
from pallas_kernels.matmul.gpu_unpacking import Groups, in_unpacked_order, load_groups, unpacked
from pallas_kernels.matmul.quantized import Quantized
from pallas_kernels.mosaic import Ref

PROGRAMS = 128  # about one for each multiprocessor of an A100 or an H100
SHARED_BYTES = 110 << 10  # for a program, so that two fit on a multiprocessor of an H100
STEP_BYTES = 40 << 10  # of tokens and unpacked weights
MOST_GROUPS = 8  # in a step, since registers hold their scales and those of the next step


class Tiling(NamedTuple):
    lines: int  # of the weights, for a program
    depth: int  # inputs in a step
    window: int  # tokens that a step copies: its tile's, and more if `cp.async` could not share so few among four warps
    splits: int
    stages: int

    @classmethod
    def of(cls, x: Array, weights: Array | Quantized, backend: Backend, full: bool) -> "Tiling":
        tiles, tile, inputs = x.shape
        outputs = weights.shape[1]
        quantized = isinstance(weights, Quantized)
        bits = weights.bits if isinstance(weights, Quantized) else 16
        busy = tiles if full else 1

        wide = tile >= 64 and outputs >= 128 and busy * outputs >= 96 * PROGRAMS  # halves the reads of the tokens
        lines = 128 if wide else mosaic.ROWS
        deepest = STEP_BYTES // (2 * (lines + tile))
        if isinstance(weights, Quantized):
            deepest = min(deepest, MOST_GROUPS * weights.group)
        depth = next(n for n in (256, 128, 64) if inputs % n == 0 and n <= deepest)
        window = round_up(tile, 8 * 256 // depth)
        steps = inputs // depth

        programs = 2 * PROGRAMS if quantized else PROGRAMS  # one unpacks while another waits
        wanted = programs // (busy * pl.cdiv(outputs, lines))
        # Writing and reading the partial sums may move an eighth as many bytes as the weights have.
        affordable = inputs * bits // 8 // (64 * tile * tiles // busy)
        most_splits = max(1, min(wanted, affordable, steps))
        splits = max(n for n in range(1, most_splits + 1) if steps % n == 0)

        room = min(SHARED_BYTES, mosaic.shared_bytes(backend) - (4 << 10))
        if quantized and backend.instruction == "mma":  # which takes the unpacked weights through shared memory
            room -= 2 * lines * depth
        stage_bytes = depth * (lines * bits // 8 + 2 * window)
        return cls(lines, depth, window, splits, min(steps // splits, room // stage_bytes))


def _kernel(
    x: Ref,
    layers: Ref,
    weights: Ref,
    output: Ref,
    shared_x: Ref,
    shared_values: Ref,
    *,
    tiling: Tiling,
    backend: Backend,
) -> None:
    """All operands are matrices, as `cp.async` copies only from those. `weights` may be a `Quantized` of them."""
    part, split, index = map(lax.axis_index, ("lines", "split", "tile"))
    lines, depth, window, splits, stages = tiling
    tile = output.shape[1] // layers.shape[0]
    outputs = output.shape[2]
    steps = x.shape[1] // (depth * splits)
    width = shared_values.shape[2]
    layer = layers[index]
    first = jnp.minimum(part * (lines // 8), (outputs - lines) // 8)  # the last program may repeat some lines
    own_lines = pl.ds((layer * (outputs // 8) + first) * 8, lines)

    def fetch(step: Array, stage: Array, copy: mosaic.Copy) -> None:
        step = split * steps + step
        copy(_values(weights).at[own_lines, pl.ds(step * width, width)], shared_values.at[stage])
        copy(x.at[pl.ds(index * tile, window), pl.ds(step * depth, depth)], shared_x.at[stage])

    def groups_of(step: Array | int) -> Groups | None:
        if not isinstance(weights, Quantized):
            return None
        return load_groups(weights, own_lines, split * steps + step, depth)

    def add(step: Array, stage: Array, carry: tuple[Array, Groups | None]) -> tuple[Array, Groups | None]:
        total, groups = carry
        following = groups_of(jnp.minimum(step + 1, steps - 1))  # a step ahead, to hide the wait for them
        left = shared_values.at[stage]
        if groups is not None:
            left = unpacked(left, groups, weights, backend)
        return mosaic.product(total, left, shared_x.at[stage, :tile], backend, transposed=True), following

    @pl.when(layer >= 0)
    def _multiply() -> None:
        start = mosaic.accumulator(jnp.zeros((lines, tile), jnp.float32)), groups_of(0)
        total, _ = mosaic.pipeline(fetch, add, start, backend, steps=steps, stages=stages, copies=2)
        place = output.at[split, pl.ds(index * tile, tile), pl.ds(first * 8, lines)].transpose((1, 0))
        place[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)


def _values(weights: Ref) -> Ref:
    return weights.values if isinstance(weights, Quantized) else weights


def multiply(x: Array, layers: Array, weights: Array | Quantized, name: str, backend: Backend, full: bool) -> Array:
    """`x` has tiles of tokens in bfloat16, whose inputs are already in the weights' `order`."""
    tiles, tile, inputs = x.shape
    outputs = weights.shape[1]
    tiling = Tiling.of(x, weights, backend, full)
    tokens = lax.collapse(x, 0, 2)
    if isinstance(weights, Quantized):
        tokens = in_unpacked_order(tokens, weights.bits, tiling.depth)
        weights = replace(weights, order=None)
    values = _values(weights)
    sums = mosaic.kernel(
        partial(_kernel, tiling=tiling, backend=backend),
        name,
        backend,
        # Tiles vary fastest, so that those with the same weights find them in the L2 cache.
        grid={"lines": pl.cdiv(outputs, tiling.lines), "split": tiling.splits, "tile": tiles},
        outputs=jax.ShapeDtypeStruct((tiling.splits, tiles * tile, outputs), jnp.float32),
        scratch=[
            mosaic.shared((tiling.stages, tiling.window, tiling.depth), x.dtype),
            mosaic.shared((tiling.stages, tiling.lines, tiling.depth * values.shape[2] // inputs), values.dtype),
        ],
    )(
        jnp.pad(tokens, ((0, tiling.window - tile), (0, 0))),
        layers,
        jax.tree.map(lambda stack: lax.collapse(stack, 0, 2), weights),
    )
    return sum(jnp.unstack(sums)[1:], sums[0]).reshape(tiles, tile, outputs)  # term by term, which fuses with its user
