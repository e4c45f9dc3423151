"""Attention from a block of new tokens to each row's cached prefix and to the block itself."""

from functools import partial
from importlib import import_module
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.backend import REFERENCE, Backend
from pallas_kernels.native import library
from pallas_kernels.tree_attention import reference, xla
from pallas_kernels.tree_attention.operands import Operands
from pallas_kernels.tree_attention.pieces import ByToken, Ragged
from pallas_kernels.tree_attention.softmax import merge as merge


def tree_attention(
    queries: Float[Array, "tokens heads head_dim"],
    block_keys: Float[Array, "rows kv_heads block head_dim"],
    block_values: Float[Array, "rows kv_heads block head_dim"],
    mask: Bool[Array, "rows width block"],
    keys: Float[Array, "pages kv_heads page vector"],
    values: Float[Array, "pages kv_heads page head_dim"] | None,
    lengths: Int[Array, " rows"],
    *,
    table: Int[Array, "rows columns"] | None = None,
    first_page: ArrayLike = 0,
    row_offsets: Int[Array, " rows+1"] | None = None,
    window_start: Int[Array, "rows width"] | None = None,
    sinks: Float[Array, " heads"] | None = None,
    stride: int = 1,
    offset: ArrayLike = 0,
    scale: float | None = None,
    backend: Backend = REFERENCE,
) -> tuple[Float[Array, "tokens heads head_dim"], Float[Array, "tokens heads"]]:
    """Attends from each query to its row's cached prefix and to the block keys that `mask` allows.

    Args:
        mask: which block keys the i-th query of a row sees: its ancestors in a tree, or any other pattern.
        values: None if each vector of `keys` holds a key and then its value, as a TPU keeps small heads.
        lengths: the prefix is the positions below this. Other slots may hold anything, even NaN.
        table: the pages of each row, in order. Those that no query sees may be any number. By default row r has page r.
        first_page: is added to the table, so that a layer reads its part of a pool without a copy.
        row_offsets: row r owns `queries[row_offsets[r]:row_offsets[r + 1]]`, at most `width` of them.
            By default every row owns `width`. Rows may share one block, as packed prompts do: then the block, the
            mask and `window_start` have one row, in which every query has its own place.
        window_start: the first position of the prefix that each query sees.
        sinks: for each head, the score of one more key, whose value is zero. It is not scaled.
        stride, offset: slot s holds position `s * stride + offset`, as in one shard of a split context.
        scale: multiplies the scores; 1 / sqrt(head_dim) by default.

    Returns:
        The output and the log-sum-exp of the scores, in float32. A query that sees no key, or that no row
        owns, gets zero, and -inf or its sink.
    """
    _, heads, head_dim = queries.shape
    (blocks, width, block), rows, (_, kv_heads, page, _) = mask.shape, len(lengths), keys.shape
    table = jnp.arange(rows)[:, None] if table is None else table
    slots = table.shape[1] * page
    chex.assert_shape([block_keys, block_values], (blocks, kv_heads, block, head_dim))
    if values is None:
        chex.assert_shape(keys, (len(keys), kv_heads, page, 2 * head_dim))
    else:
        chex.assert_shape([keys, values], (len(keys), kv_heads, page, head_dim))
    chex.assert_shape([table, mask], [(rows, None), (rows if row_offsets is None else {1, rows}, width, block)])
    chex.assert_is_divisible(heads, kv_heads)

    def slots_below(position: Array) -> Array:
        return jnp.clip((position - offset + stride - 1) // stride, 0, slots).astype(jnp.int32)

    first = jnp.zeros((blocks, width), jnp.int32) if window_start is None else slots_below(window_start)
    chex.assert_shape(first, (blocks, width))
    if row_offsets is not None:
        chex.assert_shape(row_offsets, (rows + 1,))
    entries = jax.tree.map(lambda x: x.astype(keys.dtype), (block_keys, block_values, keys, values))
    pages = jnp.asarray(table, jnp.int32), jnp.asarray(first_page, jnp.int32)
    arguments: Any = queries, mask, *entries, first, slots_below(lengths), row_offsets, *pages
    scale = head_dim**-0.5 if scale is None else scale
    backend = backend.of("tree_attention")
    if backend.name in ("tpu", "gpu"):
        output, log_sum = _by_pieces(scale, backend, *arguments)
    elif not backend.is_native or values is None:  # the C++ reads keys and values from a pool each
        output, log_sum = _by_lines(scale, backend, *arguments)
    else:
        native = library.transformed_as(partial(_by_lines, scale, REFERENCE), partial(_native, scale, backend))
        output, log_sum = native(*arguments)
    if sinks is None:
        return output, log_sum
    # Every back end gives its log-sum-exp, and so none needs a variant.
    return merge(jnp.stack([output, jnp.zeros_like(output)]), jnp.stack(jnp.broadcast_arrays(log_sum, sinks)))


def _native(scale: float, backend: Backend, queries: Array, mask: Array, *arguments: Array) -> tuple[Array, Array]:
    """It takes the queries as they lie, so a token that no row owns costs nothing."""
    *entries, first, end, row_offsets, table, first_page = arguments
    row_offsets = mask.shape[1] * jnp.arange(len(end) + 1) if row_offsets is None else row_offsets
    results = tuple(jax.ShapeDtypeStruct(queries.shape[:rank], jnp.float32) for rank in (3, 2))
    arrays = queries.astype(jnp.float32), mask, *entries, first, end, row_offsets.astype(jnp.int32), table, first_page
    return library.call("tree_attention", backend, results, *arrays, scale=np.float32(scale))


def _by_pieces(
    scale: float, backend: Backend, queries: Array, mask: Array, block_keys: Array, block_values: Array,
    keys: Array, values: Array | None, first: Array, end: Array, row_offsets: Array | None, table: Array,
    first_page: Array,
) -> ByToken:  # fmt: skip
    block_keys, block_values = _with_finite_values(block_keys, block_values)
    ragged = Ragged(
        queries=queries.astype(keys.dtype),
        block_keys=block_keys,
        block_values=block_values,
        mask=mask,
        keys=keys,
        values=values,
        table=jnp.clip(table + first_page, 0, len(keys) - 1),
        first=first,
        end=end,
        row_offsets=row_offsets,
    )
    # The Pallas modules are imported on use: they are experimental, and one failing must not take the rest along.
    return import_module(f"{__name__}.{backend.name}").attend(ragged, scale, backend)


def _by_lines(
    scale: float, backend: Backend, queries: Array, mask: Array, block_keys: Array, block_values: Array,
    keys: Array, values: Array | None, first: Array, end: Array, row_offsets: Array | None, table: Array,
    first_page: Array,
) -> ByToken:  # fmt: skip
    (tokens, heads, head_dim), (rows, width, _) = queries.shape, mask.shape
    group = heads // keys.shape[1]
    if row_offsets is not None and rows < len(end):  # a shared block: one row after another, as far as any has queries

        def add_row(row: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            span, own = lax.dynamic_slice_in_dim(row_offsets, row, 2), end[row, None]
            seen, start = (jnp.roll(x, -span[0], axis=1) for x in (mask, first))
            cache = keys, values, start, own, span, table[row, None], first_page
            output, log_sum = _by_lines(scale, backend, queries, seen, block_keys, block_values, *cache)
            return so_far[0] + output, jnp.maximum(so_far[1], log_sum)

        nothing = jnp.zeros(queries.shape, jnp.float32), jnp.full((tokens, heads), -jnp.inf, jnp.float32)
        return lax.fori_loop(0, (row_offsets[:-1] < row_offsets[-1]).sum(), add_row, nothing)
    if row_offsets is None:
        counts = jnp.full(rows, width, jnp.int32)
        by_row = queries.reshape(rows, width, heads, head_dim)
    else:
        counts = jnp.diff(row_offsets)
        by_row = queries.at[row_offsets[:-1, None] + jnp.arange(width)].get(mode="clip")

    block_keys, block_values = _with_finite_values(block_keys, block_values)
    operands = Operands(
        queries=rearrange(by_row.astype(keys.dtype), "r w (k g) d -> r k (w g) d", g=group),
        block_keys=block_keys,
        block_values=block_values,
        mask=jnp.repeat(mask, group, axis=1),
        keys=keys,
        values=values,
        table=jnp.clip(table + first_page, 0, len(keys) - 1),
        first=jnp.repeat(jnp.where(jnp.arange(width) < counts[:, None], first, end[:, None]), group, axis=1),
        end=jnp.where(counts > 0, end, 0),
        lines=counts * group,
    )
    output, log_sum = (xla if backend.name == "xla" else reference).attend(operands, scale)
    output = rearrange(output, "r k (w g) d -> (r w) (k g) d", g=group)
    log_sum = rearrange(log_sum, "r k (w g) -> (r w) (k g)", g=group)
    if row_offsets is None:
        return output, log_sum

    token = jnp.arange(tokens)
    row = (token[:, None] >= row_offsets[1:]).sum(-1)  # `rows`, and so out of range, for a token with no owner
    source = jnp.where(token < row_offsets[0], len(output), row * width + token - row_offsets[row])
    return output.at[source].get(mode="fill", fill_value=0), log_sum.at[source].get(mode="fill", fill_value=-jnp.inf)


def _with_finite_values(keys: Array, values: Array) -> tuple[Array, Array]:
    """A weight of zero does not hide a NaN. So a node's damage moves from its value to its key, which a mask hides."""
    damaged = ~jnp.isfinite(values).all(-1, keepdims=True)
    return jnp.where(damaged, jnp.nan, keys), jnp.where(damaged, 0, values)
