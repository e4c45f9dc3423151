"""A pool of pages, read and written as a list of vectors: indexed otherwise, XLA would transpose the whole of it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Backend
from pallas_kernels.native import library

Pool = Float[Array, "pages kv_heads page head_dim"]


def line_numbers(pool: Pool, pages: Int[Array, "*rows n"], slots: Int[Array, "*rows n"]) -> Int[Array, "*rows heads n"]:
    """Where each head of these slots lies. It is negative if the page is."""
    _, heads, size, _ = pool.shape
    return (pages[..., None, :] * heads + jnp.arange(heads)[:, None]) * size + slots[..., None, :]


def write(pool: Pool, lines: Int[Array, "*lines"], vectors: Float[Array, "*lines head_dim"], backend: Backend) -> Pool:
    """Leaves out the vectors whose line is negative."""
    arguments = pool, lines.reshape(-1).astype(jnp.int32), lax.collapse(vectors, 0, -1).astype(pool.dtype)
    if not backend.is_native:
        return _scatter(*arguments)
    like = jax.ShapeDtypeStruct(pool.shape, pool.dtype)
    return library.transformed_as(_scatter, partial(library.call, "write", backend, like))(*arguments)


def _scatter(pool: Pool, lines: Array, vectors: Array) -> Pool:
    return lax.collapse(pool, 0, 3).at[lines].set(vectors, mode="drop", wrap_negative_indices=False).reshape(pool.shape)
