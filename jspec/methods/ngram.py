"""Prompt lookup (Saxena, 2023): guess that the text goes on as it did the last time that it ended this way."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import SCHEDULED_DEPTH, Drafter
from jspec.models.transformer import Transformer

LONGEST_MATCH = 8


class Found(NamedTuple):
    tokens: Int[Array, "rows count"]
    matched: Int[Array, "rows count"]  # the length of the match that each token goes on from: 0 if there is none

    @property
    def confidences(self) -> Float[Array, "rows count"]:
        """A longer match is likelier to go on. Fitted on SmolLM2's answers."""
        return self.matched / (self.matched + 2)


class NGram(Drafter):
    draft_tokens: int = struct.field(default=3, kw_only=True, pytree_node=False)

    def with_headroom(self) -> Self:
        return self.replace(draft_tokens=SCHEDULED_DEPTH)

    def propose(self, target: Transformer, memory: Any, context: Context, depth: Int[Array, ""]) -> tuple[Draft, Any]:
        found = self.guess(context, self.draft_tokens, depth, shared=True)
        return Draft.chain(context.root, found.tokens, valid=found.matched > 0, confidences=found.confidences), memory

    def guess(self, context: Context, count: int, depth: Array, shared: Bool[ArrayLike, "*rows"]) -> Found:
        """What a constraint forces comes before any lookup. The `shared` rows may see the target's noise."""
        found = self.search(context, count, depth, shared)
        if context.constraints is None:
            return found
        forced = context.constraints.forced_tokens(count, context.backend)
        # Where the lookup begins in the same way, it knows better how the model spells the text.
        instead = (forced[:, :1] >= 0) & ((found.tokens[:, :1] != forced[:, :1]) | (found.matched[:, :1] == 0))
        tokens = jnp.where(instead, forced.clip(0), found.tokens)
        matched = jnp.where((forced == tokens) & (forced >= 0), LONGEST_MATCH, jnp.where(instead, 0, found.matched))
        paths = jnp.where(jnp.tri(count, dtype=bool) & (matched > 0)[..., None], tokens[:, None], -1)
        return Found(tokens, matched * context.constraints.allows(paths, context.backend))

    def search(self, context: Context, count: int, depth: Array, shared: Bool[ArrayLike, "*rows"]) -> Found:
        tokens, matched = look_up(context, count)
        return Found(tokens, (matched[:, None] + jnp.arange(count)) * (matched[:, None] > 0))


def match_lengths(texts: Int[Array, "rows size"], context: Context) -> Int[Array, "rows size"]:
    """At each place of the texts, how many of a row's last tokens end there."""
    last, matching, matched = context.lengths[:, None] - 1, jnp.ones_like(texts, bool), jnp.zeros_like(texts)
    for back in range(LONGEST_MATCH):
        wanted = jnp.take_along_axis(context.tokens, last - back, axis=1, mode="clip")
        matching &= (last >= back) & (jnp.arange(texts.shape[1]) >= back) & (jnp.roll(texts, back, axis=1) == wanted)
        matched += matching
    return matched


def look_up(context: Context, count: int) -> tuple[Int[Array, "rows count"], Int[Array, " rows"]]:
    """What followed the longest earlier match of each row's ending, the latest among equals, and the match's length."""
    slots = context.tokens.shape[1]
    end, last = jnp.arange(slots), context.lengths[:, None] - 1
    matched = match_lengths(context.tokens, context) * (end < last)
    best = (matched * slots + end).argmax(1, keepdims=True)
    # A continuation that runs into the present repeats itself, as the text then would.
    source = best + 1 + jnp.arange(count) % jnp.maximum(last - best, 1)
    return jnp.take_along_axis(context.tokens, source, axis=1, mode="clip"), matched.max(1)
