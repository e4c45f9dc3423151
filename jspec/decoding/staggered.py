"""The loop of a pipeline that stays full from one round to the next.

The rows form one group for each stage, and the groups follow each other a stage apart. A turn of the loop is a tick:

    tick       0  1  2  3  4  5  6
    drafts     A  B  C  D  A  B  C
    stage 0    A  B  C  D  A  B  C
    stage 1       A  B  C  D  A  B
    stage 2          A  B  C  D  A
    stage 3             A  B  C  D
    commits             A  B  C  D

Every stage drafts and commits for every group, so all hold the same text. A group's rounds are those of `round.py`.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.control import placeholder
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter
from jspec.decoding.ladder import Ladder
from jspec.decoding.planning import ScheduledPlan, Selection, plan_round
from jspec.decoding.round import block_of, cache_to_read, propose, verify_and_commit
from jspec.decoding.scheduler import Plan, Scheduler
from jspec.decoding.state import LoopState, map_state_rows
from jspec.models.block import Block
from jspec.models.micro_batches import StageOutput, join_stages
from jspec.models.packing import Packing
from jspec.models.transformer import Pass, Transformer
from jspec.parallel.mesh import Tree


class Flight(NamedTuple):
    """What was decided when a group's round began. Its draft is in the state."""

    under_way: Bool[Array, ""]  # false while the pipeline fills or drains, and for a group that has finished
    chosen: Bool[Array, "rows nodes"]  # the nodes to score
    size: Int[Array, ""]  # an index into the ladder's sizes
    decided: Plan | None


class Carry(NamedTuple):
    tick: Int[Array, ""]
    state: LoopState
    scheduler: Scheduler | None
    flights: Flight  # stacked by group
    outputs: StageOutput  # stacked by group: what this stage made of each, kept until the group commits
    stream: Float[Array, "places width"]  # from the stage before, until this one has put its own output there


class Group(NamedTuple):
    """Every `stride`-th row, so that the groups of a batch that is partly empty are equally full."""

    number: ArrayLike
    stride: int
    has_work: ArrayLike = True

    def read(self, state: LoopState) -> LoopState:
        """The rows of a group without work look finished."""
        rows = self._rows(state)
        own = map_state_rows(lambda x: x.at[rows].get(mode="promise_in_bounds"), state)
        done = own.record.done | jnp.logical_not(self.has_work)
        return own.replace(context=own.context.constraining(~done), record=own.record.replace(done=done))

    def write(self, state: LoopState, before: LoopState, after: LoopState) -> LoopState:
        """Puts back what has changed since `read`.

        Of a group without work only the pools are kept, where it can have written only past its rows' lengths,
        and the drafter's shared state, which its rows have not taught.
        """
        rows = jnp.where(self.has_work, self._rows(state), len(state.max_lengths))

        def put_back(whole: Array, old: Array, new: Array) -> Array:
            return whole if new is old else whole.at[rows].set(new, mode="drop")

        return map_state_rows(put_back, state, before, after)

    def _rows(self, state: LoopState) -> Int[Array, " rows"]:
        return jnp.arange(0, len(state.max_lengths), self.stride) + self.number


class StaggeredLoop(NamedTuple):
    """Takes the arguments of `loop.run`. A group starts no round beyond its limits, and finishes any that it has."""

    target: Transformer
    drafter: Drafter
    verifier: str
    rounds: ArrayLike
    min_active: ArrayLike

    @property
    def stages(self) -> int:
        return self.target.placement.size("pipeline")

    def run(self, state: LoopState, scheduler: Scheduler | None) -> tuple[LoopState, Scheduler | None]:
        def unfinished(carry: Carry) -> Bool[Array, ""]:
            return self._may_start(carry) | carry.flights.under_way.any()

        last = lax.while_loop(unfinished, self._tick, self._empty_pipeline(state, scheduler))
        if scheduler is None:
            return last.state.replace(draft=None), None
        return last.state, last.scheduler

    def _tick(self, carry: Carry) -> Carry:
        tick = carry.tick
        carry = self._start(carry, tick % self.stages)
        carry = self._advance(carry, (tick - self.target.placement.index("pipeline")) % self.stages)
        carry = self._finish(carry, (tick + 1) % self.stages)
        return carry._replace(tick=tick + 1)

    def _may_start(self, carry: Carry) -> Bool[Array, ""]:
        active = self.target.placement.over_rows((~carry.state.record.done).sum())
        return (carry.tick // self.stages < self.rounds) & (active >= self.min_active)

    def _start(self, carry: Carry, number: Array) -> Carry:
        """Plans a group's round, and drafts."""
        running = ~carry.state.record.done.reshape(-1, self.stages)[:, number]
        has_work = self._may_start(carry) & (self.target.placement.over_rows(running.sum()) > 0)
        group = Group(number, self.stages, has_work)
        before = group.read(carry.state)
        after, scheduler, flight = self._draft(before, carry.scheduler)
        flight = flight._replace(under_way=has_work, size=jnp.where(has_work, flight.size, 0))
        return carry._replace(
            state=group.write(carry.state, before, after),
            scheduler=_either(has_work, scheduler, carry.scheduler),
            flights=_put(carry.flights, number, flight),
        )

    def _draft(self, state: LoopState, scheduler: Scheduler | None) -> tuple[LoopState, Scheduler | None, Flight]:
        draining = jnp.less_equal(self.min_active, 1)
        plan = plan_round(state, scheduler, self.drafter, self.verifier, draining, self.target.placement)
        drafted, selection = plan.draft_and_select(partial(propose, self.target, self.drafter), state)
        decided = plan.decided if isinstance(plan, ScheduledPlan) else None
        flight = Flight(jnp.bool_(True), selection.to_score.valid, jnp.int32(selection.size), decided)
        state = state.replace(memory=drafted.memory, record=drafted.record, draft=selection.drafted)
        return state, selection.scheduler, flight

    def _advance(self, carry: Carry, number: Array) -> Carry:
        """Runs this stage's layers on a group."""
        flight = _at(carry.flights, number)
        state = Group(number, self.stages, flight.under_way).read(carry.state)
        ladder = _ladder(state, carry.scheduler)

        def advance_in(size: int, so_far: tuple[StageOutput, Array]) -> tuple[StageOutput, Array]:
            outputs, received = so_far
            results, entries = self._run_layers(state, flight, ladder, size, received)
            output = lax.dynamic_update_slice_in_dim(received, results.output, 0, 0)
            return _put(outputs, number, (results, entries)), output

        # A tick lasts as long as its largest pass anyway, and this way all devices take the same branch.
        outputs, output = ladder.run_at(carry.flights.size.max(), advance_in, (carry.outputs, carry.stream))
        return carry._replace(outputs=outputs, stream=output)

    @jax.named_scope("score")
    def _run_layers(self, state: LoopState, flight: Flight, ladder: Ladder, size: int, received: Array) -> StageOutput:
        draft, packing = ladder.fit(_to_score(state, flight), ~state.record.done, size)
        tokens = packing.flatten(draft.tokens)
        block = block_of(state, draft, packing)
        feature_layers = self.drafter.feature_layers
        return self.target.stage(tokens, received[: len(tokens)], block, cache_to_read(state), feature_layers)

    def _finish(self, carry: Carry, number: Array) -> Carry:
        """Verifies and commits the round of the group that has left the last stage. Meanwhile the others move on."""
        placement = self.target.placement
        flight = _at(carry.flights, number)
        group = Group(number, self.stages, flight.under_way)
        before = group.read(carry.state)
        ladder = _ladder(before, carry.scheduler)
        to_score = _to_score(before, flight)
        output = _at(carry.outputs, number)

        def commit_in(size: int, so_far: tuple[LoopState, Array]) -> tuple[LoopState, Array]:
            state, stream = so_far
            draft, packing = ladder.fit(to_score, ~before.record.done, size)
            with jax.named_scope("score"):
                block = block_of(state, draft, packing)
                scored = self._joined(output, packing)
                logits, stream = self._logits_while_sending(scored.hidden, block, stream)
            state = verify_and_commit(self.target, self.drafter, state, draft, self.verifier, block, scored, logits)
            return state, stream

        after, stream = ladder.run_at(flight.size, commit_in, (before, carry.stream))
        scheduler = carry.scheduler
        if scheduler is not None:
            assert flight.decided is not None
            assert before.draft is not None
            plan = ScheduledPlan(scheduler, flight.decided, before.context, self.verifier, placement)
            after, scheduler = plan.learn(after, Selection(before.draft, to_score, ladder, flight.size, scheduler))
        return carry._replace(
            state=group.write(carry.state, before, after),
            scheduler=_either(flight.under_way, scheduler, carry.scheduler),
            flights=carry.flights._replace(under_way=carry.flights.under_way.at[number].set(False)),
            stream=stream,
        )

    def _joined(self, output: StageOutput, packing: Packing) -> Pass:
        """The pass that the stages have made together."""
        placement = self.target.placement
        results, entries = output
        results = join_stages(jax.tree.map(lambda x: x[: packing.capacity], results), placement)
        hidden, features = self.target.outputs(results.streams, self.drafter.feature_layers, placement)
        return Pass(packing.in_runs(hidden), packing.in_runs(features), packing.in_runs(results.routes), entries)

    def _logits_while_sending(self, hidden: Array, block: Block, stream: Array) -> tuple[Array, Array]:
        """The barriers keep the transfer beside the head's product. The compiler would put it after that."""
        placement = self.target.placement
        hidden, stream = lax.optimization_barrier((hidden, stream))
        received = placement.shift(stream, "pipeline")
        logits = self.target.logits(hidden, block.live(placement))
        return lax.optimization_barrier((logits, received))

    def _empty_pipeline(self, state: LoopState, scheduler: Scheduler | None) -> Carry:
        def one_group() -> tuple[Draft | None, Flight, StageOutput]:
            drafted, _, flight = self._draft(Group(0, self.stages).read(state), scheduler)
            ladder = _ladder(drafted, scheduler)
            received = jnp.zeros((ladder.sizes[-1], self.target.config.layer.width), jnp.float32)
            return drafted.draft, flight, self._run_layers(drafted, flight, ladder, ladder.sizes[-1], received)

        draft, flight, output = placeholder(one_group)
        if scheduler is None:  # whose state has no room for a draft
            state = state.replace(draft=jax.tree.map(lambda x: x.repeat(self.stages, axis=0), draft))
        flights, outputs = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.stages, *x.shape)), (flight, output))
        results, _ = output
        return Carry(jnp.int32(0), state, scheduler, flights, outputs, results.output)


def _ladder(state: LoopState, scheduler: Scheduler | None) -> Ladder:
    """For one group. Without a scheduler, its pass holds whole drafts."""
    if scheduler is not None:
        return scheduler.ladder
    assert state.draft is not None
    rows, nodes = state.draft.tokens.shape
    return Ladder(rows, (rows * nodes,), staggered=True)


def _to_score(state: LoopState, flight: Flight) -> Draft:
    assert state.draft is not None
    return state.draft.replace(valid=flight.chosen)


def _at(stacked: Tree, number: Array) -> Tree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, number, keepdims=False), stacked)


def _put(stacked: Tree, number: Array, new: Tree) -> Tree:
    """An array that is shorter than its room fills the start of it."""
    return jax.tree.map(lambda x, part: lax.dynamic_update_index_in_dim(x, part, number, 0), stacked, new)


def _either(wanted: Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(partial(jnp.where, wanted), new, old)
