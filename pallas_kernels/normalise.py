"""RMS and layer norms. The native version exists because XLA orders a sum by the number of tokens."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from pallas_kernels.backend import REFERENCE, Backend, layer_of, live_only
from pallas_kernels.native import library


@partial(jax.jit, static_argnames=("eps", "offset", "centre", "backend"), inline=True)
def normalise(
    x: Float[Array, "tokens width"],
    weights: Float[Array, "*layers width"],
    layer: ArrayLike = 0,
    count: ArrayLike | None = None,
    *,
    eps: float,
    offset: float = 0.0,
    centre: bool = False,
    backend: Backend = REFERENCE,
) -> Float[Array, "tokens width"]:
    """Scales each of the first `count` tokens to a mean square of 1, and by `weights[layer] + offset`."""
    chex.assert_shape(x, (None, weights.shape[-1]))

    def definition(x: Array, weights: Array, layer: ArrayLike, count: ArrayLike | None) -> Array:
        x = x - x.mean(-1, keepdims=True) if centre else x
        scale = layer_of(weights, layer, 1).astype(jnp.float32) + offset
        return live_only(x * (lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * scale), count)

    x = x.astype(jnp.float32)
    if not backend.is_native or not x.size:
        return definition(x, weights, layer, count)
    attributes = {"eps": np.float32(eps), "offset": np.float32(offset), "centre": centre}
    native = partial(library.call, "normalise", backend, jax.ShapeDtypeStruct(x.shape, x.dtype), **attributes)
    indices = jnp.int32(layer), jnp.int32(len(x) if count is None else count)
    return library.transformed_as(definition, native)(x, weights, *indices)
