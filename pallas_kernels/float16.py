"""Arithmetic in float16, whose numbers end at 65,504. An overflow is either impossible, or gives NaN.

It never gives an infinity, since a softmax, a ReLU, a sigmoid or a cap on logits would make a plausible number of that.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import pad_axis

TOKENS = 8  # in a tile of the tensor cores. For a single one, XLA would first copy the whole matrix to float32
FRACTION_BITS = 23  # of a float32
EXPONENT_BIAS = 127
PEAK_EXPONENT = 14  # a number below 2 ** 15 cannot be rounded up to an infinity
LONGEST_SHIFT = 126  # both 2 ** 126 and its inverse are normal float32 numbers


def widened(dtype: DTypeLike) -> np.dtype:
    """Returns the type for a model's sums, residuals and gradients where they are narrowed. float16 lacks the range."""
    if jnp.dtype(dtype) == jnp.float16:
        return jnp.dtype(jnp.float32)
    return jnp.dtype(dtype)


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """`astype`, but a number that float16 cannot hold becomes NaN."""
    if jnp.dtype(dtype) != jnp.float16:
        return x.astype(dtype)
    # The test comes first, because a compiler may leave out a rounding whose result is widened again.
    return jnp.where(jnp.abs(x) <= float(jnp.finfo(jnp.float16).max), x, jnp.nan).astype(dtype)


@jax.custom_jvp
def product(x: Float[Array, "tokens inputs"], matrix: Float[Array, "outputs inputs"]) -> Float[Array, "tokens outputs"]:
    """`x @ matrix.T`, with operands in float16 and sums in float32, for float32 inputs of any size.

    Each token is scaled into float16's range by a power of two, which rounds nothing, and its result is scaled back.
    """
    peak = jnp.abs(x).max(-1, keepdims=True)
    exponent = (lax.bitcast_convert_type(peak, jnp.int32) >> FRACTION_BITS) - EXPONENT_BIAS
    shift = jnp.clip(PEAK_EXPONENT - exponent, -LONGEST_SHIFT, LONGEST_SHIFT)
    scaled = (x * _power_of_two(shift)).astype(jnp.float16)
    contraction = (((1,), (1,)), ((), ()))
    y = lax.dot_general(pad_axis(scaled, 0, TOKENS), matrix, contraction, preferred_element_type=jnp.float32)[: len(x)]
    return jnp.where(jnp.isfinite(y), y * _power_of_two(-shift), jnp.nan)


def _product_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """A gradient stays in float32 on its way through a frozen matrix, such as the head that a drafter borrows."""
    x, matrix = primals
    x_tangent, matrix_tangent = tangents
    if not isinstance(matrix_tangent, SymbolicZero):
        raise ValueError(
            "the gradient of float16 weights would underflow: give dtype='float32' to load_model to differentiate them"
        )
    return product(x, matrix), jnp.matmul(x_tangent, matrix.astype(jnp.float32).T, precision=lax.Precision.HIGHEST)


product.defjvp(_product_jvp, symbolic_zeros=True)


def _power_of_two(exponent: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Exactly, which `exp2` is not."""
    return lax.bitcast_convert_type((exponent + EXPONENT_BIAS) << FRACTION_BITS, jnp.float32)
