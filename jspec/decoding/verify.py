"""Decides which path of a draft to accept, so that the output has exactly the target's distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context, Purpose, argmax
from jspec.decoding.draft import Draft
from jspec.decoding.sampling import pick
from jspec.models.packing import Packing
from pallas_kernels import noise
from pallas_kernels.backend import Backend
from pallas_kernels.block_verify import Rule, block_verify

VERIFIERS = ("auto", "block", "token", "coupled", "none")


class Verdict(NamedTuple):
    node: Int[Array, " rows"]  # the last accepted node: 0 if there is none
    token: Int[Array, " rows"]  # the target's own token, which follows it


def verify(
    draft: Draft, logits: Array, context: Context, verifier: str, backend: Backend, packing: Packing
) -> tuple[Verdict, Float[Array, "runs length vocab"]]:
    """Rows that face rejection get it. The others are matched. Also returns the logits after the rows' settings.

    The logits are packed, and each run of them is treated as a row of its own for as long as possible.
    """
    _check_pairing(draft, logits.shape[-1], verifier)
    owners = context.map_rows(packing.for_runs)
    logits = owners.process(logits, packing.pack(draft.paths()))
    noisy = owners.sampling.sampled & ~faces_rejection(draft, owners, verifier)
    choices = context.if_any(
        context.needs.sampling,
        noisy,
        lambda: sample(draft, logits, packing.pack(draft.depths()), owners, noisy),
        lambda: packing.reduce_filled(argmax, logits, backend),
    )
    matched = match(draft, packing.unpack(choices))
    rejecting = faces_rejection(draft, context, verifier)

    def mixed() -> Verdict:
        rejected = reject(draft, packing.unpack(logits), context, "token" if verifier == "token" else "block", backend)
        return jax.tree.map(lambda a, b: jnp.where(rejecting, a, b), rejected, matched)

    return context.if_any(_may_reject(draft, context, verifier), rejecting, mixed, lambda: matched), logits


def _may_reject(draft: Draft, context: Context, verifier: str) -> bool:
    return context.needs.rejection and draft.origin == "sampled" and verifier != "coupled"


def faces_rejection(draft: Draft, context: Context, verifier: str) -> Bool[Array, " rows"]:
    """Greedy rows, coupled rows and drafts that were not sampled never do."""
    return context.sampling.sampled & ~context.coupled & _may_reject(draft, context, verifier)


def sample(
    draft: Draft, logits: Array, depths: Int[Array, "rows nodes"], context: Context, noisy: Bool[Array, " rows"]
) -> Int[Array, "rows nodes"]:
    """Samples at every node as plain decoding would at that position, with the same seed.

    Greedy decoding is the case of no noise. For a taped draft, it is inverse-CDF sampling on the tape.
    """
    if draft.origin == "taped":
        return jnp.where(noisy[:, None], pick(logits, context.tape(depths)), argmax(logits))
    if depths.shape[1] <= draft.depth + 1:
        return argmax(logits + context.noise(depths, logits.shape[-1]))
    by_level = context.noise(jnp.arange(draft.depth + 1), logits.shape[-1])  # siblings share their noise
    return argmax(logits + jnp.take_along_axis(by_level, depths[..., None], axis=1))


def match(draft: Draft, choices: Int[Array, "rows nodes"]) -> Verdict:
    """Follows the draft while it agrees with the target's choices, so the text does not depend on the draft."""
    agreed = draft.keep(draft.tokens == jnp.take_along_axis(choices, draft.parents, axis=1, mode="clip")).valid
    node = argmax(jnp.where(agreed, draft.depths(), -1))
    return Verdict(node, jnp.take_along_axis(choices, node[:, None], axis=1)[:, 0])


def reject(draft: Draft, logits: Array, context: Context, rule: Rule, backend: Backend) -> Verdict:
    """Rejection sampling of a sampled chain, which accepts more than matching but ties the text to the draft."""
    assert draft.logits is not None
    logits = jnp.where(jnp.isnan(logits), 0, logits)  # an error only if their node is accepted, which commit sees
    uniforms = noise.uniform(context.key(Purpose.ACCEPT, 0)[:, 0], jnp.arange(draft.depth), backend)
    gumbels = noise.gumbel(context.key(Purpose.RESIDUAL, 0)[:, 0], jnp.arange(logits.shape[-1]), backend)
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
