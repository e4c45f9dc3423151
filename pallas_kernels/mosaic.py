"""What the GPU kernels share: the launch, the pipeline of copies and the product, on Pallas's Mosaic GPU.

Hopper multiplies with `wgmma` and copies with its TMA unit, and Ampere and Ada with `mma` and `cp.async`. All that
differs between them is in this file, so that interpreting the first tests nearly all of the second.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.backend import Backend

Ref = Any
Carry = TypeVar("Carry")
Copy = Callable[[Ref, Ref], None]

ROWS = 64  # a product's left side has a multiple of these: 16 for each warp of a program


def kernel(
    body: Callable[..., None],
    name: str,
    backend: Backend,
    *,
    grid: Mapping[str, int],
    outputs: Any,
    scratch: Sequence[Any] = (),
) -> Callable[..., Any]:
    """Calls `body(*inputs, *outputs, *scratch)` in each program, which finds its place with `lax.axis_index`.

    Inputs and outputs are whole, and in global memory. The grid's last axis is the one that varies fastest.
    """
    return plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams() if backend.interpret else None,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )


def shared(shape: Sequence[int], dtype: DTypeLike) -> Any:
    """Shared memory for operands of `product`, swizzled so that reading them meets no bank conflict.

    What is copied into it must start on a multiple of 8 rows, in an array that has a multiple of 8.
    """
    size = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(8 * size * shape[-1])
    transforms = plgpu.TilingTransform((8, swizzle // size)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def shared_bytes(backend: Backend) -> int:
    """How much shared memory one program may have."""
    return {8.0: 163, 9.0: 227, 10.0: 227}.get(backend.capability, 99) << 10


def pipeline(
    fetch: Callable[[Array, Array, Copy], None],
    use: Callable[[Array, Array, Carry], Carry],
    carry: Carry,
    backend: Backend,
    *,
    steps: ArrayLike,
    stages: int,
    copies: int,
    meanwhile: Callable[[], None] = lambda: None,
) -> Carry:
    """Folds `use(step, stage, carry)` over the steps, while the copies of the next `stages - 1` are under way.

    `fetch(step, stage, copy)` calls `copy(source, destination)` exactly `copies` times, to fill the caller's buffers
    for that stage from global memory. Sources must lie within their arrays. `steps` may be traced, and zero.
    `meanwhile` runs once, while the first copies are under way.
    """

    def run(barriers: Ref = None) -> Carry:
        def start(step: Array, stage: Array) -> None:
            def copy(source: Ref, destination: Ref) -> None:
                barrier = None if barriers is None else barriers.at[stage]
                plgpu.copy_gmem_to_smem(source, destination, barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

            fetch(step, stage, copy)

        def turn(step: Array, carry: Carry) -> Carry:
            stage = lax.rem(step, stages)
            if barriers is None:  # `cp.async` can only wait until a fixed number of the latest copies are left
                later, none = (partial(plgpu.wait_gmem_to_smem, left) for left in ((stages - 1) * copies, 0))
                lax.cond(step + stages <= steps, later, none)
            else:
                plgpu.barrier_wait(barriers.at[stage])
            carry = use(step, stage, carry)

            @pl.when(step + stages < steps)
            def _refill() -> None:
                commit(backend)  # or the copy could overtake the reads of what it replaces
                start(step + stages, stage)

            return carry

        pl.loop(0, jnp.minimum(steps, stages))(lambda step: start(step, step))
        meanwhile()
        return lax.fori_loop(0, steps, turn, carry)

    if backend.capability < 9:
        return run()
    return pl.run_scoped(run, plgpu.Barrier(num_arrivals=copies, num_barriers=stages))


def commit(backend: Backend) -> None:
    """Orders the program's own use of shared memory before that of `wgmma` and the TMA, which bypass its barriers."""
    if backend.capability >= 9:
        plgpu.commit_smem()


def accumulator(x: Array) -> Array:
    """Lays a matrix out in registers as both instructions do their results. Whatever is computed from it follows."""
    return plgpu.layout_cast(x, plgpu.Layout.WGMMA)


def product(
    total: Array, left: Ref, right: Ref, backend: Backend, *, transposed: bool = False, spare: Ref = None
) -> Array:
    """`total + left @ right`, or with `right.T`. `right` is in `shared` memory; `left` is too, or is an `accumulator`.

    The operands are bfloat16, and the sum is float32. `mma` passes a `left` in registers through shared memory:
    through `spare`, if there is some of that shape to overwrite.
    """
    if backend.instruction == "mma" and isinstance(left, Array):

        def staged(buffer: Ref) -> Array:  # Mosaic has no direct way from the layout of a result to that of an operand
            buffer[...] = left
            return product(total, buffer, right, backend, transposed=transposed)

        return pl.run_scoped(staged, shared(left.shape, left.dtype)) if spare is None else staged(spare)
    right = right.transpose((1, 0)) if transposed else right
    if backend.instruction == "wgmma":
        return pl.run_state(lambda sums: plgpu.wgmma(sums, left, right))(plgpu.ACC.init(total))
    return plgpu.mma(total, plgpu.load(left), plgpu.load(right, optimized=transposed))
