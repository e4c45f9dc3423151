"""Decides which path of a draft to accept, so that the output has exactly the target's distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context, Purpose, argmax
from jspec.decoding.draft import Draft
from jspec.decoding.guides import FREE
from jspec.decoding.sampling import best_token, noisy_token, pick, top_tokens
from jspec.models.packing import Packing
from pallas_kernels import noise
from pallas_kernels.backend import Backend
from pallas_kernels.block_verify import Rule, block_verify

VERIFIERS = ("auto", "block", "token", "coupled", "none")
FEW_NODES = 256


class Verdict(NamedTuple):
    node: Int[Array, " rows"]  # the last accepted node: 0 if there is none
    token: Int[Array, " rows"]  # the target's own token, which follows it


def verify(
    draft: Draft, logits: Array, context: Context, verifier: str, backend: Backend, packing: Packing
) -> tuple[Verdict, Float[Array, "runs length vocab"]]:
    """Rows that face rejection get it. The others are matched. Also returns the logits after the rows' settings.

    On the native kernels, the settings are applied only to the nodes that decide a verdict.
    """
    _check_pairing(draft, logits.shape[-1], verifier)
    # Each step of a walk looks at every node, which must cost less than the sweeps of the vocabulary that it saves.
    walks = backend.is_native and draft.tokens.size <= max(logits.shape[-1], FEW_NODES)
    choose = _choose_along_path if walks else _choose_everywhere
    choices, logits = choose(draft, logits, context.replace(backend=backend), verifier, packing)
    matched = match(draft, choices)
    rejecting = faces_rejection(draft, context, verifier)

    def mixed() -> Verdict:
        rejected = reject(draft, packing.unpack(logits), context, "token" if verifier == "token" else "block", backend)
        return jax.tree.map(lambda a, b: jnp.where(rejecting, a, b), rejected, matched)

    return context.if_any(_may_reject(draft, context, verifier), rejecting, mixed, lambda: matched), logits


def _choose_everywhere(
    draft: Draft, logits: Array, context: Context, verifier: str, packing: Packing
) -> tuple[Int[Array, "rows nodes"], Float[Array, "runs length vocab"]]:
    """The target's token at every node, all at once. Each run of the packed logits is treated as a row of its own."""
    owners = context.map_rows(packing.for_runs)
    paths = packing.pack(draft.paths())
    choices, logits = _choose(draft, logits, paths, packing.pack(draft.depths()), owners, verifier)
    return packing.unpack(choices), logits


class Walk(NamedTuple):
    """The state of `_choose_along_path`. A node that is not yet visited has the argmax of its plain logits."""

    pending: Bool[Array, "rows nodes"]
    choices: Int[Array, "rows nodes"]
    processed: Float[Array, "places vocab"] | None  # kept only if rejection or a report will read them


def _choose_along_path(
    draft: Draft, logits: Array, context: Context, verifier: str, packing: Packing
) -> tuple[Int[Array, "rows nodes"], Float[Array, "runs length vocab"]]:
    """The target's token at the root, then at the child that agrees with it, and so on, one node at a time.

    A CPU pays for each sweep of the vocabulary, and most nodes of a tree are never reached. Rejection reads every node.
    """
    greedy = packing.unpack(top_tokens(logits, 1, context.backend, packing.end).ids[..., 0])
    needs = context.needs
    if not (needs.sampling or needs.penalties) and context.bias is None and context.constraints is None:
        return greedy, logits

    by_place = lax.collapse(logits, 0, 2)
    places = packing.by_mask(jnp.arange(len(by_place)))
    paths = draft.paths()
    depths = draft.depths()
    wanted = draft.valid & packing.has_place() & _has_settings(context)[:, None]
    is_root = jnp.arange(draft.nodes) == 0
    at_once = is_root | faces_rejection(draft, context, verifier)[:, None]

    def visit(walk: Walk) -> Walk:
        row, node = jnp.divmod(argmax(walk.pending.reshape(-1)), draft.nodes)
        place = places[row, node]
        owner = context.map_rows(lambda x: x[row][None])
        node_logits = by_place[place][None, None]
        path = paths[row, node][None, None]
        choice, processed = _choose(draft, node_logits, path, depths[row, node][None, None], owner, verifier)

        # Only a later node can be a child. In a blank draft the root names itself, and the walk would never end.
        is_later = jnp.arange(draft.nodes) > node
        is_child = (jnp.arange(len(places)) == row)[:, None] & (draft.parents == node) & is_later
        pending = walk.pending.at[row, node].set(False) | (wanted & is_child & (draft.tokens == choice))
        kept = None if walk.processed is None else walk.processed.at[place].set(processed[0, 0])
        return Walk(pending, walk.choices.at[row, node].set(choice[0, 0]), kept)

    is_read = context.reporting is not None or _may_reject(draft, context, verifier)
    walk = Walk(wanted & at_once, greedy, by_place if is_read else None)
    walk = lax.while_loop(lambda walk: walk.pending.any(), visit, walk)
    return walk.choices, logits if walk.processed is None else walk.processed.reshape(logits.shape)


def _has_settings(context: Context) -> Bool[Array, " rows"]:
    """The rows whose token may be another than the argmax of the model's own logits."""
    rows = context.sampling.sampled | context.sampling.penalised
    if context.bias is not None:
        rows |= (context.bias.tokens >= 0).any(1)
    if context.constraints is not None:
        rows |= context.constraints.handles != FREE
    return rows


def _choose(
    draft: Draft, logits: Array, paths: Array, depths: Int[Array, "rows nodes"], context: Context, verifier: str
) -> tuple[Int[Array, "rows nodes"], Float[Array, "rows nodes vocab"]]:
    """The target's token at these nodes, and their logits after the rows' settings."""
    logits = context.process(logits, paths)
    noisy = context.sampling.sampled & ~faces_rejection(draft, context, verifier)
    choices = context.if_any(
        context.needs.sampling,
        noisy,
        lambda: sample(draft, logits, depths, context, noisy),
        lambda: best_token(logits, context.backend),
    )
    return choices, logits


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
        return noisy_token(logits, context.key(Purpose.POSITION, depths), context.sampling.sampled, context.backend)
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
