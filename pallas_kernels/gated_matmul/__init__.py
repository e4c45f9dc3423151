"""Both widening products of a SwiGLU and their gating, so that neither product reaches main memory."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from pallas_kernels.backend import REFERENCE, Backend
from pallas_kernels.matmul import Weights, kernel_for, matmul, native
from pallas_kernels.native import library

FEWEST_OUTPUTS = 6144  # which give 96 programs to a tile of tokens. A narrower product needs its inputs split


def is_fused(tokens: int, gate: Weights, up: Weights, count: ArrayLike | None, backend: Backend) -> bool:
    """Whether one kernel takes both products. On a GPU, the results of few tokens are too small to matter."""
    if backend.is_native:
        return tokens > 0 and native.can_share_input([gate, up], backend)
    if backend.of("gated_matmul").name != "gpu":
        return False
    if any(kernel_for(tokens, weights, count, backend) != "live_matmul" for weights in (gate, up)):
        return False
    return gate.shape[-2] >= FEWEST_OUTPUTS and gate.shape[-2] % 64 == 0


def gated_matmul(
    x: Float[Array, "tokens inputs"],
    gate: Weights,
    up: Weights,
    layer: ArrayLike = 0,
    count: ArrayLike | None = None,
    *,
    backend: Backend = REFERENCE,
) -> Float[Array, "tokens outputs"]:
    """`silu(matmul(x, gate)) * matmul(x, up)`, rounded to the weights' type, as the next product would round it.

    The native kernel leaves that to the next product.
    """
    if not is_fused(len(x), gate, up, count, backend):
        return _definition(backend, x, gate, up, layer, count)
    if backend.is_native:
        chex.assert_equal(gate.shape, up.shape)
        chex.assert_shape(x, (None, gate.shape[-1]))
        indices = jnp.int32(layer), jnp.int32(len(x) if count is None else count)
        multiply = library.transformed_as(partial(_unrounded, REFERENCE), partial(_native, backend))
        return multiply(x.astype(jnp.float32), gate, up, *indices)
    from pallas_kernels.gated_matmul import gpu  # Mosaic GPU is experimental, and only imported on use

    fused = library.transformed_as(partial(_definition, REFERENCE), partial(gpu.multiply, backend=backend))
    return fused(x, gate, up, jnp.int32(layer), jnp.int32(count))


def _definition(
    backend: Backend, x: Array, gate: Weights, up: Weights, layer: ArrayLike, count: ArrayLike | None
) -> Array:
    return _unrounded(backend, x, gate, up, layer, count).astype(gate.dtype)


def _unrounded(
    backend: Backend, x: Array, gate: Weights, up: Weights, layer: ArrayLike, count: ArrayLike | None
) -> Array:
    gates, values = (matmul(x, weights, layer, count, backend=backend) for weights in (gate, up))
    return jax.nn.silu(gates) * values


def _native(backend: Backend, x: Array, gate: Weights, up: Weights, layer: Array, count: Array) -> Array:
    return native.products(backend, x, [gate, up], layer, count, gated=True)[0]
