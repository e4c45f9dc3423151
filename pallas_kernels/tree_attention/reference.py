"""The definition: one masked softmax over every slot and the block. Differentiable."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backend import precision_for
from pallas_kernels.tree_attention.operands import Attended, Operands
from pallas_kernels.tree_attention.softmax import LOWEST

MOST_KEPT_SCORES = 1 << 25  # beyond this, a gradient computes them again


def attend(x: Operands, scale: float) -> Attended:
    scores = math.prod(x.queries.shape[:3]) * (x.slots + x.block_keys.shape[2])
    return (jax.checkpoint(_attend, static_argnums=1) if scores > MOST_KEPT_SCORES else _attend)(x, scale)


def _attend(x: Operands, scale: float) -> Attended:
    slot = jnp.arange(x.slots)
    keys, values = (jnp.concatenate(x, axis=2) for x in zip(x.read(slot), (x.block_keys, x.block_values), strict=True))
    visible = jnp.concatenate([(slot >= x.first[..., None]) & (slot < x.end[:, None, None]), x.mask], axis=-1)[:, None]
    blind = ~visible.any(-1)

    einsum = partial(jnp.einsum, precision=precision_for(keys.dtype), preferred_element_type=jnp.float32)
    scores = jnp.where(visible, einsum("rkld,rksd->rkls", x.queries, keys) * scale, LOWEST)
    peak = lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    output = einsum("rkls,rksd->rkld", weights.astype(values.dtype), values)
    log_sum = (peak + jnp.log(total))[..., 0]
    return jnp.where(blind[..., None], 0.0, output / total), jnp.where(blind, -jnp.inf, log_sum)
