"""Block verification (Sun et al., 2024) and token-level rejection sampling (Leviathan et al., 2023).

Both are a little arithmetic per node between two sweeps of the vocabulary. A back end supplies the sweeps.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, Literal

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import REFERENCE, Backend
from pallas_kernels.block_verify import reference, tiles

Rule = Literal["block", "token"]


def block_verify(
    target_logits: Float[Array, "rows nodes vocab"],
    draft_logits: Float[Array, "rows nodes vocab"],
    tokens: Int[Array, "rows nodes-1"],
    lengths: Int[Array, " rows"],
    uniforms: Float[Array, "rows nodes-1"],
    gumbels: Float[Array, "rows vocab"],
    *,
    rule: Rule = "block",
    backend: Backend = REFERENCE,
) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
    """Decides how many draft tokens each row keeps, and draws the token after them.

    Args:
        target_logits: p_0..p_g, unnormalised, after temperature and filters.
        draft_logits: q_0..q_g, where `tokens[:, i]` was sampled from q_i. Those from `lengths` on are ignored.
        lengths: how many of the tokens are real. A token that q could not have produced also ends the draft.
        uniforms, gumbels: fresh noise, for accepting and for the final draw.
    """
    rows, nodes, vocab = target_logits.shape
    chex.assert_shape(draft_logits, (rows, nodes, vocab))
    chex.assert_shape([tokens, uniforms], (rows, nodes - 1))
    chex.assert_shape(gumbels, (rows, vocab))
    chex.assert_type([target_logits, draft_logits, uniforms, gumbels], jnp.float32)
    if rule not in ("block", "token"):
        raise ValueError(f"unknown rule {rule!r}: use 'block' or 'token'")
    log_normalisers, residuals = _sweeps(backend.of("block_verify"))
    node = jnp.arange(nodes)

    def at_tokens(logits: Array, normaliser: Array) -> Array:
        return jnp.take_along_axis(logits[:, :-1], tokens[..., None], -1, mode="clip")[..., 0] - normaliser[:, :-1]

    target_normaliser, draft_normaliser = log_normalisers(target_logits, draft_logits)
    log_p, log_q = at_tokens(target_logits, target_normaliser), at_tokens(draft_logits, draft_normaliser)
    real = jnp.cumprod((node[1:] <= lengths[:, None]) & jnp.isfinite(log_q), axis=1).astype(bool)
    log_ratio = jnp.where(real, log_p - log_q, -jnp.inf)

    # w_i = min(1, w_{i-1} p / q) is a running sum of log ratios, measured from its running maximum.
    sums = jnp.pad(jnp.cumsum(log_ratio, axis=1), ((0, 0), (1, 0)))
    log_w = sums - lax.cummax(sums, axis=1) if rule == "block" else jnp.zeros_like(sums)
    # Where the draft ends q is zero, which makes the residual w p.
    draft_shift = jnp.where(node < real.sum(1, keepdims=True), -draft_normaliser, -jnp.inf)
    mass, draws = residuals(target_logits, draft_logits, log_w - target_normaliser, draft_shift, jnp.exp(gumbels))

    # The comparisons are strict, because a uniform can be exactly 0.
    if rule == "block":
        denominator = mass + (1 - jnp.exp(log_w))
        h = jnp.where(denominator > 0, mass / denominator, 1.0)
        accepted = jnp.where(real & (uniforms < h[:, 1:]), node[1:], 0).max(1, initial=0)
    else:
        accepted = jnp.cumprod(uniforms < jnp.exp(log_ratio), axis=1).sum(1)
    return accepted, jnp.take_along_axis(draws, accepted[:, None], 1)[:, 0]


def _sweeps(backend: Backend) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if backend.name in ("reference", "xla", "native"):
        return reference.log_normalisers, reference.residuals
    run = partial(import_module(f"{__name__}.{backend.name}").sweep, backend=backend)
    return partial(tiles.log_normalisers, run), partial(tiles.residuals, run)
