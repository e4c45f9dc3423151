"""The definition of the two sweeps over the vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# Rounding can empty a residual when p is close to q. This trace of p then decides the draw, and is otherwise unseen.
FALLBACK = 1e-20


def log_normalisers(
    target: Float[Array, "rows nodes vocab"], draft: Float[Array, "rows nodes vocab"]
) -> tuple[Float[Array, "rows nodes"], Float[Array, "rows nodes"]]:
    return jax.nn.logsumexp(target, -1), jax.nn.logsumexp(draft, -1)


def race(target: Array, draft: Array, target_shift: Array, draft_shift: Array, speeds: Array) -> tuple[Array, Array]:
    """The residual (w p - q)+ of each token, and a score whose argmax is a draw from it."""
    scaled_p = jnp.exp(target + target_shift)
    q = jnp.where(draft_shift == -jnp.inf, 0.0, jnp.exp(draft + draft_shift))
    residual = jnp.maximum(scaled_p - q, 0.0)
    return residual, jnp.maximum(residual, FALLBACK * scaled_p) * speeds


def residuals(
    target: Float[Array, "rows nodes vocab"],
    draft: Float[Array, "rows nodes vocab"],
    target_shift: Float[Array, "rows nodes"],
    draft_shift: Float[Array, "rows nodes"],
    speeds: Float[Array, "rows vocab"],
) -> tuple[Float[Array, "rows nodes"], Int[Array, "rows nodes"]]:
    """The mass of each node's residual and a draw from it. Only one draw is used, so the nodes share their noise."""
    residual, scores = race(target, draft, target_shift[..., None], draft_shift[..., None], speeds[:, None])
    return residual.sum(-1), scores.argmax(-1)
