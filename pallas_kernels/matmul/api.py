"""The one entry point, and the definition."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from pallas_kernels.backend import REFERENCE, Backend, layer_of, live_only, precision_for
from pallas_kernels.matmul.quantized import Quantized, panel_for
from pallas_kernels.native import library


@partial(jax.jit, static_argnames="backend", inline=True)
def matmul(
    x: Float[Array, "tokens inputs"],
    weights: Float[Array, "*layers outputs inputs"] | Quantized,
    layer: ArrayLike = 0,
    count: ArrayLike | None = None,
    *,
    backend: Backend = REFERENCE,
) -> Float[Array, "tokens outputs"]:
    """`x @ weights[layer].T` in float32, for the first `count` tokens. The others get zero.

    `x` is first rounded to the weights' type. `layer` counts through all of their leading axes, such as layers and
    experts. The native version reads the layer where it lies, and takes the time of `count` tokens.
    """
    chex.assert_shape(x, (None, weights.shape[-1]))
    foreign = isinstance(weights, Quantized) and weights.panel != panel_for(backend)
    if not backend.is_native or foreign or not x.size:
        return _definition(x, weights, layer, count)
    indices = jnp.int32(layer), jnp.int32(len(x) if count is None else count)
    return library.transformed_as(_definition, partial(_native, backend))(x.astype(jnp.float32), weights, *indices)


def _definition(x: Array, weights: Array | Quantized, layer: ArrayLike, count: ArrayLike | None) -> Array:
    own = jax.tree.map(lambda stack: layer_of(stack, layer, 2), weights)
    matrix = own.dequantized() if isinstance(own, Quantized) else own
    contraction = (((1,), (1,)), ((), ()))
    y = lax.dot_general(x.astype(matrix.dtype), matrix, contraction, precision_for(matrix.dtype), jnp.float32)
    return live_only(y, count)


def _native(backend: Backend, x: Array, weights: Array | Quantized, layer: Array, count: Array) -> Array:
    name = "quantized_matmul" if isinstance(weights, Quantized) else "matmul"
    result = jax.ShapeDtypeStruct((len(x), weights.shape[-2]), jnp.float32)
    return library.call(name, backend, result, x, *jax.tree.leaves(weights), layer, count)
