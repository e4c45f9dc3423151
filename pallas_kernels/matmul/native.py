"""The products of the CPU's kernels. Those that share an input are one call, which prepares that input once."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Backend, pad_axis
from pallas_kernels.matmul.quantized import GROUP, Quantized, panel_for
from pallas_kernels.native import library


def can_share_input(matrices: Sequence[Array | Quantized], backend: Backend) -> bool:
    """Whether `products` takes them: all unquantised, or all as `quantize` makes them and of one width."""
    if not backend.is_native:
        return False
    if not any(isinstance(matrix, Quantized) for matrix in matrices):
        return True
    if not all(rounds_inputs(matrix, backend) for matrix in matrices):
        return False
    return len({_bits(matrix) for matrix in matrices}) == 1


def rounds_inputs(matrix: Array | Quantized, backend: Backend) -> bool:
    """Whether it meets inputs of 8 bits. A published quantised checkpoint was made for wider ones, and gets 16."""
    if not isinstance(matrix, Quantized) or not backend.is_native:
        return False
    return matrix.is_plain and matrix.order is None and matrix.panel == panel_for(backend)


def rounded_inputs(x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens inputs"]:
    """The definition of that rounding: each group of a token's inputs has a scale that takes its largest to 127."""
    groups = pad_axis(x, 1, GROUP).reshape(len(x), -1, GROUP)
    peaks = jnp.abs(groups).max(-1, keepdims=True)
    levels = jnp.round(groups * (127 / jnp.maximum(peaks, 1e-30)))
    return (levels * (peaks / 127)).reshape(len(x), -1)[:, : x.shape[1]]


def products(
    backend: Backend,
    x: Float[Array, "tokens inputs"],
    matrices: Sequence[Array | Quantized],
    layer: Int[Array, ""],
    count: Int[Array, ""],
    *,
    gated: bool = False,
) -> list[Float[Array, "tokens outputs"]]:
    """A result for each matrix. If `gated`, there are two matrices and one result, `silu(first) * second`."""
    results = [jax.ShapeDtypeStruct((len(x), matrix.shape[-2]), jnp.float32) for matrix in matrices]
    if gated:
        results = results[1:]
    arrays = jax.tree.leaves(matrices)
    return list(
        library.call("products", backend, results, x, layer, count, *arrays, bits=_bits(matrices[0]), gated=gated)
    )


def published_product(
    backend: Backend, x: Float[Array, "tokens inputs"], matrix: Quantized, layer: Array, count: Array
) -> Float[Array, "tokens outputs"]:
    """For every other form of quantised weights. `x` is in the order of the matrix's columns."""
    result = jax.ShapeDtypeStruct((len(x), matrix.outputs), jnp.float32)
    operands = jax.tree.leaves((x, matrix.values, matrix.scales, layer, count, matrix.zeros))
    form = {"group": matrix.group, "floating": int(matrix.floating)}
    return library.call("quantized_matmul", backend, result, *operands, **form)


def _bits(matrix: Array | Quantized) -> int:
    """0 for a matrix that is not quantised."""
    return matrix.bits if isinstance(matrix, Quantized) else 0
