"""The one loop."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jspec.decoding.control import placeholder
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter
from jspec.decoding.planning import scheduled_draft
from jspec.decoding.round import one_round, propose
from jspec.decoding.scheduler import Scheduler
from jspec.decoding.staggered import StaggeredLoop
from jspec.decoding.state import LoopState
from jspec.decoding.unverified import NoTarget
from jspec.models.transformer import Transformer
from jspec.parallel.pipeline import can_stagger

Carry = tuple[Int[Array, ""], LoopState, Scheduler | None]  # first, the rounds that are done


def run(
    target: Transformer,
    drafter: Drafter,
    state: LoopState,
    verifier: str,
    rounds: ArrayLike,
    min_active: ArrayLike = 1,
    scheduler: Scheduler | None = None,
) -> tuple[LoopState, Scheduler | None]:
    """Decodes for at most `rounds` rounds, and while at least `min_active` rows are unfinished.

    A `min_active` above 1 tells the scheduler that prompts are waiting.
    """
    draining = jnp.less_equal(min_active, 1)

    def unfinished(carry: Carry) -> Bool[Array, ""]:
        done_rounds, state, _ = carry
        active = target.placement.over_rows((~state.record.done).sum())
        return (done_rounds < rounds) & (active >= min_active)

    def next_round(carry: Carry) -> Carry:
        done_rounds, state, scheduler = carry
        state, scheduler = one_round(target, drafter, state, verifier, scheduler, draining)
        return done_rounds + 1, state, scheduler

    if scheduler is not None:
        state = with_draft(target, drafter, state, scheduler)
        scheduler = scheduler.replace(tally=jax.tree.map(jnp.zeros_like, scheduler.tally))
    if _is_staggered(target, state, scheduler):
        return StaggeredLoop(target, drafter, verifier, rounds, min_active).run(state, scheduler)
    _, state, scheduler = lax.while_loop(unfinished, next_round, (jnp.int32(0), state, scheduler))
    return state, scheduler


def _is_staggered(target: Transformer, state: LoopState, scheduler: Scheduler | None) -> bool:
    if scheduler is not None:
        return scheduler.ladder.staggered and scheduler.may_draft
    return not isinstance(target, NoTarget) and can_stagger(len(state.max_lengths), target.placement)


def with_draft(target: Transformer, drafter: Drafter, state: LoopState, scheduler: Scheduler | None) -> LoopState:
    """Makes the room that a scheduled loop keeps its last draft in."""
    if scheduler is None or state.draft is not None:
        return state

    def some_draft() -> Draft:
        plan = scheduler.plan(state, True, target.placement)
        _, draft = scheduled_draft(partial(propose, target, drafter), state, plan, jnp.int32(1))
        return draft

    return state.replace(draft=placeholder(some_draft))
