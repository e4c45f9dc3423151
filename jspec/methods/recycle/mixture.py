"""One distribution over the next token, from the table's entries and the lookup's voters."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.methods.recycle.excerpts import Voters
from jspec.methods.recycle.prediction_table import Entries, sum_by_token

NOISE = 0.5  # of the target's: these chances are a less certain guess than its logits


class Expected(NamedTuple):
    """Each node's likeliest children, in order. An empty place has the chance 0. The rest is on unknown tokens."""

    tokens: Int[Array, "rows nodes count"]
    chances: Float[Array, "rows nodes count"]

    def under_noise(self, gumbels: Float[Array, "rows nodes count"], sampled: Array) -> "Expected":
        """The chances, no longer in order, given the noise that the target will add to these tokens' logits."""
        mean_factor = math.gamma(1 - NOISE)
        odds = self.chances * jnp.exp(NOISE * gumbels) / mean_factor
        unknown = (1 - self.chances.sum(-1, keepdims=True)).clip(1e-6)
        chances = odds / (odds.sum(-1, keepdims=True) + unknown)
        return Expected(self.tokens, jnp.where(sampled[:, None, None], chances, self.chances))


def mix(entries: Entries, voters: Voters, count: int) -> Expected:
    entry_weights = entries.weights / (entries.weights + 1) * np.array([0.1, 1, 2.5, 3, 4, 0.4], np.float32)
    shortfall = voters.lengths[..., :1] - voters.lengths
    voter_weights = 0.3 * voters.lengths**1.5 / (1 + shortfall)
    votes = jnp.concatenate([lax.collapse(entry_weights[..., None] * entries.probabilities, 2), voter_weights], -1)
    tokens = jnp.concatenate([lax.collapse(entries.tokens, 2), voters.tokens], axis=-1)
    total = 0.7 + entry_weights.sum(-1, keepdims=True) + voter_weights.sum(-1, keepdims=True)
    chances, places = lax.top_k(lax.collapse(sum_by_token(tokens, votes) / total, 0, 2), count)
    shape = (*tokens.shape[:2], count)
    return Expected(jnp.take_along_axis(tokens, places.reshape(shape), axis=-1), chances.reshape(shape))
