"""The one loop: draft, score, verify, commit."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Chunk, Drafter
from jspec.decoding.state import State, log_probability
from jspec.decoding.unverified import Absent
from jspec.decoding.verify import verify
from jspec.models.block import Block
from jspec.models.transformer import Transformer


def run(
    target: Transformer, drafter: Drafter, state: State, verifier: str, rounds: ArrayLike, min_active: ArrayLike = 1
) -> State:
    """Decodes for at most `rounds` rounds, and while at least `min_active` rows are unfinished."""

    def unfinished(carry: tuple[Array, State]) -> Array:
        done_rounds, state = carry
        active = target.placement.over_rows((~state.record.done).sum())  # all that data shards ever exchange
        return (done_rounds < rounds) & (active >= min_active)

    def body(carry: tuple[Array, State]) -> tuple[Array, State]:
        if isinstance(target, Absent):
            return carry[0] + 1, unverified_round(target, drafter, carry[1])
        return carry[0] + 1, one_round(target, drafter, carry[1], verifier)

    return lax.while_loop(unfinished, body, (jnp.int32(0), state))[1]


def one_round(target: Transformer, drafter: Drafter, state: State, verifier: str) -> State:
    context, record, active = state.context, state.record, ~state.record.done
    start = context.lengths - 1
    cache = state.cache.replace(length=jnp.where(active, start, 0))  # attention skips finished rows

    with jax.named_scope("draft"):
        draft, memory = drafter.propose(target, state.memory, context, jnp.int32(drafter.draft_tokens))
        drafter_nan = draft.not_numbers().any(1)
        draft = _confident(_trusted(draft, drafter, context.root, target.config.vocab), drafter)

    with jax.named_scope("score"):
        depths = draft.depths()
        block = Block.tree(start[:, None] + depths, draft.ancestors())
        out = target(draft.tokens, block, cache, feature_layers=drafter.feature_layers)
        logits = target.logits(out.hidden)

    with jax.named_scope("verify"):
        node, token = verify(draft, logits, context, verifier, target.placement.backend)

    with jax.named_scope("commit"):
        row = jnp.arange(len(node))
        accepted, path = depths[row, node], draft.lineages()[row, node]
        along_path = partial(_select, path=path if draft.branches else None)
        consumed = along_path(draft.tokens)
        emitted = jnp.roll(consumed, -1, axis=1).at[row, accepted].set(token)
        record = record.count_routes(out.routes, draft.valid & active[:, None]).count_round(accepted)
        record = record.replace(drafter_nan=record.drafter_nan | (active & drafter_nan))
        state = state.replace(record=record).commit(emitted, log_probability(along_path(logits), emitted), accepted + 1)
        count = state.context.lengths - context.lengths
        cache = cache.append(out.entries, count, path if draft.branches else None)

    with jax.named_scope("draft"):
        chunk = Chunk(consumed, emitted, along_path(out.features), start, count, prefill=False)
        return state.replace(cache=cache, memory=drafter.observe(target, memory, chunk))


def unverified_round(target: Absent, drafter: Drafter, state: State) -> State:
    """Commits the whole draft. Its last token takes the place of the target's own, so it is not counted as accepted."""
    with jax.named_scope("draft"):
        draft, memory = drafter.propose(target, state.memory, state.context, jnp.int32(drafter.draft_tokens))

    with jax.named_scope("commit"):
        count = jnp.full(len(draft.tokens), draft.depth)
        state = state.replace(record=state.record.count_round(count - 1), memory=memory)
        return state.commit(draft.tokens[:, 1:], jnp.where(draft.not_numbers()[:, 1:], jnp.nan, 0.0), count)


def _select(x: Array, path: Array | None) -> Array:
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
    if draft.depth > drafter.draft_tokens:
        raise ValueError(
            f"{type(drafter).__name__} drafted to depth {draft.depth}, but its draft_tokens is {drafter.draft_tokens}"
        )
    ordered = (draft.parents >= 0) & (draft.parents < jnp.arange(draft.nodes))
    draft = draft.keep(ordered & (draft.tokens >= 0) & (draft.tokens < vocab) & ~draft.not_numbers())
    return draft.replace(tokens=jnp.where(draft.valid, draft.tokens, 0).at[:, 0].set(root))
