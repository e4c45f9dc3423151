"""Prompt lookup (Saxena, 2023): guess that the text goes on as it did the last time that it ended this way."""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import SCHEDULED_DEPTH, Drafter
from jspec.models.transformer import Transformer

LONGEST_MATCH = 8


class NGram(Drafter):
    draft_tokens: int = struct.field(default=3, kw_only=True, pytree_node=False)

    def with_headroom(self) -> Self:
        return self.replace(draft_tokens=SCHEDULED_DEPTH)

    def propose(self, target: Transformer, memory: Any, context: Context, depth: Int[Array, ""]) -> tuple[Draft, Any]:
        tokens, matched = look_up(context, self.draft_tokens)
        confidences = lookup_confidences(matched, self.draft_tokens)
        return Draft.chain(context.root, tokens, valid=matched[:, None] > 0, confidences=confidences), memory


def lookup_confidences(matched: Int[Array, " rows"], count: int) -> Float[Array, "rows count"]:
    """A longer match is likelier to go on, and each accepted token lengthens it. Fitted on SmolLM2's answers."""
    length = matched[:, None] + jnp.arange(count)
    return length / (length + 2)


def look_up(context: Context, count: int) -> tuple[Int[Array, "rows count"], Int[Array, " rows"]]:
    """What followed the longest earlier match of each row's ending, the latest among equals, and the match's length."""
    slots = context.tokens.shape[1]
    end, last = jnp.arange(slots), context.lengths[:, None] - 1
    matching, matched = end < last, jnp.zeros_like(context.tokens)
    for back in range(LONGEST_MATCH):
        wanted = jnp.take_along_axis(context.tokens, last - back, axis=1, mode="clip")
        matching &= (end >= back) & (jnp.roll(context.tokens, back, axis=1) == wanted)
        matched += matching
    best = (matched * slots + end).argmax(1, keepdims=True)
    # A continuation that runs into the present repeats itself, as the text then would.
    source = best + 1 + jnp.arange(count) % jnp.maximum(last - best, 1)
    return jnp.take_along_axis(context.tokens, source, axis=1, mode="clip"), matched.max(1)
