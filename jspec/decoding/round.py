"""One round: draft, score, verify, commit."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Chunk, Drafter
from jspec.decoding.likeliest import Likeliest
from jspec.decoding.sampling import log_total
from jspec.decoding.state import State
from jspec.decoding.verify import verify
from jspec.models.block import Block
from jspec.models.cache import with_length
from jspec.models.packing import Packing, pack, reduce_filled, unpack
from jspec.models.transformer import Transformer


@jax.named_scope("draft")
def propose(
    target: Transformer, drafter: Drafter, state: State, context: Context, depth: Int[Array, ""]
) -> tuple[State, Draft]:
    context = context.on(target.placement).replace(target_cache=state.cache)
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
    if context.automata is not None and context.states is not None and draft.origin != "sampled":
        draft = draft.keep(context.automata.allows(context.states, draft.paths()))
    return state.replace(memory=memory, record=record), draft


def score_and_commit(
    target: Transformer, drafter: Drafter, state: State, draft: Draft, verifier: str, packing: Packing | None = None
) -> State:
    """Scores a draft, and commits the part that the target accepts."""
    context, record = state.context.on(target.placement), state.record
    start, active = context.lengths - 1, ~record.done
    cache = with_length(state.cache, jnp.where(active, start, 0))  # attention skips finished rows

    with jax.named_scope("score"):
        depths = draft.depths()
        block = Block.tree(start[:, None] + depths, draft.ancestors()).replace(packing=packing)
        out = target(pack(draft.tokens, packing), block, cache, feature_layers=drafter.feature_layers)
        logits = target.logits(out.hidden, block.live(target.placement))

    with jax.named_scope("verify"):
        (node, token), processed = verify(draft, logits, context, verifier, target.placement.backend, packing)

    with jax.named_scope("commit"):
        row = jnp.arange(len(node))
        accepted, path = depths[row, node], draft.lineages()[row, node] if draft.branches else None
        consumed = _along(draft.tokens, path)
        emitted = jnp.roll(consumed, -1, axis=1).at[row, accepted].set(token)
        # By index, because the logits are too large to unpack.
        by_place = logits.reshape(-1, logits.shape[-1])
        places = _along(unpack(jnp.arange(len(by_place)).reshape(logits.shape[:2]), packing), path)
        totals = reduce_filled(partial(log_total, backend=context.backend), logits, packing, context.backend)
        logprobs = by_place[places, emitted] - totals.reshape(-1)[places]
        likeliest = Likeliest.of(
            context, lambda: (by_place[places], processed.reshape(by_place.shape)[places]), emitted
        )

        corrected = (draft.valid & (draft.parents == node[:, None]))[:, 1:].any(1)
        record = record.count_routes(unpack(out.routes, packing), draft.valid & active[:, None])
        record = record.count_round(accepted=accepted, verified=draft.valid.sum(1) - 1, corrected=corrected)
        state = state.replace(record=record).commit(emitted, logprobs, accepted + 1, likeliest)
        count = state.context.lengths - context.lengths
        cache = cache.append(out.entries, count, path)

    with jax.named_scope("draft"):
        chunk = Chunk(consumed, emitted, _along(unpack(out.features, packing), path), start, count, prefill=False)
        return state.replace(cache=cache, memory=drafter.observe(target, state.memory, chunk))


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
