"""Teaches a drafter's shared state. For a drafter without one, nothing here adds to a program."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter
from jspec.decoding.lessons import Expectations, NewText
from jspec.decoding.state import LoopState
from jspec.models.packing import Packing
from jspec.models.transformer import Transformer
from pallas_kernels.likeliest import likeliest


@jax.named_scope("teach")
def teach_pass(
    target: Transformer,
    drafter: Drafter,
    state: LoopState,
    draft: Draft,
    last_accepted: Int[Array, " rows"],
    logits: Float[Array, "runs length vocab"],
    packing: Packing,
) -> LoopState:
    """Teaches what the target made of a draft. `state` is from before the commit."""
    if state.shared is None or not drafter.top_tokens:
        return state
    context = state.context.on(target.placement)
    by_place = logits.reshape(-1, logits.shape[-1])
    rows, nodes = (packing.flatten(x) for x in jnp.indices(draft.tokens.shape))
    is_taught = ~state.record.done & context.teaches
    live = draft.valid[rows, nodes] & is_taught[rows]
    if packing.gathers is not None:  # a spare place repeats some node
        offsets = jnp.asarray(packing.offsets)
        live &= (jnp.arange(packing.capacity) < offsets[:, -1:]).reshape(-1)
    end = jnp.where(live, jnp.arange(1, len(live) + 1), 0).max()

    top = likeliest(by_place, drafter.top_tokens, end, backend=context.backend)
    live &= jnp.isfinite(top.log_total)  # a NaN ends one row, and must not reach the others
    tokens = jnp.minimum(top.ids, by_place.shape[1] - 1)  # a rank past a tiny vocabulary has no probability
    probabilities = jnp.where(live[:, None], jnp.exp(top.logits - top.log_total[:, None]), 0)

    accepted = live & draft.ancestors()[rows, last_accepted[rows], nodes]
    expected = Expectations(context, draft, rows, nodes, live, accepted, end, tokens, probabilities)
    return state.replace(shared=drafter.learn(target, state.shared, expected))


@jax.named_scope("teach")
def teach_text(
    target: Transformer,
    drafter: Drafter,
    state: LoopState,
    start: Int[Array, " rows"],
    count: Int[Array, " rows"],
    most: int,
    *,
    prefill: bool,
) -> LoopState:
    """Tells of tokens that `state` holds, which are at most `most` over all rows."""
    if state.shared is None:
        return state
    context: Context = state.context.on(target.placement)
    count = jnp.where(context.teaches & ~state.record.target_nan, count, 0)
    text = NewText(context, start, count, most, prefill)
    shared, memory = drafter.remember(target, state.shared, state.memory, text)
    return state.replace(shared=shared, memory=memory)
