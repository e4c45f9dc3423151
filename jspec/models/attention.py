"""Grouped-query attention: the one layer that knows which row a token belongs to."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jspec.models.block import Block
from jspec.models.cache import Entries, SharedPrefix
from jspec.models.config import LayerConfig
from jspec.models.linear import Linear, each, product
from jspec.models.norm import Norm, plain_norm
from jspec.models.packing import Packing
from jspec.models.rotary import Rotation
from jspec.models.weights import Module, Scope, weight
from jspec.parallel.mesh import Placement, Tree
from jspec.parallel.ring import Partial, merge_shards, ring_attention, stripe
from jspec.parallel.tensor import fan_in, fan_out
from pallas_kernels.float16 import rounded
from pallas_kernels.rotate_heads import rotate_heads
from pallas_kernels.span_attention import Spans, is_long, span_attention
from pallas_kernels.tree_attention import merge, tree_attention

HeadNorm = Callable[[Array, Scope], Array]


class View(NamedTuple):
    """What the tokens of a pass can see in one layer."""

    block: Block
    rotation: Rotation | None
    cache: Any  # a `KVCache`, or the `RecurrentState` of a recurrent layer
    layer: ArrayLike  # in that cache
    scratch: Any = None  # for a layer that borrows, the block's entries
    window: ArrayLike | None = None


class Attention(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike, inputs: int | None = None) -> None:
        inputs = inputs or config.width
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.head_dim, self.scale, self.dtype = config.head_dim, config.attention_scale, jnp.dtype(dtype)
        self.gated, self.value_eps = config.output_gate, config.norm_eps if config.value_norm else None
        own, for_cache = config.borrows_from is None, partial(Linear, inputs, keys, dtype, ("kv_heads", "width"))
        self.q_proj = Linear(inputs, queries * (1 + self.gated), dtype, ("heads", "width"), bias=config.qkv_bias)
        self.k_proj = nnx.data(for_cache(bias=config.qkv_bias) if own else None)
        self.v_proj = nnx.data(for_cache(bias=config.qkv_bias) if own and not config.keys_as_values else None)
        self.o_proj = Linear(queries, config.width, dtype, ("width", "heads"), bias=config.output_bias)
        self.q_norm = nnx.data(Norm(config, dtype, config.head_dim) if config.qk_norm else None)
        self.k_norm = nnx.data(Norm(config, dtype, config.head_dim) if config.qk_norm and own else None)
        self.sinks = nnx.data(weight((config.heads,), ("heads",), jnp.float32) if config.sinks else None)

    def __call__(
        self, x: Float[Array, "tokens inputs"], view: View, scope: Scope
    ) -> tuple[Float[Array, "tokens width"], Any]:
        """Also returns the block's entries, unless they are borrowed. The caller commits those that it wants."""
        placement = scope.placement
        projections = [self.q_proj, *self._for_cache]
        q, *keys_and_values = fan_out(lambda x: each(projections, x, scope), x, self.dtype, placement)
        if self.gated:
            q, gate = rearrange(q, "t (h two d) -> two t (h d)", two=2, d=self.head_dim)

        borrows = not keys_and_values
        if borrows:
            queries = self._heads(q, self.q_norm, view.rotation, scope)
            entries = view.scratch
        else:
            queries, entries = self._queries_and_entries(q, keys_and_values, view, scope)
            if view.scratch is not None:
                entries = view.scratch.write(entries, view.block.scratch_slot)

        attended = self._attend(queries, entries, view, scope)
        flat = attended.reshape(len(q), -1)
        if self.gated:
            flat *= jax.nn.sigmoid(gate)
        if not placement.traits.is_host:
            flat = flat.astype(self.dtype)  # as the product will. Behind the barrier that would be a sweep of its own
        flat, entries = in_order(flat, None if borrows else entries, placement)
        output = fan_in(lambda y: product(y, self.o_proj.weight, scope), flat, self.dtype, placement)
        return self.o_proj.add_bias(output, scope), entries

    def entries(self, x: Float[Array, "tokens inputs"], rotation: Rotation | None, rows: int, scope: Scope) -> Entries:
        """Keys and values alone, for inputs that ask nothing."""
        packing = Packing.regular(rows, len(x) // rows)
        return self._entries(each(self._for_cache, x, scope), rotation, packing, scope)

    @property
    def _for_cache(self) -> list[Linear]:
        return [linear for linear in (self.k_proj, self.v_proj) if linear is not None]

    def _attend(self, queries: Array, entries: Entries, view: View, scope: Scope) -> Array:
        spans = _long_spans(queries, entries, view, scope.placement)
        if spans is not None:
            sinks = None if self.sinks is None else scope.vector(self.sinks[...])
            return span_attention(queries, *entries, spans, sinks=sinks, scale=self.scale)[0]
        (mask, start), placement = view.block.within(view.window), scope.placement
        cache, shards, here = view.cache, placement.size("context"), placement.index("context")
        # Each query meets every shard, and only one may count its sink.
        sinks = None if self.sinks is None else jnp.where(here == 0, scope.vector(self.sinks[...]), -jnp.inf)
        if isinstance(prefix := cache.entries, SharedPrefix):
            own = prefix._replace(entries=prefix.entries.of(view.layer))
            return self._attend_shared(queries, entries, mask, own, start, cache.length, sinks)
        attend = partial(tree_attention, stride=shards, offset=here, scale=self.scale, **cache.pages_of(view.layer))
        attend = partial(attend, row_offsets=view.block.row_offsets(placement))

        def on(queries: Array, mask: Array, start: Array | None) -> Partial:
            arrays: Any = queries, *entries, mask, prefix.keys, prefix.values, cache.length
            return attend(*arrays, window_start=start, sinks=sinks, backend=placement.backend)

        if not view.block.is_striped(placement):
            # Every shard has the block's entries, and only one may count them.
            return merge_shards(on(queries, mask & (here == 0), start), placement)

        def from_owner(queries: Array, owner: ArrayLike) -> Partial:
            theirs = partial(stripe, axis=1, owner=owner, placement=placement)
            return on(queries, theirs(stripe(mask, 2, here, placement)), None if start is None else theirs(start))

        return ring_attention(from_owner, queries, placement)

    def _attend_shared(
        self, queries: Array, own: Entries, mask: Array, prefix: SharedPrefix, start: Any, length: Array, sinks: Any
    ) -> Array:
        """Two softmaxes, merged: over a row's own block, and over its sequence, which is not repeated for each row."""
        nothing, lengths = own.keys[:, :, :0], jnp.zeros(len(mask), jnp.int32)
        over_own = tree_attention(queries, *own, mask, nothing, nothing, lengths, sinks=sinks, scale=self.scale)

        sequences = len(prefix.entries.keys)
        first = jnp.maximum(prefix.first[:, None], jnp.zeros(mask.shape[:2], jnp.int32) if start is None else start)
        end = jnp.broadcast_to(length[:, None], first.shape)
        spans = Spans(first.reshape(sequences, -1), end.reshape(sequences, -1))
        parts = over_own, span_attention(queries, *prefix.entries, spans, scale=self.scale)
        return merge(*map(jnp.stack, zip(*parts, strict=True)))[0]

    def _queries_and_entries(self, q: Array, projected: list[Array], view: View, scope: Scope) -> tuple[Array, Entries]:
        backend = scope.placement.backend
        packing = view.block.packing
        if not backend.is_native or view.rotation is None:
            entries = self._entries(projected, view.rotation, packing, scope)
            return self._heads(q, self.q_norm, view.rotation, scope), entries
        queries, keys, values = rotate_heads(
            self._normed(q, self.q_norm, scope),
            self._normed(projected[0], self.k_norm, scope),
            self._normed(projected[-1], self._value_norm, scope),
            *view.rotation,
            packing.by_mask(jnp.arange(len(q))),
            scope.count,
            dtype=self.dtype,
            backend=backend,
        )
        return queries, Entries(keys, values)  # the native attention rounds the queries itself

    def _entries(self, projected: list[Array], rotation: Rotation | None, packing: Packing, scope: Scope) -> Entries:
        keys = self._heads(projected[0], self.k_norm, rotation, scope)
        values = self._heads(projected[-1], self._value_norm, None, scope)
        return Entries(packing.by_mask(keys).swapaxes(1, 2), packing.by_mask(values).swapaxes(1, 2))

    @property
    def _value_norm(self) -> HeadNorm | None:
        return None if self.value_eps is None else partial(plain_norm, eps=self.value_eps)

    def _heads(
        self, x: Array, norm: HeadNorm | None, rotation: Rotation | None, scope: Scope
    ) -> Float[Array, "tokens heads head_dim"]:
        x = self._normed(x, norm, scope)
        return rounded(x if rotation is None else rotation(x), self.dtype)

    def _normed(self, x: Array, norm: HeadNorm | None, scope: Scope) -> Float[Array, "tokens heads head_dim"]:
        x = x.reshape(len(x), -1, self.head_dim)
        return x if norm is None else norm(x, scope)


def _long_spans(queries: Array, entries: Entries, view: View, placement: Placement) -> Spans | None:
    """What each token sees, if this is a long causal pass over nothing but its own tokens, as in training."""
    prefix = view.cache.entries
    if view.block.spans is None or isinstance(prefix, SharedPrefix) or prefix.keys.size:
        return None
    if view.block.is_striped(placement) or not is_long(queries, entries.keys.shape[2]):
        return None
    return view.block.spans.within(view.window)


def in_order(attended: Array, entries: Tree, placement: Placement) -> tuple[Array, Tree]:
    """Puts any write of the entries after the read of the cache. Otherwise XLA copies the cache."""
    if not placement.traits.is_host:
        return lax.optimization_barrier((attended, entries))
    # On a CPU, jax 0.10 still copies with a barrier. It takes a real dependence, here on a test that never holds.
    return attended, jax.tree.map(lambda x: jnp.where(attended[(0,) * attended.ndim] > jnp.inf, 0, x), entries)
