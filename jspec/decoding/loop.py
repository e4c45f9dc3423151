"""The one loop, and the three kinds of round that it can repeat."""

from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from jspec.decoding.confidence import Outcomes, top_probability
from jspec.decoding.context import Context
from jspec.decoding.control import placeholder, when
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter
from jspec.decoding.ladder import Ladder, is_elastic
from jspec.decoding.round import propose, score_and_commit
from jspec.decoding.scheduler import Plan, Scheduler
from jspec.decoding.state import State
from jspec.decoding.unverified import NoTarget
from jspec.decoding.verify import faces_rejection
from jspec.models.transformer import Transformer


def run(
    target: Transformer,
    drafter: Drafter,
    state: State,
    verifier: str,
    rounds: ArrayLike,
    min_active: ArrayLike = 1,
    scheduler: Scheduler | None = None,
) -> tuple[State, Scheduler | None]:
    """Decodes for at most `rounds` rounds, and while at least `min_active` rows are unfinished.

    A `min_active` above 1 tells the scheduler that prompts are waiting.
    """

    def unfinished(carry: tuple[Array, State, Any]) -> Array:
        done_rounds, state, _ = carry
        return (done_rounds < rounds) & (target.placement.over_rows((~state.record.done).sum()) >= min_active)

    def body(carry: tuple[Array, State, Any]) -> tuple[Array, State, Any]:
        done_rounds, state, scheduler = carry
        if scheduler is not None:
            plan = scheduler.plan(state, jnp.asarray(min_active) <= 1, target.placement)
            return done_rounds + 1, *scheduled_round(target, drafter, state, verifier, scheduler, plan)
        if isinstance(target, NoTarget):
            return done_rounds + 1, unverified_round(target, drafter, state), None
        return done_rounds + 1, one_round(target, drafter, state, verifier), None

    if scheduler is not None:
        state = with_draft(target, drafter, state, scheduler)
        scheduler = scheduler.replace(tally=jax.tree.map(jnp.zeros_like, scheduler.tally))
    return lax.while_loop(unfinished, body, (jnp.int32(0), state, scheduler))[1:]


def with_draft(target: Transformer, drafter: Drafter, state: State, scheduler: Scheduler | None) -> State:
    """Makes the room that a scheduled loop keeps its last draft in."""
    if scheduler is None or state.draft is not None:
        return state
    plan = partial(scheduler.plan, state, True, target.placement)
    return state.replace(draft=placeholder(lambda: _planned_draft(target, drafter, state, plan(), jnp.int32(1))[1]))


def one_round(target: Transformer, drafter: Drafter, state: State, verifier: str) -> State:
    state, draft = propose(target, drafter, state, state.context, jnp.int32(drafter.draft_tokens))
    packing, rows = None, len(draft.tokens)
    if is_elastic(target.placement):  # finished rows and invalid nodes then cost nothing
        ladder = Ladder(rows, (rows * draft.nodes,), elastic=True)
        draft, packing = ladder.fit(draft, ~state.record.done, ladder.sizes[-1])
    return score_and_commit(target, drafter, state, draft, verifier, packing)


def scheduled_round(
    target: Transformer, drafter: Drafter, state: State, verifier: str, scheduler: Scheduler, plan: Plan
) -> tuple[State, Scheduler]:
    """Drafts as deep as pays, which may be not at all, and scores the likeliest nodes in a pass of the best size."""
    placement, ladder, before, active = target.placement, scheduler.ladder, state.context, ~state.record.done
    draft, state = cast(Draft, state.draft), state.replace(draft=None)
    rejecting = faces_rejection(draft, before, verifier)

    def draft_and_select(depth: ArrayLike, carry: tuple) -> tuple:
        state, draft = _planned_draft(target, drafter, carry[0], plan, jnp.int32(depth))
        with jax.named_scope("schedule"):
            return state, draft, *carry[2].select(plan, draft, active, rejecting, placement)

    carry = state, draft, scheduler, jnp.zeros_like(draft.valid), plan.size
    if ladder.depths:  # the round's one branch. Within each, the drafter's loops have known lengths
        branches: list = [lambda carry: carry, *(partial(draft_and_select, depth) for depth in ladder.depths)]
        carry = lax.switch((plan.depth >= jnp.array(ladder.depths)).sum(), branches, carry)
    else:
        carry = when(plan.depth > 0, partial(draft_and_select, plan.depth), carry)
    state, draft, scheduler, chosen, index = carry
    # An old draft still serves as a root. As an update, this would be a copy that XLA leaves out of CUDA graphs.
    draft = draft.replace(tokens=jnp.where(jnp.arange(draft.nodes) == 0, before.root[:, None], draft.tokens))

    def commit_in(size: int, state: State) -> State:
        narrow, packing = ladder.fit(draft.keep(chosen), active, size)
        return score_and_commit(target, drafter, state, narrow, verifier, packing)

    if ladder.elastic:
        state = commit_in(ladder.sizes[-1], state)
    else:
        for option, size in enumerate(ladder.sizes):
            state = when(index == option, partial(commit_in, size), state)

    with jax.named_scope("schedule"):
        judged, right = _verdicts(draft, before, state.context)
        judged &= (plan.depth > 0) & (chosen | ~rejecting[:, None])  # the text judges a matched node even if unverified
        assert draft.confidences is not None
        scheduler = scheduler.after_round(plan, index, Outcomes.of(draft.confidences, judged, right), placement)
        return state.replace(record=state.record.count_verdicts(judged, right), draft=draft), scheduler


def unverified_round(target: NoTarget, drafter: Drafter, state: State) -> State:
    """Commits the whole draft. Its last token takes the place of the target's own, so it is not counted as accepted."""
    with jax.named_scope("draft"):
        context = state.context.on(target.placement)
        draft, memory = drafter.propose(target, state.memory, context, jnp.int32(drafter.draft_tokens))

    with jax.named_scope("commit"):
        count = jnp.full(len(draft.tokens), draft.depth)
        state = state.replace(record=state.record.count_round(accepted=count - 1), memory=memory)
        return state.commit(draft.tokens[:, 1:], jnp.where(draft.not_numbers()[:, 1:], jnp.nan, 0.0), count)


def _planned_draft(
    target: Transformer, drafter: Drafter, state: State, plan: Plan, depth: Array
) -> tuple[State, Draft]:
    state, draft = propose(target, drafter, state, state.context.replace(early_stop=plan.early_stop), depth)
    if draft.confidences is None and draft.logits is not None:
        peaks = top_probability(draft.logits[:, :-1])
        draft = draft.replace(confidences=jnp.pad(peaks, ((0, 0), (1, 0)), constant_values=1))
    elif draft.confidences is None:
        running = state.record.running_acceptance()
        draft = draft.replace(confidences=jnp.broadcast_to(running[:, None], draft.tokens.shape))
    if draft.origin == "sampled" and not state.context.needs.rejection:  # the loop then carries no logits
        draft = draft.replace(origin="chosen", logits=None)
    return state, draft.keep(draft.depths() <= depth)


def _verdicts(draft: Draft, before: Context, after: Context) -> tuple[Bool[Array, "rows nodes"], Array]:
    """The nodes that the new text reaches, and those that agree with it."""
    depths = draft.depths()
    text = jnp.take_along_axis(after.tokens, before.lengths[:, None] - 1 + depths, axis=1, mode="clip")
    right = draft.keep(draft.tokens == text).valid
    reached = jnp.take_along_axis(right, draft.parents, axis=1, mode="clip") & (depths > 0)
    return draft.valid & reached & (depths <= (after.lengths - before.lengths)[:, None]), right
