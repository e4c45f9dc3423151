"""The plan of a round: how deep it drafts, which nodes it scores, and in a pass of what size.

A fixed depth is a plan that is known when the round is traced, so it adds nothing to the program.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jspec.decoding.confidence import Outcomes, top_probability
from jspec.decoding.context import Context
from jspec.decoding.control import when
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter
from jspec.decoding.ladder import Ladder, is_elastic
from jspec.decoding.scheduler import Plan, Scheduler
from jspec.decoding.state import LoopState
from jspec.decoding.verify import faces_rejection
from jspec.parallel.mesh import Placement
from pallas_kernels.backend import XLA, Backend

# Drafts from a context, to a depth.
Propose = Callable[[LoopState, Context, Int[Array, ""]], tuple[LoopState, Draft]]


class Selection(NamedTuple):
    """What has been drafted, and how the target is to score it."""

    drafted: Draft
    to_score: Draft  # the same, with only the chosen nodes valid
    ladder: Ladder
    size: Int[ArrayLike, ""]  # an index into the ladder's sizes
    scheduler: Scheduler | None  # which has learned from making the choice


class ConstantPlan(NamedTuple):
    """Drafts to one depth in every round, and scores every node."""

    depth: int
    placement: Placement

    def draft_and_select(self, propose: Propose, state: LoopState) -> tuple[LoopState, Selection]:
        state, draft = propose(state, state.context, jnp.int32(self.depth))
        rows = len(draft.tokens)
        # In an elastic pass, finished rows and invalid nodes cost nothing.
        ladder = Ladder(rows, (rows * draft.nodes,), elastic=is_elastic(self.placement))
        return state, Selection(draft, draft, ladder, size=0, scheduler=None)

    def learn(self, state: LoopState, selection: Selection) -> tuple[LoopState, None]:
        return state, None


class ScheduledPlan(NamedTuple):
    """Drafts as deep as pays, which may be not at all, and scores the likeliest nodes in a pass of the best size."""

    scheduler: Scheduler
    decided: Plan
    before: Context  # the text when the round began
    verifier: str
    placement: Placement

    def draft_and_select(self, propose: Propose, state: LoopState) -> tuple[LoopState, Selection]:
        ladder = self.scheduler.ladder
        active = ~state.record.done
        old_draft = state.draft
        assert old_draft is not None
        rejecting = faces_rejection(old_draft, self.before, self.verifier)

        def draft_to(depth: ArrayLike, carry: tuple) -> tuple:
            state, _, scheduler, _, _ = carry
            state, draft = scheduled_draft(propose, state, self.decided, jnp.int32(depth), self.placement.backend)
            with jax.named_scope("schedule"):
                scheduler, chosen, size = scheduler.select(self.decided, draft, active, rejecting, self.placement)
            return state, draft, scheduler, chosen, size

        depth = self.decided.depth
        nothing_chosen = jnp.zeros_like(old_draft.valid)
        carry = state.replace(draft=None), old_draft, self.scheduler, nothing_chosen, self.decided.size
        if ladder.depths:  # the round's one branch. Within each, the drafter's loops have known lengths
            branches: list = [lambda carry: carry, *(partial(draft_to, option) for option in ladder.depths)]
            carry = lax.switch((depth >= jnp.array(ladder.depths)).sum(), branches, carry)
        else:
            carry = when(depth > 0, partial(draft_to, depth), carry)
        state, draft, scheduler, chosen, size = carry

        # An old draft still serves as a root. As an update, this would be a copy that XLA leaves out of CUDA graphs.
        is_root = jnp.arange(draft.nodes) == 0
        draft = draft.replace(tokens=jnp.where(is_root, self.before.root[:, None], draft.tokens))
        return state, Selection(draft, draft.keep(chosen), ladder, size, scheduler)

    @jax.named_scope("schedule")
    def learn(self, state: LoopState, selection: Selection) -> tuple[LoopState, Scheduler]:
        """Holds the draft's confidences against the text that the round has committed."""
        draft = selection.drafted
        scheduler = selection.scheduler
        assert scheduler is not None
        assert draft.confidences is not None
        rejecting = faces_rejection(draft, self.before, self.verifier)
        judged, right = _verdicts(draft, self.before, state.context)
        # The text judges a matched node even if the target did not score it.
        judged &= (self.decided.depth > 0) & (selection.to_score.valid | ~rejecting[:, None])
        outcomes = Outcomes.of(draft.confidences, judged, right)
        scheduler = scheduler.after_round(self.decided, jnp.asarray(selection.size), outcomes, self.placement)
        return state.replace(record=state.record.count_verdicts(judged, right), draft=draft), scheduler


class PlainPlan(NamedTuple):
    """For a scheduler that has switched its drafter off: scores the roots alone, in a pass with no room for more.

    The scheduler still counts the round, and saves up for its next probe.
    """

    scheduler: Scheduler
    decided: Plan
    is_taped: bool  # which decides how a seed's token is drawn
    placement: Placement

    def draft_and_select(self, propose: Propose, state: LoopState) -> tuple[LoopState, Selection]:
        root = state.context.root
        draft = Draft.chain(root, state.context.tokens[:, :0])
        if self.is_taped:
            draft = draft.replace(origin="taped")
        ladder = Ladder(len(root), (len(root),), elastic=is_elastic(self.placement))
        return state, Selection(draft, draft, ladder, size=0, scheduler=self.scheduler)

    def learn(self, state: LoopState, selection: Selection) -> tuple[LoopState, Scheduler]:
        undrafted = self.decided._replace(depth=jnp.int32(0))
        return state, self.scheduler.after_round(undrafted, undrafted.size, Outcomes(), self.placement)


def plan_round(
    state: LoopState,
    scheduler: Scheduler | None,
    drafter: Drafter,
    verifier: str,
    draining: ArrayLike,
    placement: Placement,
) -> ConstantPlan | ScheduledPlan | PlainPlan:
    """Without a scheduler, every round drafts to the drafter's depth. `draining` says that no prompts are waiting."""
    if scheduler is None:
        return ConstantPlan(drafter.draft_tokens, placement)
    decided = scheduler.plan(state, draining, placement)
    if not scheduler.may_draft:
        return PlainPlan(scheduler, decided, drafter.tape_temperature is not None, placement)
    return ScheduledPlan(scheduler, decided, state.context, verifier, placement)


def scheduled_draft(
    propose: Propose, state: LoopState, plan: Plan, depth: Int[Array, ""], backend: Backend = XLA
) -> tuple[LoopState, Draft]:
    """A draft of at most `depth` steps, which has confidences even if its drafter gives none."""
    state, draft = propose(state, state.context.replace(early_stop=plan.early_stop), depth)
    if draft.confidences is None and draft.logits is not None:
        peaks = top_probability(draft.logits[:, :-1], backend)
        draft = draft.replace(confidences=jnp.pad(peaks, ((0, 0), (1, 0)), constant_values=1))
    elif draft.confidences is None:
        running = state.record.running_acceptance()
        draft = draft.replace(confidences=jnp.broadcast_to(running[:, None], draft.tokens.shape))
    if draft.origin == "sampled" and not state.context.needs.rejection:  # the loop then carries no logits
        draft = draft.replace(origin="chosen", logits=None)
    return state, draft.keep(draft.step_numbers() <= depth)


def _verdicts(draft: Draft, before: Context, after: Context) -> tuple[Bool[Array, "rows nodes"], Array]:
    """The nodes that the new text reaches, and those that agree with it."""
    depths = draft.depths()
    text = jnp.take_along_axis(after.tokens, before.lengths[:, None] - 1 + depths, axis=1, mode="clip")
    right = draft.keep(draft.tokens == text).valid
    reached = jnp.take_along_axis(right, draft.parents, axis=1, mode="clip") & (depths > 0)
    return draft.valid & reached & (depths <= (after.lengths - before.lengths)[:, None]), right
