"""Lookup across a group: a prompt's samples, and earlier answers to it, draft for each other.

The idea is that of SuffixDecoding (Oliaro et al., 2024), but with no tree on the host. The best matches vote on each
token, and a sampled row breaks the vote with the noise that the target will use.
"""

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jspec.decoding.context import Context, argmax
from jspec.decoding.needs import LEAD
from jspec.methods.ngram import LONGEST_MATCH, Found, NGram, match_lengths

EARLIER, SIBLINGS, TAIL = 2048, 15, 512  # tokens of earlier answers; other rows, and the last tokens of each
VOTERS = 16
# Fitted on SmolLM2's answers. A match weighs e times as much for each token of its length.
OWN = 4  # times as much for a match in the row's own text
NOISE = 0.3  # of the target's: votes are a flatter guess than its logits


class Suffix(NGram):
    @property
    def recalls(self) -> int:
        return EARLIER

    def search(self, context: Context, count: int, depth: Array, shared: Bool[ArrayLike, "*rows"]) -> Found:
        texts, rows = _texts(context), jnp.arange(len(context.tokens))
        following, places = jnp.roll(texts, -1, axis=1), jnp.linspace(0, 0.5, texts.shape[1])
        own = texts.shape[1] - context.tokens.shape[1] - VOTERS

        def level(step: Array, carry: tuple[Array, Found]) -> tuple[Array, Found]:
            matched, found = carry
            scores, voters = lax.top_k(matched * (following >= 0) + places, VOTERS)
            lengths, tokens = scores.astype(jnp.int32), jnp.take_along_axis(following, voters, axis=1).clip(0)
            weights = jnp.where(lengths > 0, jnp.exp(lengths), 0) * jnp.where(voters >= own, OWN, 1)
            votes = jnp.log((weights[:, None] * (tokens[..., None] == tokens[:, None])).sum(-1))
            noise = jnp.where(jnp.reshape(shared, (-1, 1)), context.noise_at(step, tokens), 0)
            token = tokens[rows, argmax(votes + NOISE * noise)]
            length = jnp.where(tokens == token[:, None], lengths, 0).max(1)
            matched = jnp.where(texts == token[:, None], jnp.roll(matched, 1, axis=1) + 1, 0).clip(0, LONGEST_MATCH)
            return matched, Found(found.tokens.at[:, step].set(token), found.matched.at[:, step].set(length))

        nothing = jnp.zeros((len(rows), count), jnp.int32)
        levels = jnp.minimum(depth, count) if context.branching else count
        return lax.fori_loop(0, levels, level, (match_lengths(texts, context), Found(nothing, nothing)))[1]


def _texts(context: Context) -> Int[Array, "rows size"]:
    """All that a row looks in, end to end and set apart by -1: earlier answers, its siblings, and its own text."""
    tokens, slot = context.tokens, jnp.arange(context.tokens.shape[1])
    texts = [jnp.where(slot < context.lengths[:, None], tokens, -1), jnp.full((len(tokens), VOTERS), -1)]
    if (group := context.group) is None:
        return jnp.concatenate(texts, axis=1)
    # To the loop a row that has finished looks empty, but its tokens are still there, and zeros follow them.
    ends = jnp.where(tokens > 0, slot + 1, 0).max(1, keepdims=True)
    tail = ends + jnp.arange(-TAIL, 1)
    wanted = (tail >= (context.prompt_lengths[:, None] - LEAD).clip(0)) & (tail < ends)
    tails = jnp.where(wanted, jnp.take_along_axis(tokens, tail, axis=1, mode="clip"), -1)
    related = group.siblings()
    siblings = jnp.argsort(~related, axis=1)[:, : min(SIBLINGS, len(tokens) - 1)]
    theirs = jnp.where(jnp.take_along_axis(related, siblings, axis=1)[..., None], tails[siblings], -1)
    return jnp.concatenate([group.earlier, theirs.reshape(len(tokens), -1), *texts], axis=1)
