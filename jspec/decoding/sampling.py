"""From logits to the distribution that a row samples from. The target and the drafters share these functions."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from pallas_kernels import noise
from pallas_kernels.backend import XLA, Backend
from pallas_kernels.cut_off import cut_off
from pallas_kernels.likeliest import TopTokens, likeliest

NO_FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
# The model's own distribution, whatever its generation_config.json asks for. This is what K-Forcing imitates.
UNWARPED = NO_FILTERS | {"repetition_penalty": 1.0}


class Sampling(struct.PyTreeNode):
    """How to choose tokens. Each setting is one value or one for each row.

    They apply in this order, as in transformers: penalties, temperature, top-k, top-p, min-p. The defaults are
    greedy decoding. The repetition penalty counts the prompt; the other two count only what was generated.
    """

    temperature: ArrayLike = 0.0
    top_k: ArrayLike = 0
    top_p: ArrayLike = 1.0
    min_p: ArrayLike = 0.0
    repetition_penalty: ArrayLike = 1.0
    presence_penalty: ArrayLike = 0.0
    frequency_penalty: ArrayLike = 0.0

    def per_row(self, rows: int) -> "Sampling":
        def spread(name: str, value: ArrayLike) -> Array:
            array = jnp.asarray(value, jnp.int32 if name == "top_k" else jnp.float32)
            if array.shape not in ((), (rows,)):
                raise ValueError(f"{name} has shape {array.shape}: give one value, or one for each of the {rows} rows")
            return jnp.broadcast_to(array, (rows,))

        return Sampling(**{name: spread(name, value) for name, value in vars(self).items()})

    @property
    def sampled(self) -> Array:
        return jnp.asarray(self.temperature) > 0

    @property
    def penalised(self) -> Array:
        penalties = jnp.array([self.repetition_penalty, self.presence_penalty, self.frequency_penalty])
        return (jnp.array([1, 0, 0]) != penalties.T).any(-1)


class Bias(struct.PyTreeNode):
    """Each amount is added to its token's logit, until the row has generated `until` tokens. -1 pads the tokens."""

    tokens: Int[Array, "rows entries"]
    amounts: Float[Array, "rows entries"]
    until: Int[Array, "rows entries"]

    def __call__(
        self, logits: Float[Array, "rows nodes vocab"], generated: Int[Array, "rows nodes"]
    ) -> Float[Array, "rows nodes vocab"]:
        def add(logits: Array, tokens: Array, amounts: Array) -> Array:
            return logits.at[:, tokens].add(amounts, mode="drop", wrap_negative_indices=False)

        amounts = jnp.where(generated[..., None] < self.until[:, None], self.amounts[:, None], 0)
        return jax.vmap(add)(logits, self.tokens, amounts)


def _columns(sampling: Sampling) -> Sampling:
    return jax.tree.map(lambda x: x[:, None, None], sampling)


def penalise(
    logits: Float[Array, "rows nodes vocab"],
    sampling: Sampling,
    in_prompt: Bool[Array, "rows 1 vocab"],
    generated: Int[Array, "rows #nodes vocab"],
) -> Float[Array, "rows nodes vocab"]:
    s = _columns(sampling)
    repeated = jnp.where(logits > 0, logits / s.repetition_penalty, logits * s.repetition_penalty)
    logits = jnp.where(in_prompt | (generated > 0), repeated, logits)
    return logits - s.frequency_penalty * generated - s.presence_penalty * (generated > 0)


def warp(
    logits: Float[Array, "rows nodes vocab"],
    sampling: Sampling,
    *,
    filters: bool = True,
    branch: bool = True,
    backend: Backend = XLA,
) -> Float[Array, "rows nodes vocab"]:
    """Applies the temperature and the filters. A greedy row is left as it is, and ties at a cut-off are all kept.

    Without `filters` the program leaves out top-k and top-p, and without `branch` it holds no conditional.
    """
    s = _columns(sampling)
    # Measured from the peak, so that a tiny temperature cannot overflow to +inf.
    peaks = top_tokens(logits, 1, backend).logits if backend.is_native else logits.max(-1, keepdims=True)
    scaled = (logits - peaks) / jnp.where(s.sampled, s.temperature, 1.0)
    lowest = jnp.log(s.min_p)
    if filters:
        by_row = jnp.where(s.sampled, s.top_k, 0), jnp.where(s.sampled, s.top_p, 1.0)
        top_k, top_p = (jnp.repeat(x, logits.shape[1]) for x in by_row)
        cut = cut_off(lax.collapse(scaled, 0, 2), top_k, top_p, branch=branch, backend=backend)
        lowest = jnp.maximum(cut.reshape(*logits.shape[:2], 1), lowest)
    return jnp.where(s.sampled, jnp.where(scaled < lowest, -jnp.inf, scaled), logits)


def top_tokens(
    logits: Float[Array, "*nodes vocab"], k: int, backend: Backend, count: ArrayLike | None = None
) -> TopTokens:
    """`likeliest`, for nodes along any axes. Only the first `count` of them are swept."""
    found = likeliest(lax.collapse(logits, 0, -1), k, count, backend=backend)
    return jax.tree.map(lambda x: x.reshape(logits.shape[:-1] + x.shape[1:]), found)


def best_token(logits: Float[Array, "*nodes vocab"], backend: Backend = XLA) -> Int[Array, "*nodes"]:
    """The argmax, which on a CPU XLA would find one number at a time."""
    if backend.is_native:
        return top_tokens(logits, 1, backend).ids[..., 0]
    return lax.argmax(logits, logits.ndim - 1, jnp.int32)


def noisy_token(
    logits: Float[Array, "rows nodes vocab"],
    keys: UInt32[Array, "rows #nodes 2"],
    sampled: Bool[Array, " rows"],
    backend: Backend = XLA,
) -> Int[Array, "rows nodes"]:
    """The argmax after each key's Gumbel noise is added, which is a draw. Only the `sampled` rows get noise."""
    rows, nodes, vocab = logits.shape
    if not backend.is_native:
        gumbels = noise.gumbel(keys, jnp.arange(vocab), backend)
        return best_token(logits + jnp.where(sampled[:, None, None], gumbels, 0.0))
    keys = jnp.broadcast_to(keys, (rows, nodes, 2))
    drawn = noise.categorical(keys.reshape(-1, 2), logits.reshape(-1, vocab), backend).reshape(rows, nodes)
    return jnp.where(sampled[:, None], drawn, best_token(logits, backend))


def log_total(
    logits: Float[Array, "*nodes vocab"], backend: Backend = XLA, count: ArrayLike | None = None
) -> Float[Array, "*nodes"]:
    """The log-sum-exp of each node's logits, or at least of the first `count` nodes'.

    XLA orders a sum by the size of the whole array. The native sweep gives a node the same bits in any batch.
    """
    if backend.is_native:
        return top_tokens(logits, 1, backend, count).log_total
    return jax.nn.logsumexp(logits, axis=-1)


def log_probability(
    logits: Float[Array, "*nodes vocab"], tokens: Int[Array, "*nodes"], backend: Backend = XLA
) -> Float[Array, "*nodes"]:
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")[..., 0]
    return chosen - log_total(logits, backend)


def pick(logits: Float[Array, "*nodes vocab"], z: Float[Array, "*nodes"]) -> Int[Array, "*nodes"]:
    """Inverse-CDF sampling: the first token, in the order of the ids, at which the cumulative mass exceeds z."""
    mass = jnp.exp(logits - logits.max(-1, keepdims=True))
    cumulative, ids = jnp.cumsum(mass, -1), jnp.arange(logits.shape[-1])
    # However the sum is rounded, the token has some mass.
    passed = (cumulative > z[..., None] * cumulative[..., -1:]) & (mass > 0)
    return jnp.minimum(jnp.where(passed, ids, len(ids)).min(-1), jnp.where(mass > 0, ids, 0).max(-1))
