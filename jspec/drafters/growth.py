"""Grows a draft level by level, for any drafter that can say what follows a node."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.models.block import Block


class Guess(NamedTuple):
    """What follows each node of a frontier, over the target's vocabulary."""

    logits: Float[Array, "rows width vocab"]
    confidences: Float[Array, "rows width"] | None = None  # by default, the likeliest token's probability


class Frontier(NamedTuple):
    """The nodes at one depth whose children are wanted. Expanded nodes are numbered level by level."""

    depth: Int[Array, ""]
    tokens: Int[Array, "rows width"]
    parents: Int[Array, "rows width"]  # places in the frontier before
    ancestors: Bool[Array, "rows width expanded"]  # itself included

    def block(self, root_positions: Int[Array, " rows"]) -> Block:
        """For a network that keeps the expanded nodes' keys and values in a scratch area."""
        _, width, expanded = self.ancestors.shape
        root = root_positions[:, None]
        positions = jnp.broadcast_to(root + self.depth, self.tokens.shape)
        return Block(positions, self.ancestors, root + 1 + jnp.arange(expanded) // width, (self.depth - 1) * width)


Expand = Callable[[Any, Frontier], tuple[Guess, Any]]


def grow_chain(
    context: Context, size: int, depth: Int[Array, ""], first: Guess, expand: Expand, carry: Any
) -> tuple[Draft, Any]:
    """Samples `depth` of at most `size` tokens, each given those before it."""
    rows, _, vocab = first.logits.shape

    def extend(level: Array | int, guess: Guess, chain: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        token, logits = context.draw(guess.logits, jnp.reshape(level, 1), paths=chain[0][:, None])
        new = token, logits, top_probability(logits) if guess.confidences is None else guess.confidences
        return jax.tree.map(lambda old, x: lax.dynamic_update_slice_in_dim(old, x, level, 1), chain, new)

    def step(level: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        chain, carry = state
        ancestors = jnp.broadcast_to(jnp.arange(size - 1) < level, (rows, 1, size - 1))
        token = lax.dynamic_slice_in_dim(chain[0], level - 1, 1, 1)
        guess, carry = expand(carry, Frontier(level, token, jnp.zeros_like(token), ancestors))
        return extend(level, guess, chain), carry

    chain = extend(0, first, (jnp.full((rows, size), -1), jnp.zeros((rows, size, vocab)), jnp.zeros((rows, size))))
    if size > 1:
        chain, carry = lax.fori_loop(1, depth, step, (chain, carry))
    tokens, logits, confidences = chain
    return Draft.chain(context.root, tokens, valid=tokens >= 0, logits=logits, confidences=confidences), carry


def top_probability(logits: Float[Array, "*nodes vocab"]) -> Float[Array, "*nodes"]:
    return 1 / jnp.exp(logits - logits.max(-1, keepdims=True)).sum(-1)
