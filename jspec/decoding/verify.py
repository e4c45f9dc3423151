"""Decides which path of a draft to accept, so that the output has exactly the target's distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context, Purpose, argmax, draw_each
from jspec.decoding.draft import Draft
from jspec.decoding.sampling import pick
from pallas_kernels.backend import Backend
from pallas_kernels.block_verify import Rule, block_verify

VERIFIERS = ("auto", "block", "token", "coupled", "none")


class Verdict(NamedTuple):
    node: Int[Array, " rows"]  # the last accepted node: 0 if there is none
    token: Int[Array, " rows"]  # the target's own token, which follows it


def verify(
    draft: Draft, logits: Float[Array, "rows nodes vocab"], context: Context, verifier: str, backend: Backend
) -> Verdict:
    """Rows that are greedy or coupled, and drafts that were not sampled, are matched. The rest face rejection."""
    _check_pairing(draft, logits.shape[-1], verifier)
    logits = context.process(logits, draft.paths())
    sampled = context.sampling.sampled
    if draft.origin != "sampled" or verifier == "coupled":
        return match(draft, logits, context, sampled)
    rejecting = sampled & ~context.coupled
    matched = match(draft, logits, context, sampled & context.coupled)

    def mixed() -> Verdict:
        rejected = reject(draft, logits, context, "token" if verifier == "token" else "block", backend)
        return jax.tree.map(lambda a, b: jnp.where(rejecting, a, b), rejected, matched)

    return lax.cond(rejecting.any(), mixed, lambda: matched)


def match(draft: Draft, logits: Array, context: Context, noisy: Bool[Array, " rows"]) -> Verdict:
    """Samples at every node as plain decoding would at that position, and follows the draft while it agrees.

    The text is that of plain decoding with the same seed, whatever the draft. Greedy decoding is the case of no noise.
    For a taped draft, it is that of inverse-CDF sampling on the tape.
    """
    depths = draft.depths()

    def sample() -> Array:
        if draft.origin == "taped":
            z = jnp.take_along_axis(context.tape(jnp.arange(draft.depth + 1)), depths, axis=1)
            return jnp.where(noisy[:, None], pick(logits, z), argmax(logits))
        noise = context.noise(jnp.arange(draft.depth + 1), logits.shape[-1])
        return argmax(logits + (jnp.take_along_axis(noise, depths[..., None], axis=1) if draft.branches else noise))

    choices = lax.cond(noisy.any(), sample, lambda: argmax(logits))
    agreed = draft.keep(draft.tokens == jnp.take_along_axis(choices, draft.parents, axis=1, mode="clip")).valid
    node = argmax(jnp.where(agreed, depths, -1))
    return Verdict(node, jnp.take_along_axis(choices, node[:, None], axis=1)[:, 0])


def reject(draft: Draft, logits: Array, context: Context, rule: Rule, backend: Backend) -> Verdict:
    """Rejection sampling of a sampled chain, which accepts more than matching but ties the text to the draft."""
    assert draft.logits is not None
    uniforms = draw_each(jax.random.uniform, context.key(Purpose.ACCEPT, jnp.arange(1)), draft.depth)[:, 0]
    gumbels = draw_each(jax.random.gumbel, context.key(Purpose.RESIDUAL, jnp.arange(1)), logits.shape[-1])[:, 0]
    tokens, lengths = draft.tokens[:, 1:], draft.valid[:, 1:].sum(1)
    return Verdict(*block_verify(logits, draft.logits, tokens, lengths, uniforms, gumbels, rule=rule, backend=backend))


def _check_pairing(draft: Draft, vocab: int, verifier: str) -> None:
    if verifier not in VERIFIERS:
        raise ValueError(f"verify={verifier!r} is unknown: use one of {', '.join(VERIFIERS)}")
    if draft.branches and (verifier in ("block", "token") or draft.origin == "sampled"):
        raise ValueError(
            "rejection sampling is biased on a tree, whose tokens are chosen and not sampled: "
            "use verify='auto' or 'coupled', or draft a chain"
        )
    if draft.origin == "taped" and verifier in ("block", "token"):
        raise ValueError(
            "rejection sampling needs the distribution of a draft, and K-Forcing has none: "
            "use verify='auto' or 'coupled'"
        )
    if draft.origin == "sampled" and (draft.logits is None or draft.logits.shape != (*draft.tokens.shape, vocab)):
        raise ValueError(f"a sampled draft must carry the logits that it was drawn from, over all {vocab} target ids")
