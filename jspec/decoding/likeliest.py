"""Log-probabilities that cost a sweep of the vocabulary, and are worked out only on request."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.sampling import top_tokens

Logits = Float[Array, "rows width vocab"]


class Likeliest(NamedTuple):
    """For each new token: its own log-probability, and the likeliest tokens at its position."""

    chosen: Float[Array, "rows width"]
    logprobs: Float[Array, "rows width top"]
    tokens: Int[Array, "rows width top"]

    @classmethod
    def empty(cls, context: Context, width: int) -> "Likeliest | None":
        if context.reporting is None:
            return None
        shape = len(context.lengths), width, context.reporting.top
        return cls(jnp.zeros(shape[:2], jnp.float32), jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))

    @classmethod
    def of(
        cls, context: Context, logits: Callable[[], tuple[Logits, Logits]], tokens: Int[Array, "rows width"]
    ) -> "Likeliest | None":
        """`logits` gives the model's own, and those after each row's settings. It is called only if a row asks."""
        reporting = context.reporting
        if reporting is None:
            return None

        def worked_out() -> Likeliest | None:
            plain, processed = logits()
            wanted = jnp.where(reporting.sampled[:, None, None], processed, plain)
            best = top_tokens(wanted, max(1, reporting.top), context.backend)
            chosen = jnp.take_along_axis(wanted, tokens[..., None], axis=-1, mode="clip")[..., 0]
            logprobs = best.logits - best.log_total[..., None]
            return cls(chosen - best.log_total, logprobs[..., : reporting.top], best.ids[..., : reporting.top])

        return context.if_any(True, reporting.wanted, worked_out, lambda: cls.empty(context, tokens.shape[1]))
