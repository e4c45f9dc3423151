"""DSpark's hardware-aware scheduler (arXiv 2607.05147, algorithm 1 and section 5.2), for any drafter.

A node's survival is the chance that it and all its ancestors are accepted. A pass of a given size takes the nodes
that are likeliest to survive, and the size and the depth are those that promise the most tokens a second.

Rejection sampling stays exact only if a sampled token has no say in whether it is verified. Its survival does not
depend on it, and its descendants rank behind it. They could still sway the size, so while any row faces rejection the
size comes from earlier rounds. Matching is exact under any cut, and there the size follows the draft at hand.

While prompts wait, every token is worth the same. Once none do, a run lasts as long as its slowest row, so a token is
worth more the further behind its row is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.confidence import EarlyStop, Outcomes
from jspec.decoding.draft import Draft
from jspec.decoding.ladder import Ladder
from jspec.decoding.state import State
from jspec.parallel.mesh import Placement

FADE = 0.96  # what an average keeps of its past in each round, so a probe after a long gap counts for much
# The share of time spent drafting deeper than seems to pay, to find out whether it does. Catching up may take more.
PROBE_SHARE = 0.01
LEAD = 2.0  # tokens ahead of the others, at which a row is e times less likely to be the last
LEAST_WORTH = 0.2  # a row that ends early still saves its attention
FREE = -1

Seconds = ArrayLike | Sequence[float]


class Costs(NamedTuple):
    passes: Seconds  # a round of each size, without its drafting: the paper's 1 / SPS
    drafts: Seconds  # drafting to each depth, from 0
    catch_up: Seconds = 0.0  # for each round that the drafter has sat out


class Tally(NamedTuple):
    """What the rounds have done since the loop was entered. The host holds it against the clock."""

    drafting: Float[ArrayLike, " 3"]  # the rounds that were caught up on, the proposals, and their further levels
    passes: Float[ArrayLike, " sizes"]


class Plan(NamedTuple):
    """What is settled before a round drafts."""

    depth: Int[Array, ""]
    paying_depth: Int[Array, ""]  # less than `depth` in a probe
    size: Int[Array, ""]  # the index of the smallest that holds the roots
    rate: Float[Array, ""]  # tokens a second, which is the price of time
    active: Int[Array, ""]  # rows, on all devices
    lag: Float[Array, ""]  # the rounds that the drafter has to catch up on
    priorities: Float[Array, " rows"]  # of a token
    early_stop: EarlyStop


class Scheduler(struct.PyTreeNode):
    """What has been learned so far. It is the same on every device, so that all take the same branch."""

    ladder: Ladder = struct.field(pytree_node=False)
    costs: Costs
    outcomes: Outcomes
    # Fading sums for each level of a draft: the rows that drew it, and the tokens and the seconds that it added.
    levels: Float[Array, "3 depth"]
    profits: Float[Array, " sizes"]  # a fading sum of the tokens that each size would have gained, less their price
    savings: Float[Array, ""]  # seconds that a probe may spend
    idle_rounds: Int[Array, ""]
    tally: Tally
    pinned: Int[
        Array, " 2"
    ]  # a depth and the index of a size that overrule all this, for a round that surveys the costs

    @classmethod
    def start(cls, ladder: Ladder, costs: Costs) -> "Scheduler":
        """It starts with a probe, and as if two rows had gained half a token from every level."""
        costs = Costs(*(np.asarray(x, np.float32) for x in costs))
        passes = np.asarray(costs.passes)
        steps = np.diff(costs.drafts) + np.interp(2 * ladder.group_rows, ladder.sizes, passes) - passes[ladder.plain]
        levels = 2 * np.stack([np.ones_like(steps), np.full_like(steps, 0.5), steps], dtype=np.float32)
        savings = np.max(costs.drafts)
        tally = Tally(np.zeros(3, np.float32), np.zeros_like(costs.passes))
        arrays: list = [levels, np.zeros_like(costs.passes), savings, np.int32(0), tally, None]
        return cls(ladder, costs, Outcomes.none(), *arrays).pin()

    @classmethod
    def indifferent(cls, ladder: Ladder, depth: int) -> "Scheduler":
        """One for which everything costs the same: to compile against, or to pin."""
        return cls.start(ladder, Costs(np.ones(len(ladder.sizes)), np.zeros(depth + 1)))

    def pin(self, depth: int = FREE, size: int = FREE) -> "Scheduler":
        return self.replace(pinned=np.array([depth, size], np.int32))

    def plan(self, state: State, draining: ArrayLike, placement: Placement) -> Plan:
        passes, drafts, catch_up = map(jnp.asarray, self.costs)
        context, running = state.context, ~state.record.done
        lags = jnp.minimum(context.lengths - context.prompt_lengths, self.idle_rounds) * running
        crowded = (running.reshape(-1, self.ladder.group_rows).sum(1)[:, None] > np.array(self.ladder.sizes)).any(0)
        active, lag, crowded = placement.over_rows((running.sum(), lags.max(), crowded.astype(jnp.int32)))
        size, lag = (crowded > 0).sum(), lag / placement.row_shards
        catch_up *= lag

        gained, spent = jnp.pad(jnp.cumsum(self.levels[1:] / self.levels[0], axis=1), ((0, 0), (1, 0)))
        rates = active * (1 + gained) / (passes[size] + jnp.maximum(spent, drafts[1] * (gained > 0)))
        paying, rate = rates.argmax().astype(jnp.int32), rates.max()
        depth = jnp.where(self.savings >= drafts[-1] - drafts[paying] + catch_up / 4, len(drafts) - 1, paying)

        # Below the floor, even a next token that is certain would not pay for its level and its place in the pass.
        level = (drafts[-1] - drafts[1]) / max(1, len(drafts) - 2)
        tokens = self.ladder.token_seconds(passes, active / placement.row_shards, len(drafts) - 1)
        steps = jnp.maximum(rate * (tokens + level) / active, 1e-6)
        free = self.pinned[0] == FREE
        priorities = jnp.where(draining, _priorities(state.max_lengths - context.lengths, running), 1)
        early_stop = EarlyStop(self.outcomes.rates(), jnp.where(running, free / priorities, jnp.inf), steps)
        depth = jnp.where(free, depth, self.pinned[0])
        size = size if self.ladder.elastic else jnp.where(free, size, self.pinned[1])
        return Plan(depth, paying, size, rate, active, lag, priorities, early_stop)

    def select(
        self,
        plan: Plan,
        draft: Draft,
        active: Bool[Array, " rows"],
        rejecting: Bool[Array, " rows"],
        placement: Placement,
    ) -> tuple["Scheduler", Bool[Array, "rows nodes"], Int[Array, ""]]:
        """The nodes to verify and the index of their size. Also learns what each depth and size would have gained."""
        passes, drafts, catch_up = map(jnp.asarray, self.costs)
        assert draft.confidences is not None
        chances = plan.early_stop.chances(draft.confidences).at[:, 0].set(1)
        survival = jnp.where(draft.ancestors(), chances[:, None], 1).prod(-1) * plan.priorities[:, None]
        depths = jnp.where(draft.valid & active[:, None], draft.depths(), 0)
        ranks, gains, left_out, budgets = _rank(survival, depths, active, self.ladder, len(drafts) - 1)
        costly = depths if draft.free is None else jnp.where(draft.free, 0, depths)
        gains, left_out, reached, rejecting = placement.over_rows(
            (gains, left_out, (costly[..., None] > jnp.arange(len(drafts) - 1)).sum((0, 1)), (rejecting & active).sum())
        )
        reached = jnp.maximum((reached > 0).sum(), draft.free is None)

        # A smaller size that leaves nothing out verifies the same nodes, so taking it cannot bias them.
        option = jnp.arange(len(passes))
        offered = (option == plan.size) | ((option > plan.size) & self.ladder.takes_drafts)
        shrunk = jnp.minimum(option, jnp.where(offered & (left_out == 0), option, len(option)).min(1, keepdims=True))
        profits = jnp.where(offered, gains - plan.rate * (passes[shrunk] - passes[plan.size]), 0)
        level = jnp.arange(len(gains))
        best = jnp.where(offered, jnp.where(rejecting > 0, self.profits, profits), -jnp.inf).argmax(1)
        sizes = shrunk[level, best]
        size = jnp.where(
            self.pinned[1] == FREE, sizes[-1], shrunk[-1, self.pinned[1]] if self.ladder.elastic else self.pinned[1]
        )

        drafting = drafts[jnp.minimum(level + 1, reached)]
        totals = jnp.stack([gains[level, sizes], plan.active * (drafting + passes[sizes] - passes[plan.size])])
        drawn = jnp.concatenate([jnp.full((1, len(level)), plan.active), jnp.diff(totals, prepend=0)])
        probing = drafting[-1] - drafts[plan.paying_depth] + catch_up * plan.lag / 4
        learned = self.replace(
            levels=jnp.where(level < plan.depth, self.levels + drawn, self.levels),
            profits=self.profits + profits[-1],
            tally=self.tally._replace(
                drafting=self.tally.drafting + (reached > 0) * jnp.array([plan.lag, 1, reached - 1])
            ),
            savings=jnp.where(
                plan.depth > plan.paying_depth, jnp.minimum(self.savings - probing, drafts[-1]), self.savings
            ),
        )
        return learned, ranks < budgets[:, size, None], size

    def after_round(self, plan: Plan, size: Int[Array, ""], outcomes: Outcomes, placement: Placement) -> "Scheduler":
        return self.replace(
            outcomes=self.outcomes.then(placement.over_rows(outcomes)),
            levels=self.levels * jnp.where(self.levels[0] > 0.1, FADE, 1),
            tally=self.tally._replace(passes=jnp.asarray(self.tally.passes).at[size].add(1)),
            profits=FADE * self.profits,
            savings=self.savings + PROBE_SHARE * jnp.asarray(self.costs.passes)[plan.size],
            idle_rounds=jnp.where(plan.depth > 0, 0, self.idle_rounds + 1),
        )


def _priorities(left: Int[Array, " rows"], running: Bool[Array, " rows"]) -> Float[Array, " rows"]:
    """By the tokens that each row has left before its limit. Their mean over the running rows is 1."""
    last = jax.nn.softmax(jnp.where(running, left, -1e9) / LEAD)
    return LEAST_WORTH + (1 - LEAST_WORTH) * running.sum() * last


def _rank(
    survival: Float[Array, "rows nodes"], depths: Int[Array, "rows nodes"], active: Array, ladder: Ladder, deepest: int
) -> tuple[Int[Array, "rows nodes"], Float[Array, "depth sizes"], Int[Array, "depth sizes"], Int[Array, "rows sizes"]]:
    """Ranks the nodes of each group, except those whose depth is given as 0.

    Also returns the tokens that each limit on depth and each size would gain, the nodes that they would leave out,
    and how many nodes a row's group has room for.
    """
    (rows, nodes), groups = survival.shape, len(survival) // ladder.group_rows

    def grouped(x: Array) -> Array:  # node by node, so that a parent wins a tie with its child
        return x.reshape(groups, -1, nodes).swapaxes(1, 2).reshape(groups, -1)

    order = jnp.argsort(grouped(jnp.where(depths > 0, -survival, 1)), axis=1, stable=True)
    survival, depths = (jnp.take_along_axis(grouped(x), order, axis=1)[:, None, None] for x in (survival, depths))
    sizes = np.array(ladder.sizes)
    budgets = (sizes - active.reshape(groups, -1).sum(1, keepdims=True)) * ladder.takes_drafts

    wanted = (depths > 0) & (depths <= jnp.arange(1, deepest + 1)[:, None, None])
    fits = jnp.cumsum(wanted, axis=-1) <= budgets[:, None, :, None]
    ranks = jnp.argsort(order, axis=1).reshape(groups, nodes, -1).swapaxes(1, 2).reshape(rows, nodes)
    gains, left_out = jnp.where(wanted & fits, survival, 0).sum((0, 3)), (wanted & ~fits).sum((0, 3))
    return ranks, gains, left_out, jnp.repeat(budgets, ladder.group_rows, axis=0)
