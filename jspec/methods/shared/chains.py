"""Samples a draft one token after another."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.confidence import top_probability
from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.methods.shared.frontier import Expand, Frontier, Guess


class Chain(NamedTuple):
    tokens: Int[Array, "rows size"]
    logits: Float[Array, "rows size+1 vocab"] | None  # as a `Draft` holds them, which saves a copy
    confidences: Float[Array, "rows size"]
    length: Int[Array, ""]
    survival: Float[Array, " rows"]
    going: Bool[Array, " rows"]


def grow_chain(
    context: Context, size: int, depth: Int[Array, ""], first: Guess, expand: Expand, carry: Any
) -> tuple[Draft, Any]:
    """Samples at most `depth` of `size` tokens, each given those before it.

    A row that has become unsure gets no more tokens, even while others go on. So where one row's draft ends never
    depends on another's tokens.
    """
    rows, _, vocab = first.logits.shape

    def extend(chain: Chain, guess: Guess) -> Chain:
        token, logits = context.draw(guess.logits, chain.length[None], paths=chain.tokens[:, None])
        confidence = top_probability(logits, context.backend) if guess.confidences is None else guess.confidences
        own = jnp.take_along_axis(logits, token[..., None], axis=2, mode="clip")[..., 0]
        confidence = jnp.where(jnp.isnan(own), own, confidence)  # which reports a NaN even if no logits are kept
        new = jnp.where(chain.going[:, None], token, -1), None if chain.logits is None else logits, confidence
        put = partial(lax.dynamic_update_slice_in_dim, start_index=chain.length, axis=1)
        tokens, kept, confidences = jax.tree.map(put, chain[:3], new)
        survival, going = chain.survival, chain.going
        if (early_stop := context.early_stop) is not None:
            survival *= early_stop.chances(confidence[:, 0])
            going &= early_stop.goes_on(survival, chain.length + 1)
        return Chain(tokens, kept, confidences, chain.length + 1, survival, going)

    def step(state: tuple[Chain, Any]) -> tuple[Chain, Any]:
        chain, carry = state
        ancestors = jnp.broadcast_to(jnp.arange(size - 1) < chain.length, (rows, 1, size - 1))
        token = lax.dynamic_slice_in_dim(chain.tokens, chain.length - 1, 1, 1)
        guess, carry = expand(carry, Frontier(chain.length, jnp.maximum(token, 0), jnp.zeros_like(token), ancestors))
        return extend(chain, guess), carry

    def unfinished(state: tuple[Chain, Any]) -> Array:
        short = state[0].length < depth
        return short & state[0].going.any() if context.branching else short

    logits = jnp.zeros((rows, size + 1, vocab)) if context.needs.rejection else None
    empty = jnp.full((rows, size), -1), logits, jnp.zeros((rows, size))
    chain = extend(Chain(*empty, jnp.int32(0), jnp.ones(rows), jnp.ones(rows, bool)), first)
    if size > 1:
        chain, carry = lax.while_loop(unfinished, step, (chain, carry))
    draft = Draft.chain(context.root, chain.tokens, valid=chain.tokens >= 0, confidences=chain.confidences)
    return draft if logits is None else draft.replace(origin="sampled", logits=chain.logits), carry
