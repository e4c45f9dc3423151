"""The two sweeps, tile by tile. Each tile is read once and reduced to a few numbers, which XLA combines.

A back end supplies `sweep(name, reduce, wide, narrow, outputs)`. It calls `reduce(token, inside, *wide, *narrow)` on
every tile of the vocabulary, and returns each of its results as [rows, nodes, tiles]. Wide operands are
[rows, nodes or 1, vocab], narrow ones [rows, nodes]; `token` holds the tile's ids and `inside` marks the real ones.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.block_verify.reference import race

Reduce = Callable[..., Sequence[Array]]
Sweep = Callable[[str, Reduce, Sequence[Array], Sequence[Array], int], Sequence[Array]]


def _over(reduction: Callable[..., Array], tile: Array) -> Array:
    """A column for a TPU's tile of several nodes, and a scalar for a GPU's tile of one."""
    return reduction(tile, -1, keepdims=tile.ndim > 1)


def _log_sums(token: Array, inside: Array, *tiles: Array) -> list[Array]:
    def log_sum(tile: Array) -> Array:
        tile = jnp.where(inside, tile, -jnp.inf)
        peak = jnp.maximum(_over(jnp.max, tile), -1e30)  # a filter can leave a whole tile at -inf
        return peak + jnp.log(_over(jnp.sum, jnp.exp(tile - peak)))

    return [log_sum(tile) for tile in tiles]


def log_normalisers(sweep: Sweep, target: Array, draft: Array) -> tuple[Array, Array]:
    of_target, of_draft = sweep("block_verify_normalise", _log_sums, (target, draft), (), 2)
    return jax.nn.logsumexp(of_target, -1), jax.nn.logsumexp(of_draft, -1)


def _mass_and_leader(
    token: Array, inside: Array, target: Array, draft: Array, speeds: Array, target_shift: Array, draft_shift: Array
) -> list[Array]:
    residual, scores = race(target, draft, target_shift, draft_shift, speeds)
    scores = jnp.where(inside, scores, -1.0)
    best = _over(jnp.max, scores)
    # Ids are exact in float32 up to 2**24, and every TPU can reduce floats.
    leader = _over(jnp.min, jnp.where(scores == best, token.astype(jnp.float32), 2.0**24))
    return [_over(jnp.sum, jnp.where(inside, residual, 0.0)), best, leader]


def residuals(
    sweep: Sweep, target: Array, draft: Array, target_shift: Array, draft_shift: Array, speeds: Array
) -> tuple[Array, Array]:
    wide, narrow = (target, draft, speeds[:, None]), (target_shift, draft_shift)
    mass, best, leaders = sweep("block_verify_residual", _mass_and_leader, wide, narrow, 3)
    return mass.sum(-1), jnp.take_along_axis(leaders, best.argmax(-1)[..., None], -1)[..., 0].astype(jnp.int32)
