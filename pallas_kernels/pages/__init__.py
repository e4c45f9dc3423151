"""A pool of pages, read and written as a list of vectors: indexed otherwise, XLA would transpose the whole of it."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.backend import REFERENCE, Backend
from pallas_kernels.native import library

PagePool = Float[Array, "pages kv_heads page head_dim"]
TILE = 8  # slots: the fewest that a TPU's pipeline moves


def line_numbers(
    pool: PagePool, pages: Int[Array, "*rows n"], slots: Int[Array, "*rows n"]
) -> Int[Array, "*rows heads n"]:
    """Where each head of these slots lies. It is negative if the page is."""
    _, heads, size, _ = pool.shape
    return (pages[..., None, :] * heads + jnp.arange(heads)[:, None]) * size + slots[..., None, :]


def write(
    pool: PagePool, lines: Int[Array, "*lines"], vectors: Float[Array, "*lines head_dim"], backend: Backend
) -> PagePool:
    """Leaves out the vectors whose line is negative."""
    arguments = pool, lines.reshape(-1).astype(jnp.int32), lax.collapse(vectors, 0, -1).astype(pool.dtype)
    if not backend.is_native:
        return _scatter(*arguments)
    like = jax.ShapeDtypeStruct(pool.shape, pool.dtype)
    return library.transformed_as(_scatter, partial(library.call, "write", backend, like))(*arguments)


def write_tiles(
    pools: Sequence[PagePool],
    tiles: Sequence[Float[Array, "layers n kv_heads tile head_dim"]],
    pages: Int[Array, "*layers n"],
    places: Int[Array, " n"],
    fresh: Bool[Array, "n tile"],
    *,
    backend: Backend = REFERENCE,
) -> list[PagePool]:
    """Writes the `fresh` slots of each tile to its place among the tiles of its page, unless that is negative.

    If `pages` has no axis of layers, the layers have equal shares of the pool, and it counts within each share.

    A TPU runs a scatter one vector after another. This is one call there, for all pools, layers and heads.
    """
    backend, size = backend.of("write_tiles"), fresh.shape[1]
    if backend.name == "tpu":
        return import_module(f"{__name__}.tpu").write_tiles(pools, tiles, pages, places, fresh, backend.interpret)
    if pages.ndim == 1:
        layers = len(tiles[0])
        pages = jnp.where(pages < 0, -1, pages + len(pools[0]) // layers * jnp.arange(layers)[:, None])
    slots = places[:, None] * size + jnp.arange(size)
    lines = line_numbers(pools[0], jnp.where(fresh & (slots < pools[0].shape[2]), pages[..., None], -1), slots)
    return [write(pool, lines, x, backend) for pool, x in zip(pools, tiles, strict=True)]


def copy(pool: PagePool, sources: Int[Array, "*n"], destinations: Int[Array, "*n"], backend: Backend) -> PagePool:
    """Whole pages, unless the destination is negative."""
    # Fused with the write, the read would need a copy of the pool.
    copies = lax.optimization_barrier(pool.at[sources].get(mode="clip"))
    if backend.is_native:
        lines = line_numbers(pool, destinations[..., None], jnp.arange(pool.shape[2]))
        return write(pool, lines, copies, backend)
    return pool.at[destinations].set(copies, mode="drop", wrap_negative_indices=False)


def _scatter(pool: PagePool, lines: Array, vectors: Array) -> PagePool:
    return lax.collapse(pool, 0, 3).at[lines].set(vectors, mode="drop", wrap_negative_indices=False).reshape(pool.shape)
