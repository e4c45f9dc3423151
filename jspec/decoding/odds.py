"""Log-probabilities that cost a sweep of the vocabulary, and are worked out only on request."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.sampling import log_total
from pallas_kernels.backend import Backend


class Odds(NamedTuple):
    own: Float[Array, "rows slots"]
    top: Float[Array, "rows slots k"]
    top_tokens: Int[Array, "rows slots k"]

    @classmethod
    def empty(cls, context: Context) -> "Odds | None":
        if context.reports_sampled is None:
            return None
        shape = (*context.tokens.shape, context.top)
        return cls(jnp.zeros(shape[:2], jnp.float32), jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))

    @classmethod
    def of(
        cls,
        context: Context,
        plain: Float[Array, "rows width vocab"],
        processed: Float[Array, "rows width vocab"],
        tokens: Int[Array, "rows width"],
        backend: Backend,
    ) -> "Odds | None":
        if context.reports_sampled is None:
            return None
        logits = jnp.where(context.reports_sampled[:, None, None], processed, plain)
        log_p = logits - log_total(logits, backend)[..., None]
        own = jnp.take_along_axis(log_p, tokens[..., None], axis=-1, mode="clip")[..., 0]
        return cls(own, *lax.top_k(log_p, context.top))
