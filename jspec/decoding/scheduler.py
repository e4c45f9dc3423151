"""DSpark's hardware-aware prefix scheduler (arXiv 2607.05147), for any drafter and for trees.

`admit` is the paper's algorithm. `Scheduler` calls it in each round, and adds what the paper does without: a choice of
depth (`depth.py`), confidences that are corrected (`confidence.py`), priorities, and a tally for measuring the costs.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.confidence import EarlyStop, Outcomes
from jspec.decoding.depth import FADE, Levels
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import CATCH_UP_WIDTH
from jspec.decoding.ladder import Ladder
from jspec.decoding.state import LoopState
from jspec.models.cache import caches
from jspec.parallel.mesh import Placement

LEAD = 2.0  # tokens ahead of the others, at which a row is e times less likely to be the last
LEAST_PRIORITY = 0.2  # a row that ends early still saves its attention
FREE = -1


class Costs(NamedTuple):
    passes: ArrayLike | Sequence[float]  # seconds for a round of each size, without its drafting: 1 / SPS(B)
    drafts: ArrayLike | Sequence[float]  # for drafting to each depth, from 0
    catch_up: ArrayLike = 0.0  # for each round that the drafter has sat out


class Tally(NamedTuple):
    """What the rounds have done since the loop was entered. The host holds it against the clock."""

    drafting: Float[ArrayLike, " 3"]  # the rounds that were caught up on, the proposals, and their further levels
    passes: Float[ArrayLike, " sizes"]


class Plan(NamedTuple):
    """What is decided before a round drafts."""

    depth: Int[Array, ""]
    paying_depth: Int[Array, ""]  # less than `depth` in a probe
    size: Int[Array, ""]  # the index of the smallest that holds the roots
    theta: Float[Array, ""]  # the tokens a second that are expected, which is the price of time
    active: Int[Array, ""]  # rows, on all devices
    lag: Float[Array, ""]  # the rounds that the drafter has to catch up on
    priorities: Float[Array, " rows"]  # of a token
    early_stop: EarlyStop


def admit(
    scheduler: "Scheduler", plan: Plan, a: Array, active: Array, rejecting: Array, placement: Placement, pairs: Array
) -> tuple[Bool[Array, "sizes rows nodes"], Array, Array, Array, Int[Array, ""]]:
    """Algorithm 1 as section 5.2 runs it, over the `pairs` (r, j). Node j of row r is accepted with chance a[r, j].

    For each size B, returns the pairs that it admits, their tau, the least size that admits the same, and its profit.
    Last comes the size to take.
    """
    ladder, seconds = scheduler.ladder, jnp.asarray(scheduler.costs.passes)
    B, index = np.array(ladder.sizes), jnp.arange(len(ladder.sizes))
    # Each group of rows has a pass of its own. Its list goes node by node, so that a parent wins a tie with its child.
    a, pairs = (rearrange(x, "(group r) j -> group (j r)", r=ladder.group_rows) for x in (a, pairs))
    R = active.reshape(len(a), -1).sum(1)

    # List the pairs by falling a. Any head of that list is a set of prefixes, and the best of its size.
    order = jnp.argsort(-a, stable=True)
    t = jnp.take_along_axis(jnp.take_along_axis(pairs, order, 1).cumsum(1), jnp.argsort(order), 1)

    # A pass of B tokens holds the R roots and the first B - R pairs, which add tau tokens to the roots' own.
    admitted = pairs & (t <= ((B[:, None] - R) * ladder.takes_drafts[:, None])[..., None])
    tau, left_out = placement.over_rows((jnp.where(admitted, a, 0).sum((1, 2)), (pairs & ~admitted).sum((1, 2))))

    # A smaller size that leaves nothing out verifies the same pairs, so taking it cannot bias them.
    offered = (index == plan.size) | ((index > plan.size) & ladder.takes_drafts)
    least = jnp.minimum(index, jnp.where(offered & (left_out == 0), index, len(B)).min())

    # Theta = tau * SPS(B) is best over many rounds if each takes the most tokens less Theta times its seconds.
    profits = jnp.where(offered, tau - plan.theta * (seconds[least] - seconds[plan.size]), 0)

    # Under rejection sampling no token may sway its own admission. It has no say in its rank, but has in the size,
    # through its descendants, so earlier rounds choose that. Matching is exact under any cut.
    best = least[jnp.where(offered, jnp.where(rejecting, scheduler.profits, profits), -jnp.inf).argmax()]
    return rearrange(admitted, "B group (j r) -> B (group r) j", r=ladder.group_rows), tau, least, profits, best


class Scheduler(struct.PyTreeNode):
    """What has been learned so far. It is the same on every device, so that all take the same branch."""

    ladder: Ladder = struct.field(pytree_node=False)
    costs: Costs
    outcomes: Outcomes
    levels: Levels
    profits: Float[ArrayLike, " sizes"]  # a fading sum of those of earlier rounds
    tally: Tally
    idle_rounds: Int[ArrayLike, ""]
    pinned: Int[ArrayLike, " 2"]  # a depth and the index of a size that overrule all this, to survey the costs
    may_draft: bool = struct.field(default=True, pytree_node=False)

    @classmethod
    def start(cls, ladder: Ladder, costs: Costs) -> "Scheduler":
        passes, drafts, catch_up = (np.asarray(x, np.float32) for x in costs)
        one_more = np.interp(2 * ladder.group_rows, ladder.sizes, passes)  # a pass with a draft token for every row
        levels = Levels.start(np.diff(drafts) + one_more - passes[ladder.plain], drafts)
        costs, tally = Costs(passes, drafts, catch_up), Tally(np.zeros(3, np.float32), 0 * passes)
        return cls(ladder, costs, Outcomes(), levels, 0 * passes, tally, np.int32(0), FREE).pin()

    @classmethod
    def indifferent(cls, ladder: Ladder, depth: int) -> "Scheduler":
        """One for which everything costs the same: to compile against, or to pin."""
        return cls.start(ladder, Costs(np.ones(len(ladder.sizes)), np.zeros(depth + 1)))

    def pin(self, depth: int = FREE, size: int = FREE) -> "Scheduler":
        return self.replace(pinned=np.array([depth, size], np.int32))

    def plan(self, state: LoopState, draining: ArrayLike, placement: Placement) -> Plan:
        """Chooses the depth. `draining` says that no prompts are waiting."""
        passes, drafts, catch_up = map(jnp.asarray, self.costs)
        context, running = state.context, ~state.record.done
        lags = jnp.minimum(context.lengths - context.prompt_lengths, self.idle_rounds) * running
        crowded = (running.reshape(-1, self.ladder.group_rows).sum(1)[:, None] > np.array(self.ladder.sizes)).any(0)
        active, lag, crowded = placement.over_rows((running.sum(), lags.max(), crowded.astype(jnp.int32)))
        size, lag = (crowded > 0).sum(), lag / placement.row_shards
        paying, theta = self.levels.best(active, passes[size], drafts, self.ladder.depths)

        pinned_depth, pinned_size = jnp.asarray(self.pinned)
        free = pinned_depth == FREE
        depth = jnp.where(free, self.levels.or_probe(paying, drafts, catch_up * lag), pinned_depth)
        size = size if self.ladder.elastic else jnp.where(free, size, pinned_size)
        if self.ladder.depths:  # such a drafter catches up in one pass, so it must not fall further behind than that
            unread = jnp.stack([0 * running, *(context.lengths - cache.length for cache in caches(state.memory))])
            overdue = placement.over_rows((running & (unread >= CATCH_UP_WIDTH)).sum()) > 0
            depths = jnp.array([0, *self.ladder.depths])
            depth = depths[(depths < jnp.maximum(depth, overdue)).sum()]

        # Below the floor, even a next token that is certain would not pay for its level and its place in the pass.
        level = (drafts[-1] - drafts[1]) / max(1, len(drafts) - 2)
        places = self.ladder.token_seconds(passes, active / placement.row_shards, len(drafts) - 1)
        priorities = jnp.where(draining, _priorities(state.max_lengths - context.lengths, running), 1)
        floors = jnp.where(running, free / priorities, jnp.inf)
        early_stop = EarlyStop(self.outcomes.rates(), floors, jnp.maximum(theta * (places + level) / active, 1e-6))
        return Plan(depth, paying, size, theta, active, lag, priorities, early_stop)

    def select(
        self, plan: Plan, draft: Draft, active: Array, rejecting: Array, placement: Placement
    ) -> tuple["Scheduler", Bool[Array, "rows nodes"], Int[Array, ""]]:
        """The nodes to verify and the index of their size. Also learns what each depth and size would have gained."""
        passes, drafts, catch_up = map(jnp.asarray, self.costs)
        a = _survival(draft, plan.early_stop) * plan.priorities[:, None]
        steps = jnp.where(draft.valid & active[:, None], draft.step_numbers(), 0)
        cuts = jnp.arange(1, len(drafts))
        if draft.steps is not None:
            costly = draft.steps[:, :1] * active[:, None]
            steps = draft.along_paths(steps, 0).max(-1) * draft.valid  # a node is cut with any of its ancestors
        elif draft.free is not None:
            costly = jnp.where(draft.free, 0, steps)
        else:
            costly = steps
        drawn, rejecting = placement.over_rows(((costly[..., None] >= cuts).sum((0, 1)), (rejecting & active).sum()))
        reached = jnp.maximum((drawn > 0).sum(), draft.free is None)  # the steps that the drafter spent time on
        reached = plan.depth if self.ladder.depths else reached

        # The draft is cut after each step, to learn what that step adds. The last cut is the whole draft.
        run = jax.vmap(partial(admit, self, plan, a, active, rejecting > 0, placement))
        admitted, tau, least, profits, best = run((steps > 0) & (steps <= cuts[:, None, None]))
        pinned = jnp.asarray(self.pinned)[1]
        size = jnp.where(pinned == FREE, best[-1], least[-1, pinned] if self.ladder.elastic else pinned)

        drafting = drafts[jnp.minimum(cuts, reached)]
        added = tau[cuts - 1, best], drafting + passes[best] - passes[plan.size]
        levels, further = self.levels.learn(plan.depth, plan.active, *added), drafting[-1] - drafts[plan.paying_depth]
        levels = levels.pay(plan.depth > plan.paying_depth, further, drafts, catch_up * plan.lag)
        work = (reached > 0) * jnp.array([plan.lag, 1, reached - 1])
        tally = self.tally._replace(drafting=self.tally.drafting + work)
        return self.replace(levels=levels, profits=self.profits + profits[-1], tally=tally), admitted[-1, size], size

    def after_round(self, plan: Plan, size: Int[Array, ""], outcomes: Outcomes, placement: Placement) -> "Scheduler":
        return self.replace(
            outcomes=self.outcomes.then(placement.over_rows(outcomes)),
            levels=self.levels.after_round(jnp.asarray(self.costs.passes)[plan.size]),
            profits=FADE * self.profits,
            tally=self.tally._replace(passes=jnp.asarray(self.tally.passes).at[size].add(1)),
            idle_rounds=jnp.where(plan.depth > 0, 0, self.idle_rounds + 1),
        )


def _survival(draft: Draft, early_stop: EarlyStop) -> Float[Array, "rows nodes"]:
    """The chance that each node is accepted: the product of the corrected confidences on its path."""
    assert draft.confidences is not None
    chances = early_stop.chances(draft.confidences)
    if draft.branches:  # at most one child of a node is right
        is_sibling = (draft.parents[:, :, None] == draft.parents[:, None]) & draft.valid[:, None]
        chances /= jnp.maximum(1, jnp.where(is_sibling, chances[:, None], 0).sum(-1))
    return draft.along_paths(chances, 1).prod(-1)


def _priorities(left: Int[Array, " rows"], running: Bool[Array, " rows"]) -> Float[Array, " rows"]:
    """The last batch lasts as long as its slowest row, so a token counts for more the more its row has `left`.

    Their mean over the running rows is 1.
    """
    last = jax.nn.softmax(jnp.where(running, left, -1e9) / LEAD)
    return LEAST_PRIORITY + (1 - LEAST_PRIORITY) * running.sum() * last
