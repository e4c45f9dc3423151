"""The one round: plan, draft, score, verify, commit."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Chunk, Drafter
from jspec.decoding.likeliest import Likeliest
from jspec.decoding.planning import plan_round
from jspec.decoding.sampling import log_total
from jspec.decoding.scheduler import Scheduler
from jspec.decoding.state import LoopState
from jspec.decoding.teaching import teach_pass, teach_text
from jspec.decoding.unverified import NoTarget, commit_unverified
from jspec.decoding.verify import verify
from jspec.models.block import Block
from jspec.models.cache import with_length
from jspec.models.model_cache import ModelCache
from jspec.models.packing import Packing
from jspec.models.transformer import Pass, Transformer


def one_round(
    target: Transformer,
    drafter: Drafter,
    state: LoopState,
    verifier: str,
    scheduler: Scheduler | None,
    draining: ArrayLike,
) -> tuple[LoopState, Scheduler | None]:
    """Every unfinished row gains at least one token. `draining` says that no prompts are waiting."""
    if isinstance(target, NoTarget):  # there is nothing to plan, score or verify with
        return commit_unverified(target, drafter, state), scheduler

    active = ~state.record.done
    plan = plan_round(state, scheduler, drafter, verifier, draining, target.placement)
    state, selection = plan.draft_and_select(partial(propose, target, drafter), state)

    def score_in(size: int, state: LoopState) -> LoopState:
        draft, packing = selection.ladder.fit(selection.to_score, active, size)
        return score_and_commit(target, drafter, state, draft, verifier, packing)

    state = selection.ladder.run_at(selection.size, score_in, state)
    return plan.learn(state, selection)


@jax.named_scope("draft")
def propose(
    target: Transformer, drafter: Drafter, state: LoopState, context: Context, depth: Int[Array, ""]
) -> tuple[LoopState, Draft]:
    context = context.on(target.placement).replace(target_cache=state.cache, shared=state.shared)
    try:
        draft, memory = drafter.propose(target, state.memory, context, depth)
    except (ValueError, TypeError, IndexError) as error:
        if drafter.draft_tokens:
            raise
        name = type(drafter).__name__
        raise ValueError(f"{name} failed with a depth of 0 ({error}): make it as {name}(draft_tokens=4)") from error
    record = state.record
    record = record.replace(drafter_nan=record.drafter_nan | (~record.done & draft.not_numbers().any(1)))
    draft = _confident(_trusted(draft, drafter, context.root, target.config.vocab), drafter)
    # To drop a sampled node for its own token would bias the output. The target rejects it instead.
    if context.constraints is not None and draft.origin != "sampled":
        draft = draft.keep(context.constraints.allows(draft.paths(), context.backend))
    return state.replace(memory=memory, record=record), draft


def score_and_commit(
    target: Transformer, drafter: Drafter, state: LoopState, draft: Draft, verifier: str, packing: Packing
) -> LoopState:
    """Scores a draft, and commits the part that the target accepts."""
    with jax.named_scope("score"):
        block = block_of(state, draft, packing)
        scored = target(packing.pack(draft.tokens), block, cache_to_read(state), feature_layers=drafter.feature_layers)
        logits = target.logits(scored.hidden, block.live(target.placement))
    return verify_and_commit(target, drafter, state, draft, verifier, block, scored, logits)


def block_of(state: LoopState, draft: Draft, packing: Packing) -> Block:
    start = state.context.lengths - 1
    return Block.tree(start[:, None] + draft.depths(), draft.ancestors(), packing)


def cache_to_read(state: LoopState) -> ModelCache:
    """Attention skips finished rows."""
    return with_length(state.cache, jnp.where(state.record.done, 0, state.context.lengths - 1))


def verify_and_commit(
    target: Transformer,
    drafter: Drafter,
    state: LoopState,
    draft: Draft,
    verifier: str,
    block: Block,
    scored: Pass,
    logits: Float[Array, "runs length vocab"],
) -> LoopState:
    """The rest of a round, once the target has scored the draft."""
    context = state.context.on(target.placement)
    start = context.lengths - 1
    active = ~state.record.done
    cache = cache_to_read(state)
    packing = block.packing

    with jax.named_scope("verify"):
        verdict, processed = verify(draft, logits, context, verifier, target.placement.backend, packing)
    state = teach_pass(target, drafter, state, draft, verdict.node, logits, packing)

    with jax.named_scope("commit"):
        row = jnp.arange(len(active))
        accepted = block.positions[row, verdict.node] - start
        path = draft.lineages()[row, verdict.node] if draft.branches else None
        consumed = _along(draft.tokens, path)
        emitted = jnp.roll(consumed, -1, axis=1).at[row, accepted].set(verdict.token)
        logprobs, likeliest = _logprobs(emitted, path, logits, processed, packing, context)

        corrected = (draft.valid & (draft.parents == verdict.node[:, None]))[:, 1:].any(1)
        record = state.record.count_routes(packing.unpack(scored.routes), draft.valid & active[:, None])
        record = record.count_round(accepted=accepted, verified=draft.valid.sum(1) - 1, corrected=corrected)
        state = state.replace(record=record).commit(emitted, logprobs, accepted + 1, likeliest)
        count = state.context.lengths - context.lengths
        cache = cache.append(scored.entries, count, path)

    with jax.named_scope("draft"):
        features = _along(packing.unpack(scored.features), path)
        chunk = Chunk(consumed, emitted, features, start, count, prefill=False)
        state = state.replace(cache=cache, memory=drafter.observe(target, state.memory, chunk))
    most = min(emitted.size, packing.groups * packing.capacity)  # a row gains no more tokens than it has places
    return teach_text(target, drafter, state, context.lengths, count, most, prefill=False)


def _logprobs(
    emitted: Int[Array, "rows steps"],
    path: Int[Array, "rows steps"] | None,
    logits: Float[Array, "runs length vocab"],
    processed: Float[Array, "runs length vocab"],
    packing: Packing,
    context: Context,
) -> tuple[Float[Array, "rows steps"], Likeliest | None]:
    """Returns the log-probabilities of the emitted tokens, and the likeliest tokens in their places if wanted."""
    # By index, because the logits are too large to unpack.
    by_place = logits.reshape(-1, logits.shape[-1])
    places = _along(packing.by_mask(jnp.arange(len(by_place))), path)
    totals = log_total(logits, context.backend, packing.end)
    logprobs = by_place[places, emitted] - totals.reshape(-1)[places]

    def logits_on_path() -> tuple[Array, Array]:
        return by_place[places], processed.reshape(by_place.shape)[places]

    return logprobs, Likeliest.of(context, logits_on_path, emitted)


def _along(x: Array, path: Array | None) -> Array:
    """A chain is its own path, and needs no copy."""
    return x if path is None else x[jnp.arange(len(x))[:, None], path]


def _confident(draft: Draft, drafter: Drafter) -> Draft:
    if drafter.confidence_threshold is None:
        return draft
    if draft.confidences is None:
        raise ValueError(f"confidence_threshold needs confidences, and {type(drafter).__name__} gives none")
    return draft.keep(draft.confidences >= drafter.confidence_threshold)


def _trusted(draft: Draft, drafter: Drafter, root: Array, vocab: int) -> Draft:
    """Drops malformed nodes, so that a faulty drafter costs speed and never correctness."""
    if draft.depth > (most := drafter.draft_tokens):
        raise ValueError(f"{type(drafter).__name__} drafted to depth {draft.depth}, but its draft_tokens is {most}")
    ordered = (draft.parents >= 0) & (draft.parents < jnp.arange(draft.nodes))
    draft = draft.keep(ordered & (draft.tokens >= 0) & (draft.tokens < vocab) & ~draft.not_numbers())
    return draft.replace(tokens=jnp.where(draft.valid, draft.tokens, 0).at[:, 0].set(root))
