"""The online softmax (Milakov and Gimelshein, 2018) that every tiled back end runs."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.backend import precision_for

# Finite, so that a line that has seen no key yet never computes inf - inf.
LOWEST = -1e30


class Running(NamedTuple):
    """Attention over the keys seen so far, relative to their highest score."""

    peak: Float[Array, "*batch lines 1"]
    total: Float[Array, "*batch lines 1"]
    weighted: Float[Array, "*batch lines head_dim"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Self:
        column = (*shape[:-1], 1)
        return cls(jnp.full(column, LOWEST, jnp.float32), jnp.zeros(column, jnp.float32), jnp.zeros(shape, jnp.float32))

    def absorb(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array, scale: float
    ) -> "Running":
        scores = jnp.where(visible, _product(queries, keys, -1) * scale, LOWEST)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights = jnp.where(visible, jnp.exp(scores - peak), 0.0)
        decay = jnp.exp(self.peak - peak)
        return Running(
            peak,
            decay * self.total + weights.sum(-1, keepdims=True),
            decay * self.weighted + _product(weights.astype(values.dtype), values, -2),
        )

    def result(self) -> tuple[Float[Array, "*batch lines head_dim"], Float[Array, "*batch lines 1"]]:
        """The output and the log-sum-exp: zero and -inf for a line that saw nothing."""
        return self.weighted / jnp.where(self.total == 0, 1.0, self.total), self.peak + jnp.log(self.total)


def _product(left: jax.Array, right: jax.Array, right_axis: int) -> jax.Array:
    batch = tuple(range(left.ndim - 2))
    dimensions = (((left.ndim - 1,), (right.ndim + right_axis,)), (batch, batch))
    return lax.dot_general(left, right, dimensions, precision_for(left.dtype), jnp.float32)


def merge(
    outputs: Float[Array, "parts *lines head_dim"], log_sums: Float[Array, "parts *lines"]
) -> tuple[Float[Array, "*lines head_dim"], Float[Array, "*lines"]]:
    """Combines attention over disjoint sets of keys into attention over their union."""
    peak = lax.stop_gradient(jnp.maximum(log_sums.max(0), LOWEST))[..., None]
    weights = jnp.exp(log_sums[..., None] - peak)
    output, log_sum = Running(peak, weights.sum(0), (weights * outputs).sum(0)).result()
    return output, log_sum[..., 0]
