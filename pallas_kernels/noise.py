"""Random numbers by Threefry, equal bit for bit to `jax.random`'s. Each depends only on its key and its id.

The native version exists because on a CPU, jax turns every use of a key into a loop. Those loops were a quarter of all
that a round of decoding had to compile.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, UInt32

from pallas_kernels.backend import REFERENCE, Backend
from pallas_kernels.native import library

MANTISSA_BITS = 23
CONTENDERS = 4  # for a draw, of which all but the first are there only for a near tie


def fold_in(
    keys: UInt32[Array, "*batch 2"], numbers: Int[ArrayLike, "*#batch"], backend: Backend = REFERENCE
) -> UInt32[Array, "*batch 2"]:
    """Derives a new key from each key and its number."""
    numbers = jnp.asarray(numbers)
    batch = jnp.broadcast_shapes(keys.shape[:-1], numbers.shape)
    halves = _threefry(jnp.broadcast_to(keys, (*batch, 2)), jnp.broadcast_to(numbers, batch)[..., None], backend)
    return jnp.concatenate(halves, axis=-1)


def uniform(
    keys: UInt32[Array, "*batch 2"], ids: Int[Array, "*#batch n"], backend: Backend = REFERENCE
) -> Float[Array, "*batch n"]:
    """Numbers in [0, 1). With `ids = arange(n)` they are those of `jax.random.uniform(key, [n])`."""
    first, second = _threefry(keys, ids, backend)
    mantissas = (first ^ second) >> (32 - MANTISSA_BITS)
    return mantissas.astype(jnp.float32) * jnp.float32(2**-MANTISSA_BITS)


def gumbel(
    keys: UInt32[Array, "*batch 2"], ids: Int[Array, "*#batch n"], backend: Backend = REFERENCE
) -> Float[Array, "*batch n"]:
    positive = jnp.maximum(uniform(keys, ids, backend), jnp.finfo(jnp.float32).tiny)
    return -jnp.log(-jnp.log(positive))


def categorical(
    keys: UInt32[Array, "places 2"], logits: Float[Array, "places vocab"], backend: Backend = REFERENCE
) -> Int[Array, " places"]:
    """Draws a token at each place: the argmax of its logits plus their Gumbel noise.

    The native sweep only names the contenders. XLA's own logarithm decides among them, so a key gives the same token.
    """

    def definition(keys: Array, logits: Array) -> Array:
        return lax.argmax(logits + gumbel(keys, jnp.arange(logits.shape[1]), backend), 1, jnp.int32)

    def native(keys: Array, logits: Array) -> Array:
        shape = jax.ShapeDtypeStruct((len(logits), CONTENDERS), jnp.int32)
        ids = library.call("contenders", backend, shape, logits, keys)
        scores = jnp.take_along_axis(logits, ids, axis=1, mode="clip") + gumbel(keys, ids, backend)
        scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
        is_best = scores == scores.max(1, keepdims=True)
        return jnp.where(is_best, ids, logits.shape[1]).min(1)

    if not backend.is_native or not logits.size or logits.shape[1] < CONTENDERS:
        return definition(keys, logits)
    return library.transformed_as(definition, native)(keys, logits.astype(jnp.float32))


@partial(jax.jit, static_argnames="backend", inline=True)
def _threefry(keys: Array, counters: Array, backend: Backend) -> list[UInt32[Array, "*batch n"]]:
    """Encrypts the block (0, counter) under each key, and returns its two words."""
    shape = (*keys.shape[:-1], counters.shape[-1])
    counters = counters.astype(jnp.uint32)
    if counters.ndim > 1:
        counters = jnp.broadcast_to(counters, shape)
    if not backend.is_native or 0 in shape:
        return _definition(keys, counters)
    word = jax.ShapeDtypeStruct(shape, jnp.uint32)
    native = partial(library.call, "threefry", backend, [word, word])
    return library.transformed_as(_definition, native)(keys, counters)


def _definition(keys: Array, counters: Array) -> list[Array]:
    first_words = lax.slice_in_dim(keys, 0, 1, axis=-1)
    second_words = lax.slice_in_dim(keys, 1, 2, axis=-1)
    operands = jnp.broadcast_arrays(first_words, second_words, jnp.uint32(0), counters)
    return list(threefry2x32_p.bind(*operands))
