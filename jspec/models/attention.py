"""Grouped-query attention: the one layer that knows which row a token belongs to."""

from typing import NamedTuple

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.block import Block
from jspec.models.cache import Entries
from jspec.models.config import LayerConfig
from jspec.models.layers import Norm
from jspec.models.linear import Linear
from jspec.models.rotary import Rotation
from jspec.models.weights import Module
from jspec.parallel.mesh import Placement
from pallas_kernels.backend import REFERENCE
from pallas_kernels.tree_attention import tree_attention


class View(NamedTuple):
    """What the tokens of a pass can see in one layer."""

    block: Block
    rotation: Rotation
    prefix: Entries
    length: Int[Array, " rows"]
    scratch: Entries | None = None
    window: ArrayLike | None = None


class Attention(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike, inputs: int | None = None) -> None:
        inputs, queries, keys = (
            inputs or config.width,
            config.heads * config.head_dim,
            config.kv_heads * config.head_dim,
        )
        self.head_dim, self.dtype = config.head_dim, jnp.dtype(dtype)
        self.q_proj = Linear(inputs, queries, dtype, ("heads", "width"), bias=config.qkv_bias)
        self.k_proj = Linear(inputs, keys, dtype, ("kv_heads", "width"), bias=config.qkv_bias)
        self.v_proj = Linear(inputs, keys, dtype, ("kv_heads", "width"), bias=config.qkv_bias)
        self.o_proj = Linear(queries, config.width, dtype, ("width", "heads"), bias=config.output_bias)
        self.q_norm = nnx.data(Norm(config, dtype, config.head_dim) if config.qk_norm else None)
        self.k_norm = nnx.data(Norm(config, dtype, config.head_dim) if config.qk_norm else None)

    def __call__(
        self, x: Float[Array, "tokens inputs"], view: View, placement: Placement
    ) -> tuple[Float[Array, "tokens width"], Entries]:
        """Also returns the block's entries. The caller commits those that it wants to keep."""
        queries = view.rotation(self._heads(self.q_proj(x), self.q_norm))
        entries = self.entries(x, view.rotation, rows=len(view.length))
        if view.scratch is not None:
            entries = view.scratch.write(entries, view.block.scratch_slot)
        mask, start = view.block.within(view.window)
        # With no cache there is nothing for a kernel to skip, and the definition can be differentiated.
        backend = placement.backend if view.prefix.keys.shape[2] else REFERENCE
        attended, _ = tree_attention(
            queries, *entries, mask, *view.prefix, view.length, window_start=start, backend=backend
        )
        # This puts any write of the entries after the read of the cache. Without it XLA copies the cache.
        attended, entries = lax.optimization_barrier((attended, entries))
        partial = self.o_proj.product(attended.reshape(len(x), -1))
        return self.o_proj.add_bias(placement.sum(partial, "tensor")), entries  # each device holds some of the heads

    def entries(self, x: Float[Array, "tokens inputs"], rotation: Rotation, rows: int) -> Entries:
        keys, values = rotation(self._heads(self.k_proj(x), self.k_norm)), self._heads(self.v_proj(x), None)
        return Entries(*(rearrange(a.astype(self.dtype), "(r w) k d -> r k w d", r=rows) for a in (keys, values)))

    def _heads(self, x: Array, norm: Norm | None) -> Float[Array, "tokens heads head_dim"]:
        x = x.reshape(len(x), -1, self.head_dim)
        return x if norm is None else norm(x)
