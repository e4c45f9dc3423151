"""From a drafter's confidences to chances that can be trusted, learned from what the target has lately accepted."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jspec.decoding.sampling import top_tokens
from pallas_kernels.backend import XLA, Backend

# They crowd near 0, where most siblings in a tree are, and near 1, where a long chain multiplies any error.
KNOTS = np.float32([0, 1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 60, 62, 64]) / 64
# How many outcomes the drafter's own word is worth. Where hits are rare, one of them must not count for too much.
PRIOR = 0.5 / KNOTS.clip(1 / 64, 1 / 8)
FADE = 0.99  # each round, so that an old verdict on a drafter is not final


def top_probability(logits: Float[Array, "*nodes vocab"], backend: Backend = XLA) -> Float[Array, "*nodes"]:
    if backend.is_native:
        best = top_tokens(logits, 1, backend)
        return jnp.exp(best.logits[..., 0] - best.log_total)
    return 1 / jnp.exp(logits - logits.max(-1, keepdims=True)).sum(-1)


def _weights(confidences: Array) -> Float[Array, "*nodes knots"]:
    """Linear interpolation between the knots."""
    offsets = confidences.clip(0, 1)[..., None] - KNOTS
    gaps = np.diff(KNOTS, prepend=np.float32(-1), append=np.float32(2))
    return jnp.maximum(0, 1 - jnp.abs(offsets) / jnp.where(offsets < 0, gaps[:-1], gaps[1:]))


class EarlyStop(struct.PyTreeNode):
    """What a sequential drafter needs to stop early: row r goes on while its draft is above its floor."""

    rates: Float[Array, " knots"]
    floors: Float[Array, " rows"]
    steps: Float[Array, " depth"]  # a factor on the floors for each level, as later tokens may cost a pass more

    def goes_on(self, survival: Float[Array, " rows"], drafted: ArrayLike) -> Bool[Array, " rows"]:
        return survival >= self.floors * self.steps.at[drafted].get(mode="clip")

    def chances(self, confidences: Float[Array, "*nodes"]) -> Float[Array, "*nodes"]:
        return (_weights(confidences) * self.rates).sum(-1)


class Outcomes(NamedTuple):
    """Of the nodes whose parent was accepted, by their confidence: how many there were, and how many were right."""

    trials: Float[ArrayLike, " knots"] = np.zeros_like(KNOTS)
    hits: Float[ArrayLike, " knots"] = np.zeros_like(KNOTS)

    @classmethod
    def of(cls, confidences: Float[Array, "rows nodes"], judged: Array, right: Array) -> "Outcomes":
        weights = _weights(confidences)
        return cls(*(jnp.where(wanted[..., None], weights, 0).sum((0, 1)) for wanted in (judged, judged & right)))

    def then(self, new: "Outcomes") -> "Outcomes":
        return Outcomes(FADE * self.trials + new.trials, FADE * self.hits + new.hits)

    def rates(self) -> Float[Array, " knots"]:
        """Without outcomes, confidences stand as they are. A knot with few follows the error of all of them."""
        overall = (jnp.sum(self.hits) + 1) / (jnp.sum(self.trials * KNOTS) + 1)
        return (jnp.asarray(self.hits) + PRIOR * jnp.minimum(overall * KNOTS, 1)) / (self.trials + PRIOR)
