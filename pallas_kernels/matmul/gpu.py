"""The GPU kernel. A program streams some lines of one matrix past one tile of tokens.

The weights are the product's left side, which must have 64 lines, so that the tokens can be as few as 8. A small
matrix has too few lines to occupy the chip, so its inputs are split among programs too, whose sums are then added.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backend import Backend, round_up
from pallas_kernels.matmul.quantized import GROUP
from pallas_kernels.mosaic import Ref

PROGRAMS = 128  # about one for each multiprocessor of an A100 or an H100
SHARED_BYTES = 110 << 10  # for a program, so that two fit on a multiprocessor of an H100
STEP_BYTES = 40 << 10


class Tiling(NamedTuple):
    lines: int  # of the weights, for a program
    depth: int  # inputs in a step
    window: int  # tokens that a step copies: its tile's, and more if `cp.async` could not share so few among four warps
    splits: int
    stages: int

    @classmethod
    def of(cls, x: Array, values: Array, backend: Backend, full: bool) -> "Tiling":
        (tiles, tile, inputs), outputs, size = x.shape, values.shape[1], values.dtype.itemsize
        busy = tiles if full else 1
        wide = tile >= 64 and outputs >= 128 and busy * outputs >= 96 * PROGRAMS  # halves the reads of the tokens
        lines = 128 if wide else mosaic.ROWS
        depth = next(n for n in (256, 128, 64) if inputs % n == 0 and 2 * n * (lines + tile) <= STEP_BYTES)
        window, steps = round_up(tile, 8 * 256 // depth), inputs // depth
        wanted = PROGRAMS * 2 // size  # with int8, one program widens while another waits
        # Writing and reading the partial sums may move an eighth as many bytes as the weights have.
        most = min(wanted // (busy * pl.cdiv(outputs, lines)), inputs * size // (64 * tile * tiles // busy), steps)
        splits = max(n for n in range(1, max(1, most) + 1) if steps % n == 0)
        widened = 2 * lines * depth if size == 1 and backend.instruction == "mma" else 0
        room = min(SHARED_BYTES, mosaic.shared_bytes(backend) - (4 << 10)) - widened
        return cls(lines, depth, window, splits, min(steps // splits, room // (depth * (lines * size + 2 * window))))


def _kernel(
    x: Ref,
    layers: Ref,
    stacks: list[Ref],
    output: Ref,
    own_x: Ref,
    own_values: Ref,
    *,
    tiling: Tiling,
    backend: Backend,
) -> None:
    """All are matrices, as `cp.async` copies only from those. `own` is in shared memory."""
    part, split, index = map(lax.axis_index, ("lines", "split", "tile"))
    (lines, depth, window, splits, stages), (values, *scales) = tiling, stacks
    tile, outputs, steps = output.shape[1] // layers.shape[0], output.shape[2], x.shape[1] // (depth * splits)
    layer = layers[index]
    first = jnp.minimum(part * (lines // 8), (outputs - lines) // 8)  # the last program may repeat some lines
    own_lines = pl.ds((layer * (outputs // 8) + first) * 8, lines)

    def fetch(step: Array, stage: Array, copy: mosaic.Copy) -> None:
        columns = pl.ds((split * steps + step) * depth, depth)
        copy(values.at[own_lines, columns], own_values.at[stage])
        copy(x.at[pl.ds(index * tile, window), columns], own_x.at[stage])

    def scales_of(step: Array | int) -> list[Array]:
        groups = [(split * steps + step) * (depth // GROUP) + group for group in range(depth // GROUP)]
        load = partial(plgpu.load, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
        return [load(stack.at[own_lines, group]) for stack in scales for group in groups]

    def add(step: Array, stage: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        total, own_scales = carry
        following = scales_of(jnp.minimum(step + 1, steps - 1))  # a step ahead, to hide the wait for them
        left = _widened(own_values.at[stage], own_scales, backend) if scales else own_values.at[stage]
        return mosaic.product(total, left, own_x.at[stage, :tile], backend, transposed=True), following

    @pl.when(layer >= 0)
    def _multiply() -> None:
        start = mosaic.accumulator(jnp.zeros((lines, tile), jnp.float32)), scales_of(0)
        total, _ = mosaic.pipeline(fetch, add, start, backend, steps=steps, stages=stages, copies=2)
        place = output.at[split, pl.ds(index * tile, tile), pl.ds(first * 8, lines)].transpose((1, 0))
        place[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)


def _widened(values: Ref, scales: list[Array], backend: Backend) -> Array:
    """int8 to bfloat16, in registers."""
    levels = mosaic.accumulator(plgpu.load(values, layout=plgpu.Layout.WGMMA_UPCAST_2X))
    if backend.capability < 9:  # Mosaic's direct conversion needs an instruction that came with Hopper
        levels = as_float(levels)
    spread = [mosaic.accumulator(lax.broadcast_in_dim(scale, (len(scale), GROUP), (0,))) for scale in scales]
    return levels.astype(jnp.bfloat16) * jnp.concatenate(spread, axis=1)


def as_float(levels: Array) -> Array:
    """From 2**23 on, the last bits of a float32 count in ones. Mosaic would fold a plain conversion into the next."""
    offset = np.float32(1.5 * 2**23)
    return lax.bitcast_convert_type(levels.astype(jnp.int32) + offset.view(np.int32), jnp.float32) - offset


def multiply(x: Array, layers: Array, stacks: list[Array], name: str, backend: Backend, full: bool) -> Array:
    (tiles, tile, _), values = x.shape, stacks[0]
    tiling, outputs = Tiling.of(x, values, backend, full), values.shape[1]
    buffers = (tiling.window, x.dtype), (tiling.lines, values.dtype)
    sums = mosaic.kernel(
        partial(_kernel, tiling=tiling, backend=backend),
        name,
        backend,
        # Tiles vary fastest, so that those with the same weights find them in the L2 cache.
        grid={"lines": pl.cdiv(outputs, tiling.lines), "split": tiling.splits, "tile": tiles},
        outputs=jax.ShapeDtypeStruct((tiling.splits, tiles * tile, outputs), jnp.float32),
        scratch=[mosaic.shared((tiling.stages, rows, tiling.depth), dtype) for rows, dtype in buffers],
    )(
        jnp.pad(lax.collapse(x, 0, 2), ((0, tiling.window - tile), (0, 0))),
        layers,
        [lax.collapse(s, 0, 2) for s in stacks],
    )
    return sum(jnp.unstack(sums)[1:], sums[0]).reshape(tiles, tile, outputs)  # term by term, which fuses with its user
