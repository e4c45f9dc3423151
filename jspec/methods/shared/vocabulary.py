"""Losses over the vocabulary, a few positions at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jspec.methods.shared.network import DraftNetwork, soft_capped
from jspec.models.linear import embed
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Tree
from pallas_kernels.backend import pad_axis
from pallas_kernels.matmul import matmul

CHUNK_LOGITS = 1 << 24


def chunked(function: Callable[..., Tree], logits_each: int, *arrays: Array) -> Tree:
    """`function` of the arrays, in chunks of their first axis. The gradient computes each chunk's logits again."""
    total = len(arrays[0])
    chunks = min(total, -(-total * logits_each // CHUNK_LOGITS))
    if chunks == 1:
        return function(*arrays)
    split = [pad_axis(x, 0, chunks).reshape(chunks, -1, *x.shape[1:]) for x in arrays]
    results = lax.map(jax.checkpoint(lambda chunk: function(*chunk)), split)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:total], results)


def teacher(
    target: Transformer, network: DraftNetwork, temperature: Array | float = 1.0
) -> Callable[[Array], Float[Array, "*tokens draft_vocab"]]:
    """From the target's hidden state to its distribution, restricted to the draft vocabulary and renormalised."""
    if network.d2t is None:
        return lambda hidden: jax.nn.softmax(target.logits(hidden) / temperature)
    head = embed(target.head, network.target_ids(), target.placement).astype(target.dtype)

    def restricted(hidden: Array) -> Array:
        logits = matmul(lax.collapse(hidden, 0, -1), head).reshape(*hidden.shape[:-1], -1)
        return jax.nn.softmax(soft_capped(logits, target.config.logit_cap) / temperature)

    return restricted


def cross_entropy(ids: Array, logits: Float[Array, "*tokens vocab"]) -> Float[Array, "*tokens"]:
    return jax.nn.logsumexp(logits, -1) - jnp.where(ids[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
