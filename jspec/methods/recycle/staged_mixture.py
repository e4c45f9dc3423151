"""A node's children: the table's guesses, and once the draft model has scored the node, a mixture of both."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context, Purpose
from jspec.methods.recycle.mixture import Expected
from pallas_kernels import noise

GUESSES = 4  # of the table, for each node
SHORTLIST = 12  # of the draft model. Noise can lift any of them to the top
MOST_CHANCE = 0.999  # so that a child's value is below its parent's, however a product is rounded

# Fitted to SmolLM2-1.7B's answers, with SmolLM2-135M as the draft model.
TABLE_SHARE = 0.5
SHARPNESS = 1.5  # the target takes its best token, which is surer than a draw from the mixture
UNKNOWN = 0.5  # the odds of the tokens on neither list, for each unit of their probability


class Children(NamedTuple):
    """The table's guesses, and then the model's shortlist. An empty place, or a token's second, has the chance 0."""

    tokens: Int[Array, "rows nodes children"]
    guessed: Float[Array, "rows nodes children"]  # the table's own chance, before any noise
    confidences: Float[Array, "rows nodes children"]  # of being accepted if the node is
    chances: Float[Array, "rows nodes children"]  # the same, as the scheduler corrects them


class Scores(NamedTuple):
    """What the draft model expects after some nodes, at a temperature of 1."""

    shortlist: Int[Array, "rows nodes shortlist"]
    probabilities: Float[Array, "rows nodes children"]  # of the table's guesses, and then of the shortlist


def guessed_children(context: Context, expected: Expected, depths: Int[Array, "rows nodes"]) -> Children:
    confidences = expected.chances
    if context.needs.sampling:
        gumbels = _target_noise(context, depths, expected.tokens)
        confidences = expected.under_noise(gumbels, context.sampling.sampled).chances
    guesses = Children(expected.tokens, expected.chances, confidences, _corrected(context, confidences))
    return Children(*(jnp.pad(x, ((0, 0), (0, 0), (0, SHORTLIST))) for x in guesses))


def mixed_children(context: Context, guesses: Children, scores: Scores, depths: Int[Array, "rows nodes"]) -> Children:
    """The target takes the token with the highest logit plus noise. The noise is known, and the mixture guesses the rest."""
    guessed = guesses.guessed
    tokens = guesses.tokens.at[..., GUESSES:].set(scores.shortlist)
    is_guess = guessed > 0
    repeats_a_guess = ((tokens[..., None] == tokens[..., None, :GUESSES]) & is_guess[..., None, :GUESSES]).any(-1)
    is_listed = jnp.where(jnp.arange(tokens.shape[-1]) < GUESSES, is_guess, ~repeats_a_guess)
    # The model has no probability for what a constraint or a bias rules out.
    is_listed &= scores.probabilities > 0

    from_table = TABLE_SHARE * jnp.where(is_listed, guessed, 0)
    model_share = 1 - from_table.sum(-1, keepdims=True)
    mixture = jnp.where(is_listed, from_table + model_share * scores.probabilities, 0)
    odds = mixture**SHARPNESS
    if context.needs.sampling:
        odds *= _lift(context, mixture, _target_noise(context, depths, tokens))
    unlisted = (1 - mixture.sum(-1, keepdims=True)).clip(1e-6)
    confidences = odds / (odds.sum(-1, keepdims=True) + UNKNOWN * unlisted**SHARPNESS)
    return Children(tokens, guessed, confidences, _corrected(context, confidences))


def _lift(context: Context, mixture: Array, gumbels: Array) -> Float[Array, "rows nodes children"]:
    """The factor by which the target's noise changes each token's odds. It is 1 in a greedy row."""
    temperature = jnp.asarray(context.sampling.temperature)[:, None, None]
    gumbels = jnp.where(_is_cut_off(context, mixture), jnp.minimum(gumbels, 0), gumbels)
    return jnp.exp((SHARPNESS * temperature * gumbels).clip(-30, 30))


def _is_cut_off(context: Context, mixture: Array) -> Bool[Array, "rows nodes children"]:
    """The tokens that the row's filters would remove if the target agreed with the mixture."""
    sampling = context.sampling
    temperature, top_k, top_p, min_p = (
        jnp.asarray(x)[:, None, None] for x in (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    )
    relative = (mixture / mixture.max(-1, keepdims=True)) ** (1 / temperature.clip(1e-2))
    is_above = mixture[..., None, :] > mixture[..., None]
    mass_above = jnp.where(is_above, relative[..., None, :], 0).sum(-1) / relative.sum(-1, keepdims=True)
    return (relative < min_p) | (mass_above > top_p) | ((top_k > 0) & (is_above.sum(-1) >= top_k))


def _target_noise(context: Context, depths: Int[Array, "rows nodes"], tokens: Array) -> Float[Array, "rows nodes some"]:
    return noise.gumbel(context.key(Purpose.POSITION, depths), tokens, context.backend)


def _corrected(context: Context, confidences: Array) -> Array:
    chances = confidences if context.early_stop is None else context.early_stop.chances(confidences)
    return jnp.where(confidences > 0, chances.clip(max=MOST_CHANCE), 0)
