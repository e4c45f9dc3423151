"""Gated DeltaNet (Yang et al., 2024) over a chain or a tree in one pass, with no state for each node.

Token by token, each head does S <- exp(g) S, u = b (v - S^T k), S <- S + k u^T and o = S^T q. Let G_i sum g over token
i and its ancestors, and D_ij = exp(G_i - G_j) if j is one of those, else 0. Unrolled from the committed state S,

    u_i = b_i (v_i - exp(G_i) S^T k_i - sum over j != i of D_ij (k_i . k_j) u_j)
    o_i = exp(G_i) S^T q_i + sum over j of D_ij (q_i . k_j) u_j

Parents come before their children, so the first is a triangular system.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.attention import View
from jspec.models.block import Block
from jspec.models.cache import written
from jspec.models.config import LayerConfig
from jspec.models.linear import Linear, each, product
from jspec.models.norm import Norm
from jspec.models.recurrent import RecurrentState, Updates, later_sums
from jspec.models.weights import Module, Scope, weight
from jspec.parallel.tensor import fan_in, fan_out
from pallas_kernels.backend import layer_of

# The state sums thousands of tokens, so nothing here is rounded below float32.
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class DeltaNet(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike) -> None:
        sizes = config.recurrence
        assert sizes is not None
        self.sizes, self.dtype, width = sizes, jnp.dtype(dtype), config.width
        keys, values, split = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim, ("heads", "width")
        self.in_proj_q, self.in_proj_k = (Linear(width, keys, dtype, split) for _ in "qk")
        self.in_proj_v, self.in_proj_z = (Linear(width, values, dtype, split) for _ in "vz")
        self.in_proj_a, self.in_proj_b = (weight((sizes.value_heads, width), split, dtype) for _ in "ab")
        taps = (weight((channels, sizes.taps), ("heads", "taps"), jnp.float32) for channels in (keys, keys, values))
        self.conv_q, self.conv_k, self.conv_v = taps
        self.A_log, self.dt_bias = (weight((sizes.value_heads,), ("heads",), jnp.float32) for _ in range(2))
        self.norm = Norm(dataclasses.replace(config, norm="rms"), dtype, sizes.value_dim)
        self.out_proj = Linear(values, width, dtype, ("width", "heads"))

    def __call__(self, x: Float[Array, "tokens width"], view: View, scope: Scope) -> tuple[Array, Updates]:
        """Also returns the block's updates. The caller commits those that it wants to keep."""
        placement, block = scope.placement, view.block

        def project(x: Array) -> tuple[Array, Array]:
            *qkv, z = each((self.in_proj_q, self.in_proj_k, self.in_proj_v, self.in_proj_z), x, scope)
            return jnp.concatenate([*qkv, *(product(x, w, scope) for w in (self.in_proj_a, self.in_proj_b))], -1), z

        y, z = fan_out(project, x, self.dtype, placement)
        y = jnp.where(jnp.isfinite(y), y, 0)  # a damaged token must not reach its neighbours through a weight of zero
        # A recurrence cannot be shared out by position, so each context shard runs all of it.
        y = block.packing.by_mask(block.join_shares(y, placement))
        mixed, updates = self._mix(y, view, scope)
        mixed = block.share_here(block.packing.flatten(mixed), placement)
        gated = self.norm(mixed, scope).reshape(z.shape) * jax.nn.silu(z)
        return fan_in(lambda y: product(y, self.out_proj.weight, scope), gated, self.dtype, placement), updates

    def _mix(
        self, y: Float[Array, "rows width projected"], view: View, scope: Scope
    ) -> tuple[Float[Array, "rows width heads value_dim"], Updates]:
        block, sizes, states = view.block, self.sizes, view.cache
        width = y.shape[1]
        heads = states.matrices.shape[2]
        inputs, a, b = jnp.split(y, (-2 * heads + y.shape[-1], -heads + y.shape[-1]), axis=-1)
        g = -jnp.exp(scope.vector(self.A_log[...])) * jax.nn.softplus(a + scope.vector(self.dt_bias[...]))
        g, b = g.swapaxes(1, 2)[..., None], jax.nn.sigmoid(b).swapaxes(1, 2)[..., None]
        owner, _ = block.packing.owners(jnp.arange(width)[None])
        own_slot = block.scratch_slot * (scope.placement.size("context") if block.is_striped(scope.placement) else 1)

        def among_keys(name: str, own: Array) -> Array:
            """The tokens' own, after those of the earlier levels of a tree or runs of a pipeline."""
            return own if view.scratch is None else written(getattr(view.scratch, name), own, own_slot)

        inputs = among_keys("inputs", inputs[:, None])
        taps = jnp.concatenate([layer_of(w[...], scope.layer, 2) for w in (self.conv_q, self.conv_k, self.conv_v)])
        mixed = jax.nn.silu((_lineages(inputs[:, 0], block, states, view.layer, owner) * taps.T).sum(2))
        q_and_k, v = jnp.split(mixed, [mixed.shape[-1] - heads * sizes.value_dim], axis=-1)
        q_and_k = rearrange(q_and_k, "r w (two h d) -> two r h w d", two=2, d=sizes.key_dim)
        q_and_k *= lax.rsqrt(jnp.square(q_and_k).sum(-1, keepdims=True) + 1e-6)
        q, k = jnp.repeat(q_and_k, sizes.value_heads // sizes.key_heads, axis=2)
        q, v = q * sizes.key_dim**-0.5, rearrange(v, "r w (h d) -> r h w d", h=heads)

        decays = among_keys("decays", g)
        keys = among_keys("keys", k)
        on_path = jnp.where(block.mask[:, None], decays.swapaxes(2, 3), 0)
        sums = on_path.sum(-1, keepdims=True)
        d = jnp.where(block.mask[:, None], jnp.exp(later_sums(on_path)), 0)
        both = jnp.stack([q, k], 2)
        q_sees, k_sees = jnp.unstack(d[:, :, None] * einsum("rhxid,rhjd->rhxij", both, keys), axis=2)
        q_reads, k_reads = jnp.unstack(
            _read(states.matrices[:, view.layer], both, owner) * jnp.exp(sums)[:, :, None], axis=2
        )

        if view.scratch is not None:
            k_reads += einsum("rhij,rhjd->rhid", k_sees, among_keys("values", jnp.zeros_like(v)))
        own = b * lax.dynamic_slice_in_dim(k_sees, own_slot, width, 3)
        u = among_keys("values", einsum("rhij,rhjd->rhid", _inverse(own), b * (v - k_reads)))
        return (q_reads + einsum("rhij,rhjd->rhid", q_sees, u)).swapaxes(1, 2), Updates(keys, u, decays, inputs)


def _lineages(
    inputs: Float[Array, "rows keys channels"],
    block: Block,
    states: RecurrentState,
    layer: Any,
    owner: Int[Array, "rows _"],
) -> Float[Array, "rows width taps channels"]:
    """Each token's input, after those of its nearest ancestors. Its neighbours in the block may be its siblings."""
    held = states.inputs.shape[2]
    wanted = block.positions[..., None] + jnp.arange(-held, 1)
    found = block.mask[:, :, None] & (block.key_positions[:, None, None] == wanted[..., None])
    new = inputs.at[jnp.arange(len(inputs))[:, None, None], found.argmax(-1)].get(mode="promise_in_bounds")
    in_block = found.any(-1)
    committed = jnp.arange(held + 1) + in_block.sum(-1, keepdims=True) - 1
    return jnp.where(in_block[..., None], new, states.inputs.at[owner[..., None], layer, committed].get(mode="clip"))


def _read(
    matrices: Float[Array, "rows heads key_dim value_dim"],
    x: Float[Array, "blocks heads 2 width key_dim"],
    owner: Array,
) -> Float[Array, "blocks heads 2 width value_dim"]:
    """S^T x, with the state of each token's row."""
    if len(x) == len(matrices):
        return einsum("rhxik,rhkv->rhxiv", x, matrices)
    own = owner == jnp.arange(len(matrices))[:, None]
    return einsum("rhxik,rhkv->hxiv", jnp.where(own[:, None, None, :, None], x, 0), matrices)[None]


def _inverse(lower: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """Of the identity plus what lies below the diagonal, by halves. A triangular solve would be a loop over tokens."""
    if (size := lower.shape[-1]) <= 2:
        return jnp.eye(size) - jnp.tril(lower, -1)
    half = -(-size // 2)
    lower = jnp.pad(lower, [(0, 0)] * (lower.ndim - 2) + [(0, size % 2)] * 2)
    first, second = _inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -einsum("...ij,...jk,...kl->...il", second, lower[..., half:, :half], first)
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])[..., :size, :size]
