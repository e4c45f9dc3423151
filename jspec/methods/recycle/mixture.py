"""One distribution over the next token, from the table's entries and the lookup's voters."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.methods.recycle.excerpts import Voters
from jspec.methods.recycle.prediction_table import Entries, sum_by_token

# Fitted by maximum likelihood to SmolLM2-360M's greedy answers. The arrays have a number for each of the table's keys.
KEY_TRUST = np.array([0.04, 0.31, 0.44, 1.0, 2.5, 0.1], np.float32)
WEIGHT_POWERS = np.array([0.29, 0.0, 0.26, 0.54, 0.86, 0.23], np.float32)
AGREEMENT = np.array([0.0, 1.5, 1.6, 1.1, 1.5, 1.1], np.float32)
MATCH_TRUST = 0.8
LENGTH_POWER = 2.2
RIVAL_POWER = 0.67
DISTANCE_POWER = -0.26
ODDS = 1.2
SHARE_POWER = 0.76
TOTAL_POWER = 0.67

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
    """Each entry and each match votes with its trust. The more trust in all, the less is left for unknown tokens."""
    entry_trust = _trust_in_entries(entries)
    match_trust = _trust_in_matches(voters)
    total = entry_trust.sum(-1, keepdims=True) + match_trust.sum(-1, keepdims=True) + 1e-6
    tokens = jnp.concatenate([lax.collapse(entries.tokens, 2), voters.tokens], axis=-1)
    votes = jnp.concatenate([lax.collapse(entry_trust[..., None] * entries.probabilities, 2), match_trust], axis=-1)
    odds = ODDS * (sum_by_token(tokens, votes) / total) ** SHARE_POWER * total**TOTAL_POWER
    chances = odds / (1 + odds.sum(-1, keepdims=True))
    best, places = lax.top_k(lax.collapse(chances, 0, 2), count)
    shape = (*tokens.shape[:2], count)
    return Expected(jnp.take_along_axis(tokens, places.reshape(shape), axis=-1), best.reshape(shape))


def _trust_in_entries(entries: Entries) -> Float[Array, "rows nodes keys"]:
    """More for a longer key, for more predictions, and for predictions that agree."""
    trust = KEY_TRUST * entries.weights**WEIGHT_POWERS * jnp.exp(AGREEMENT * entries.probabilities[..., 0])
    return jnp.where(entries.weights > 0, trust, 0)


def _trust_in_matches(voters: Voters) -> Float[Array, "rows nodes voters"]:
    """More for a longer match and a nearer one, and less beside one that is longer still."""
    lengths = voters.lengths.astype(jnp.float32)
    of_longest = lengths / jnp.maximum(lengths[..., :1], 1)
    return MATCH_TRUST * lengths**LENGTH_POWER * of_longest**RIVAL_POWER * (voters.distances + 8.0) ** DISTANCE_POWER
