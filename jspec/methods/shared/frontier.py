"""The conversation between a growing draft and the network that grows it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.models.block import Block
from jspec.models.packing import Packing


class Frontier(NamedTuple):
    """The nodes at one depth whose children are wanted. Expanded nodes are numbered level by level."""

    depth: Int[Array, ""]
    tokens: Int[Array, "rows width"]
    parents: Int[Array, "rows width"]  # places in the frontier before; the root's is 0
    ancestors: Bool[Array, "rows width expanded"]  # itself included

    def block(self, root_positions: Int[Array, " rows"]) -> Block:
        """For a network that keeps the expanded nodes' keys and values in a scratch area."""
        rows, width, expanded = self.ancestors.shape
        root = root_positions[:, None]
        positions = jnp.broadcast_to(root + self.depth, self.tokens.shape)
        key_positions = root + 1 + jnp.arange(expanded) // width
        scratch_slot = (self.depth - 1) * width
        return Block(positions, self.ancestors, key_positions, Packing.regular(rows, width), scratch_slot)

    def inherit(self, states: Float[Array, "rows width size"]) -> Float[Array, "rows width size"]:
        """Gives each node the state of its parent."""
        return jnp.take_along_axis(states, self.parents[..., None], axis=1)


class Guess(NamedTuple):
    """What follows each node of a frontier, over the target's vocabulary. A width of 1 stands for all of them."""

    logits: Float[Array, "rows width vocab"]
    confidences: Float[Array, "rows width"] | None = None  # by default, the likeliest token's probability


def only(tokens: Int[Array, "*nodes count"], scores: Float[Array, "*nodes count"], vocab: int) -> Array:
    """Logits over the whole vocabulary, in which no other token has any probability."""
    nothing = jnp.full((*scores.shape[:-1], vocab), -jnp.inf, scores.dtype)
    return jnp.put_along_axis(nothing, jnp.broadcast_to(tokens, scores.shape), scores, -1, inplace=False)


Expand = Callable[[Any, Frontier], tuple[Guess, Any]]
