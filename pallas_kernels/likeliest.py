"""The likeliest tokens at each place of a pass, found without sorting the vocabulary."""

from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import REFERENCE, Backend, live_only
from pallas_kernels.native import library

GROUP = 128  # neighbouring tokens, for which their peak stands in


class TopTokens(NamedTuple):
    """A token's log-probability is its logit less the `log_total` of its place."""

    logits: Float[Array, "places k"]
    ids: Int[Array, "places k"]
    log_total: Float[Array, " places"]


@partial(jax.jit, static_argnames=("k", "backend"), inline=True)
def likeliest(
    logits: Float[Array, "places vocab"], k: int, count: ArrayLike | None = None, *, backend: Backend = REFERENCE
) -> TopTokens:
    """The `k` highest logits of each of the first `count` places, in order. The results of other places are zero.

    A tie goes to the lower id, and NaN ranks first, so the first id is the argmax. Ranks that the vocabulary is too
    small to fill have a logit of -inf, and ids beyond it.
    """
    chex.assert_rank(logits, 2)
    if k < 1:
        raise ValueError(f"k is {k}: ask for at least one token")
    logits = _at_least(logits.astype(jnp.float32), k)
    definition = partial(_definition, k)
    if not backend.is_native or not logits.size:
        return definition(logits, count)

    places = len(logits)
    results = [
        jax.ShapeDtypeStruct((places, k), jnp.float32),
        jax.ShapeDtypeStruct((places, k), jnp.int32),
        jax.ShapeDtypeStruct((places,), jnp.float32),
    ]

    def native(logits: Array, count: Array) -> TopTokens:
        return TopTokens(*library.call("likeliest", backend, results, logits, count))

    return library.transformed_as(definition, native)(logits, jnp.int32(places if count is None else count))


def top_k(x: Float[Array, "*places vocab"], k: int) -> tuple[Float[Array, "*places k"], Int[Array, "*places k"]]:
    """`lax.top_k`, which a GPU turns into a full sort, on the k groups with the highest peaks. They hold the k best."""
    *places, vocab = x.shape
    if vocab <= 2 * k * GROUP:
        values, ids = lax.top_k(_comparable(_at_least(x, k)), k)
        return values, ids
    group_count = -(-vocab // GROUP)
    groups = _at_least(x, group_count * GROUP).reshape(*places, group_count, GROUP)
    _, best_groups = lax.top_k(_comparable(groups.max(-1)), k)
    best_groups = jnp.sort(best_groups)  # so that a tie still goes to the lower id
    candidates = jnp.take_along_axis(groups, best_groups[..., None], -2).reshape(*places, k * GROUP)
    values, within = lax.top_k(_comparable(candidates), k)
    return values, jnp.take_along_axis(best_groups, within // GROUP, -1) * GROUP + within % GROUP


def _definition(k: int, logits: Array, count: ArrayLike | None) -> TopTokens:
    values, ids = top_k(logits, k)
    totals = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return TopTokens(live_only(values, count), live_only(ids, count), live_only(totals, count)[:, 0])


def _at_least(x: Array, width: int) -> Array:
    missing = width - x.shape[-1]
    if missing <= 0:
        return x
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)], constant_values=-jnp.inf)


def _comparable(x: Array) -> Array:
    """`lax.top_k` orders by the bits, in which NaN and zero have signs."""
    return jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))
