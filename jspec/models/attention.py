"""Grouped-query attention: the one layer that knows which row a token belongs to."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache, SharedPrefix
from jspec.models.config import LayerConfig
from jspec.models.layers import Norm
from jspec.models.linear import Linear, each, product
from jspec.models.packing import Packing, unpack
from jspec.models.rotary import Rotation
from jspec.models.weights import Module, Scope
from jspec.parallel.mesh import Placement
from jspec.parallel.ring import Partial, merge_shards, ring_attention, stripe
from jspec.parallel.tensor import fan_in, fan_out
from pallas_kernels.tree_attention import merge, tree_attention


class View(NamedTuple):
    """What the tokens of a pass can see in one layer."""

    block: Block
    rotation: Rotation | None
    cache: KVCache
    layer: ArrayLike
    scratch: Entries | None = None
    window: ArrayLike | None = None


class Attention(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike, inputs: int | None = None) -> None:
        inputs = inputs or config.width
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.head_dim, self.scale, self.dtype = config.head_dim, config.attention_scale, jnp.dtype(dtype)
        self.q_proj = Linear(inputs, queries, dtype, ("heads", "width"), bias=config.qkv_bias)
        self.k_proj = Linear(inputs, keys, dtype, ("kv_heads", "width"), bias=config.qkv_bias)
        self.v_proj = Linear(inputs, keys, dtype, ("kv_heads", "width"), bias=config.qkv_bias)
        self.o_proj = Linear(queries, config.width, dtype, ("width", "heads"), bias=config.output_bias)
        self.q_norm = nnx.data(Norm(config, dtype, config.head_dim) if config.qk_norm else None)
        self.k_norm = nnx.data(Norm(config, dtype, config.head_dim) if config.qk_norm else None)

    def __call__(
        self, x: Float[Array, "tokens inputs"], view: View, scope: Scope
    ) -> tuple[Float[Array, "tokens width"], Entries]:
        """Also returns the block's entries. The caller commits those that it wants to keep."""
        placement, projections = scope.placement, (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = fan_out(lambda x: each(projections, x, scope), x, self.dtype, placement)
        queries = self._heads(q, self.q_norm, view.rotation, scope)
        entries = self._entries(k, v, view.rotation, len(view.block.positions), scope, view.block.packing)
        if view.scratch is not None:
            entries = view.scratch.write(entries, view.block.scratch_slot)
        attended, entries = _in_order(self._attend(queries, entries, view, placement), entries, placement)
        flat = attended.reshape(len(q), -1)
        output = fan_in(lambda y: product(y, self.o_proj.weight, scope), flat, self.dtype, placement)
        return self.o_proj.add_bias(output, scope), entries

    def entries(self, x: Float[Array, "tokens inputs"], rotation: Rotation | None, rows: int, scope: Scope) -> Entries:
        """Keys and values alone, for inputs that ask nothing."""
        k, v = each((self.k_proj, self.v_proj), x, scope)
        return self._entries(k, v, rotation, rows, scope)

    def _attend(self, queries: Array, entries: Entries, view: View, placement: Placement) -> Array:
        mask, start = view.block.within(view.window)
        cache, shards, here = view.cache, placement.size("context"), placement.index("context")
        if isinstance(prefix := cache.entries, SharedPrefix):
            own = prefix._replace(entries=prefix.entries.of(view.layer))
            return self._attend_shared(queries, entries, mask, own, start, cache.length)
        attend = partial(tree_attention, stride=shards, offset=here, scale=self.scale, **cache.pages_of(view.layer))
        if view.block.packing is not None:
            attend = partial(attend, row_offsets=view.block.packing.offsets()[0])
        elif view.block.offsets is not None:
            attend = partial(attend, row_offsets=view.block.offsets // shards)

        def on(queries: Array, mask: Array, start: Array | None) -> Partial:
            arrays: Any = queries, *entries, mask, *prefix, cache.length
            return attend(*arrays, window_start=start, backend=placement.backend)

        if not view.block.is_striped(placement):
            # Every shard has the block's entries, and only one may count them.
            return merge_shards(on(queries, mask & (here == 0), start), placement)

        def from_owner(queries: Array, owner: ArrayLike) -> Partial:
            theirs = partial(stripe, axis=1, owner=owner, placement=placement)
            return on(queries, theirs(stripe(mask, 2, here, placement)), None if start is None else theirs(start))

        return ring_attention(from_owner, queries, placement)

    def _attend_shared(
        self, queries: Array, own: Entries, mask: Array, prefix: SharedPrefix, start: Array | None, length: Array
    ) -> Array:
        """Two softmaxes, merged: over a row's own block, and over its sequence, which is not repeated for each row."""

        def over(entries: Entries, mask: Array) -> Partial:
            nothing, lengths = entries.keys[:, :, :0], jnp.zeros(len(mask), jnp.int32)
            return tree_attention(queries, *entries, mask, nothing, nothing, lengths, scale=self.scale)

        sequences, _, slots, _ = prefix.entries.keys.shape
        first = jnp.maximum(prefix.first[:, None], jnp.zeros(mask.shape[:2], jnp.int32) if start is None else start)
        visible = (jnp.arange(slots) >= first[..., None]) & (jnp.arange(slots) < length[:, None, None])
        parts = over(own, mask), over(prefix.entries, visible.reshape(sequences, -1, slots))
        return merge(*map(jnp.stack, zip(*parts, strict=True)))[0]

    def _entries(
        self, k: Array, v: Array, rotation: Rotation | None, rows: int, scope: Scope, packing: Packing | None = None
    ) -> Entries:
        both = self._heads(k, self.k_norm, rotation, scope), self._heads(v, None, None, scope)
        if packing is not None:
            return Entries(*(unpack(x[:, None], packing).swapaxes(1, 2) for x in both))
        return Entries(*(rearrange(x, "(r w) k d -> r k w d", r=rows) for x in both))

    def _heads(
        self, x: Array, norm: Norm | None, rotation: Rotation | None, scope: Scope
    ) -> Float[Array, "tokens heads head_dim"]:
        x = x.reshape(len(x), -1, self.head_dim)
        x = x if norm is None else norm(x, scope)
        return (x if rotation is None else rotation(x)).astype(self.dtype)


def _in_order(attended: Array, entries: Entries, placement: Placement) -> tuple[Array, Entries]:
    """Puts any write of the entries after the read of the cache. Otherwise XLA copies the cache."""
    if placement.device.platform != "cpu":
        return lax.optimization_barrier((attended, entries))
    # On a CPU, jax 0.10 still copies with a barrier. It takes a real dependence, here on a test that never holds.
    return attended, Entries(*(jnp.where(attended[0, 0, 0] > jnp.inf, 0, x) for x in entries))
