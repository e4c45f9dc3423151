"""From the three projections to what attention takes. Natively that is one call, which skips a pass's empty places."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import REFERENCE, Backend
from pallas_kernels.native import library


def rotated(
    x: Float[Array, "tokens heads head_dim"], cos: Float[Array, "tokens 1 half"], sin: Float[Array, "tokens 1 half"]
) -> Float[Array, "tokens heads head_dim"]:
    """Channel j pairs with channel j + half. Those past both halves stay as they are."""
    half = cos.shape[-1]
    first, second, rest = jnp.split(x, (half, 2 * half), axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


@partial(jax.jit, static_argnames=("dtype", "backend"), inline=True)
def rotate_heads(
    queries: Float[Array, "tokens heads head_dim"],
    keys: Float[Array, "tokens kv_heads head_dim"],
    values: Float[Array, "tokens kv_heads head_dim"],
    cos: Float[Array, "tokens 1 half"],
    sin: Float[Array, "tokens 1 half"],
    places: Int[Array, "blocks slots"],
    count: ArrayLike | None = None,
    *,
    dtype: DTypeLike,
    backend: Backend = REFERENCE,
) -> tuple[Array, Array, Array]:
    """Rotates the first `count` tokens' queries and keys. The other tokens get zero.

    Returns the queries in float32, and the keys and values in `dtype`, as [blocks, kv_heads, slots, head_dim]. Each
    slot holds the token that `places` names.
    """
    tokens, kv_heads, head_dim = keys.shape
    chex.assert_shape([queries, values], (tokens, None, head_dim))
    chex.assert_equal_shape([keys, values])
    chex.assert_shape([cos, sin], (tokens, 1, cos.shape[-1]))
    chex.assert_scalar_in(2 * cos.shape[-1], 0, head_dim)
    operands = [x.astype(jnp.float32) for x in (queries, keys, values, cos, sin)]
    operands += [places.astype(jnp.int32), jnp.int32(tokens if count is None else count)]
    if not backend.is_native or not keys.size or not cos.size:
        return _definition(dtype, *operands)
    entries = jax.ShapeDtypeStruct((len(places), kv_heads, places.shape[1], head_dim), dtype)
    results = jax.ShapeDtypeStruct(queries.shape, jnp.float32), entries, entries

    def native(*arrays: Array) -> tuple[Array, ...]:
        return tuple(library.call("rotate_heads", backend, results, *arrays))

    return library.transformed_as(partial(_definition, dtype), native)(*operands)


def _definition(
    dtype: DTypeLike, queries: Array, keys: Array, values: Array, cos: Array, sin: Array, places: Array, count: Array
) -> tuple[Array, Array, Array]:
    is_live = jnp.arange(len(queries))[:, None, None] < count

    def in_blocks(x: Array) -> Array:
        return jnp.where(is_live, x, 0).astype(dtype)[places].swapaxes(1, 2)

    return jnp.where(is_live, rotated(queries, cos, sin), 0), in_blocks(rotated(keys, cos, sin)), in_blocks(values)
