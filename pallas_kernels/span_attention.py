"""Attention for training, in which each query sees one run of consecutive keys.

A causal mask, packed documents, a sliding window and a prefix that many drafts share are all such spans. They take two
numbers for each query where a mask takes one for each key. A long pass holds the scores of one block at a time, and
its gradient computes them again from the log-sum-exp (Dao et al., 2022), so both need memory linear in the length.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.backend import pad_axis, precision_for
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.softmax import Running, merge

BLOCK = 512  # queries, and as many keys. With 32 heads, their scores are 32 MiB
MOST_DENSE_SCORES = 1 << 25  # up to here, one softmax compiles sooner and computes nothing twice

Attention = tuple[Float[Array, "tokens heads head_dim"], Float[Array, "tokens heads"]]


class Spans(NamedTuple):
    """A query sees the keys `first <= slot < end`."""

    first: Int[Array, "*queries"]
    end: Int[Array, "*queries"]

    @classmethod
    def causal(cls, first: Int[Array, "rows width"]) -> "Spans":
        """For tokens that are their own keys: each sees those from `first` up to itself."""
        return cls(first, jnp.broadcast_to(jnp.arange(1, first.shape[1] + 1), first.shape))

    def visible(self, slots: Int[Array, " slots"]) -> Bool[Array, "*queries slots"]:
        return (slots >= self.first[..., None]) & (slots < self.end[..., None])

    def within(self, window: ArrayLike | None) -> "Spans":
        """Leaves each query the last `window` of its keys."""
        if window is None:
            return self
        return Spans(jnp.maximum(self.first, self.end - window), self.end)


def is_long(queries: Float[Array, "tokens heads head_dim"], slots: int) -> bool:
    """Whether `span_attention` would go by blocks, if each query had this many keys to choose from."""
    tokens, heads, _ = queries.shape
    return slots > BLOCK and tokens * heads * slots > MOST_DENSE_SCORES


def span_attention(
    queries: Float[Array, "tokens heads head_dim"],
    keys: Float[Array, "rows kv_heads slots head_dim"],
    values: Float[Array, "rows kv_heads slots head_dim"],
    spans: Spans,
    *,
    sinks: Float[Array, " heads"] | None = None,
    scale: float | None = None,
) -> Attention:
    """Attends from each query to its span of its row's keys. The results are as those of `tree_attention`.

    Args:
        queries: those of each row in turn, `width` for each.
        spans: of shape [rows, width]. One may be empty, or reach outside the keys.
    """
    attend = blocked if is_long(queries, keys.shape[2]) else dense
    return attend(queries, keys, values, spans, sinks, scale)


def dense(
    queries: Array, keys: Array, values: Array, spans: Spans, sinks: Array | None, scale: float | None
) -> Attention:
    """The definition: one masked softmax."""
    rows, _, slots, _ = keys.shape
    mask = spans.visible(jnp.arange(slots))
    no_cache = keys[:, :, :0]
    lengths = jnp.zeros(rows, jnp.int32)
    return tree_attention(queries, keys, values, mask, no_cache, no_cache, lengths, sinks=sinks, scale=scale)


def blocked(
    queries: Array, keys: Array, values: Array, spans: Spans, sinks: Array | None, scale: float | None
) -> Attention:
    """Skips the blocks of keys that no query of a block sees. It has a gradient, but no forward derivative."""
    _, heads, head_dim = queries.shape
    rows, kv_heads, slots, _ = keys.shape
    width = spans.first.shape[1]
    group = heads // kv_heads
    block = min(BLOCK, width)

    def for_each_line(bounds: Array) -> Array:
        """The padding's spans are empty."""
        padded = pad_axis(bounds.clip(0, slots), 1, block)
        return jnp.repeat(padded, group, axis=1).reshape(rows, -1, block * group)

    by_row = pad_axis(queries.astype(keys.dtype).reshape(rows, width, heads, head_dim), 1, block)
    lines = rearrange(by_row, "r (b w) (k g) d -> r b k (w g) d", w=block, g=group)
    # A weight of zero does not hide a NaN. So a token's damage moves from its value to its key, which a span hides.
    damaged = ~jnp.isfinite(values).all(-1, keepdims=True)
    keys = pad_axis(jnp.where(damaged, jnp.nan, keys), 2, BLOCK)
    values = pad_axis(jnp.where(damaged, 0, values), 2, BLOCK)

    scale = head_dim**-0.5 if scale is None else scale
    output, log_sum = _attend(scale, _Inputs(lines, keys, values), Spans(*map(for_each_line, spans)))
    output = rearrange(output, "r b k (w g) d -> r (b w) (k g) d", g=group)[:, :width].reshape(queries.shape)
    log_sum = rearrange(log_sum, "r b k (w g) 1 -> r (b w) (k g)", g=group)[:, :width].reshape(-1, heads)
    if sinks is None:
        return output, log_sum
    return merge(jnp.stack([output, jnp.zeros_like(output)]), jnp.stack(jnp.broadcast_arrays(log_sum, sinks)))


class _Inputs(NamedTuple):
    """Or their gradients. A `line` is one query head of one token."""

    queries: Float[Array, "*rows blocks kv_heads lines head_dim"]
    keys: Float[Array, "*rows kv_heads slots head_dim"]
    values: Float[Array, "*rows kv_heads slots head_dim"]


class _Results(NamedTuple):
    """Or their gradients."""

    output: Float[Array, "*blocks kv_heads lines head_dim"]
    log_sum: Float[Array, "*blocks kv_heads lines 1"]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(scale: float, inputs: _Inputs, spans: Spans) -> _Results:
    return lax.map(lambda row: _attend_row(scale, *row), (inputs, spans))


def _forward(scale: float, inputs: _Inputs, spans: Spans) -> tuple[_Results, tuple[_Inputs, Spans, _Results]]:
    results = _attend(scale, inputs, spans)
    return results, (inputs, spans, results)


def _backward(scale: float, saved: tuple[_Inputs, Spans, _Results], d_results: _Results) -> tuple[_Inputs, None]:
    return lax.map(lambda row: _gradients_of_row(scale, *row), (*saved, d_results)), None


_attend.defvjp(_forward, _backward)


def _attend_row(scale: float, inputs: _Inputs, spans: Spans) -> _Results:
    def attend_block(block: tuple[Array, Spans]) -> _Results:
        queries, block_spans = block

        def absorb(index: Array, running: Running) -> Running:
            visible = block_spans.visible(index * BLOCK + jnp.arange(BLOCK))
            return running.absorb(queries, _block(inputs.keys, index), _block(inputs.values, index), visible, scale)

        running = lax.fori_loop(*_blocks_seen(block_spans), absorb, Running.empty(queries.shape))
        return _Results(*running.result())

    return lax.map(attend_block, (inputs.queries, spans))


def _gradients_of_row(scale: float, inputs: _Inputs, spans: Spans, results: _Results, d_results: _Results) -> _Inputs:
    """Products take the keys' type, and sums are in float32."""
    dtype = inputs.keys.dtype
    einsum = partial(jnp.einsum, precision=precision_for(dtype), preferred_element_type=jnp.float32)

    def add_block(so_far: tuple[Array, Array], block: tuple) -> tuple[tuple[Array, Array], Array]:
        queries, block_spans, (output, log_sum), (d_output, d_log_sum) = block
        # What reaches every score of a line through the softmax's denominator.
        through_total = d_log_sum - (d_output * output).sum(-1, keepdims=True)
        d_output = d_output.astype(dtype)

        def add_keys(index: Array, sums: _Inputs) -> _Inputs:
            keys = _block(inputs.keys, index)
            values = _block(inputs.values, index)
            visible = block_spans.visible(index * BLOCK + jnp.arange(BLOCK))
            scores = einsum("kld,ksd->kls", queries, keys) * scale
            weights = jnp.where(visible, jnp.exp(scores - log_sum), 0)
            d_weights = einsum("kld,ksd->kls", d_output, values)
            d_scores = jnp.where(visible, weights * (d_weights + through_total) * scale, 0).astype(dtype)
            return _Inputs(
                queries=sums.queries + einsum("kls,ksd->kld", d_scores, keys),
                keys=_added(sums.keys, index, einsum("kls,kld->ksd", d_scores, queries)),
                values=_added(sums.values, index, einsum("kls,kld->ksd", weights.astype(dtype), d_output)),
            )

        sums = _Inputs(jnp.zeros(queries.shape, jnp.float32), *so_far)
        sums = lax.fori_loop(*_blocks_seen(block_spans), add_keys, sums)
        return (sums.keys, sums.values), sums.queries.astype(dtype)

    zeros = jnp.zeros(inputs.keys.shape, jnp.float32)
    (d_keys, d_values), d_queries = lax.scan(add_block, (zeros, zeros), (inputs.queries, spans, results, d_results))
    return _Inputs(d_queries, d_keys.astype(dtype), d_values.astype(inputs.values.dtype))


def _blocks_seen(spans: Spans) -> tuple[Array, Array]:
    """The first block of keys that any of these queries sees, and one past the last."""
    sees_any = spans.first < spans.end
    end = jnp.where(sees_any, spans.end, 0).max()
    first = jnp.where(sees_any, spans.first, end).min()
    return first // BLOCK, -(-end // BLOCK)


def _block(entries: Float[Array, "kv_heads slots head_dim"], index: Array) -> Float[Array, "kv_heads block head_dim"]:
    return lax.dynamic_slice_in_dim(entries, index * BLOCK, BLOCK, axis=1)


def _added(entries: Array, index: Array, addend: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(entries, _block(entries, index) + addend, index * BLOCK, axis=1)
