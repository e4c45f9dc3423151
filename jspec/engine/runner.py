"""Owns the programs and the arrays, and does on the devices what the host has decided."""

import time
from collections import abc
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled
from jaxtyping import Array, Bool

from jspec.decoding.drafter import Drafter
from jspec.decoding.ladder import is_elastic
from jspec.decoding.prefill import most_lanes, pass_sizes
from jspec.engine.capacity import Capacity, drafter_resumes
from jspec.engine.choice import WORTH_COMPILING_SECONDS
from jspec.engine.compiler import Compiler, Executables
from jspec.engine.costs import Schedules, Turn
from jspec.engine.device import Limits, Outcome, PendingStep, PromptChunk, Readiness, RecurrentState
from jspec.engine.guided import GuidedRows
from jspec.engine.inputs import Schedule, prefill_inputs, rounds_inputs
from jspec.engine.large_pass import most_in_a_pass, passes_of
from jspec.engine.messages import Message
from jspec.engine.programs import POOLS, Arrays, Blueprint, Messages, shared_outline
from jspec.engine.sequence import Sequence
from jspec.engine.shared_states import SharedStates
from jspec.engine.sizes import Demand, Sizes
from jspec.engine.zeros import zeros_by_row
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.parallel.mapping import shard_map
from jspec.parallel.mesh import Placement
from jspec.runtime.interrupts import interrupt_deferred
from jspec.runtime.threads import Worker


class Fetched(NamedTuple):
    words: np.ndarray
    seconds: float
    guided: GuidedRows


def blueprint_of(
    target: Transformer,
    drafter: Drafter,
    verifier: str = "auto",
    scheduled: bool = False,
    prefill_tokens: int | None = None,
) -> Blueprint:
    def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        sharding = getattr(leaf, "sharding", None)
        on_mesh = sharding if isinstance(sharding, NamedSharding) else None
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=on_mesh, weak_type=kind.weak_type)

    target, drafter = jax.tree.map(abstract, (target, drafter))
    placement = target.placement
    limits = Limits(
        shards=placement.row_shards,
        lanes=most_lanes(target),
        pass_tokens=pass_sizes(target, prefill_tokens).small,
        multiple=placement.size("context"),
        round_tokens=drafter.draft_tokens + 1,
        drafter_resumes=drafter_resumes(target, drafter),
        drafter_reads_features=bool(drafter.feature_layers),
        recalls=drafter.recalls,
        scheduled=scheduled,
        alone=jax.process_count() == 1,
        drafter_shares=shared_outline(target, drafter) is not None,
    )
    return Blueprint(target, drafter, verifier, limits)


class Runner:
    """The `Device` of an engine. A step uploads one array and fetches one."""

    def __init__(self, compiler: Compiler, capacity: Capacity, target: Transformer, drafter: Drafter) -> None:
        self.compiler = compiler
        self.capacity = capacity
        self.limits = compiler.blueprint.limits
        self.schedules = Schedules(compiler.blueprint)
        self.arrays: Arrays | None = None  # but for the drafter's shared state
        self._shared = SharedStates(self._start_shared) if self.limits.drafter_shares else None
        self._placement = target.placement
        self._sizes = Sizes(0, 0, 0)
        # A thread waits for each step, so that its time is known however late the host comes to read it.
        self._fetcher = Worker("jspec-fetcher")
        self._idle_since = 0.0
        self._undrafted_seconds = 0.0
        self.set_weights(target, drafter)

    def set_weights(self, target: Transformer, drafter: Drafter) -> None:
        """Flattens them once. Walking their modules at every step would cost more than a round."""
        self._weights = jax.tree.leaves((target, drafter))

    def sizes_for(self, demand: Demand, sequences: int) -> Sizes:
        return self.capacity.sizes(demand, sequences)

    def prepare(self, sizes: Sizes, when_done: abc.Callable[[], None]) -> None:
        future = self.compiler.start(sizes)
        if not future.done():
            future.add_done_callback(lambda _: when_done())

    def prepare_large_pass(self, sizes: Sizes, when_done: abc.Callable[[], None]) -> Readiness:
        future = self.compiler.start_large_pass(sizes)
        if not future.done():
            future.add_done_callback(lambda _: when_done())
            return Readiness.COMPILING
        return Readiness.FAILED if future.result() is None else Readiness.READY

    def ready(self) -> list[Sizes]:
        return self.compiler.ready()

    def failure(self, sizes: Sizes) -> Exception | None:
        return self.compiler.failure(sizes)

    def use(self, sizes: Sizes) -> None:
        self._executables: Executables = self.compiler.start(sizes).result()
        self._messages = Messages(self.compiler.blueprint, sizes)
        [[_, described, *_], _] = self._executables.rounds.args_info
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), described)
        pools = self.arrays.pools if self.arrays and sizes.paging == self._sizes.paging else None
        self.arrays = None  # the old ones go before the new ones come
        zeros = zeros_by_row(shapes._replace(pools=[], shared=[]), self._placement)
        self.arrays = zeros._replace(pools=pools or self.compiler.empty_pools(shapes.pools))
        self._sizes = sizes
        if self._shared is not None:
            self._shared.drop_broken()

    def clear(self) -> None:
        self.arrays = None

    def restart(self) -> None:
        self.compiler.forget_failures()
        self.schedules.restart()
        if self._shared is not None:
            self._shared.restart()

    def rest(self) -> None:
        self.schedules.store()

    def prefill(self, chunks: abc.Sequence[PromptChunk], large: bool) -> PendingStep:
        began = time.perf_counter()
        for chunk in chunks:
            if chunk.beginning is not None and chunk.beginning.recurrent_state is not None:
                self._restore_state(chunk.sequence.row, chunk.beginning.recurrent_state)
        if self._shared is not None:
            self._shared.admit([chunk.sequence for chunk in chunks if chunk.beginning is not None])
        assert self.arrays is not None
        messages = self._messages
        message = self._upload(messages.to_prefill, prefill_inputs(self._sizes, self.limits, chunks))
        program = self.compiler.start_large_pass(self._sizes).result() if large else self._executables.prefill
        assert program is not None
        arrays, reply = self._run(program, self.arrays._replace(draft=[]), message)
        self.arrays = arrays._replace(draft=self.arrays.draft)
        guided = GuidedRows({chunk.lane: chunk.sequence for chunk in chunks})
        fetched = self._fetcher.submit(partial(self._fetch, reply, began, guided))

        def wait() -> Outcome:
            words, seconds, guided = fetched.result()
            progress = messages.from_prefill.unpack_on_host(words)
            guided.end_failed(progress)
            return Outcome(progress, self._agreed(seconds))

        return wait

    def decode(self, sequences: abc.Sequence[Sequence], rounds: int, min_active: int) -> PendingStep:
        if not self.limits.scheduled:
            fetched, _ = self._dispatch_rounds(self._executables.rounds, sequences, rounds, min_active, None, [])
            return partial(self._outcome, fetched, self._messages)

        turn = self.schedules.next_turn(self._sizes, sequences)
        plain = self._plain_program() if turn.is_idle else None
        if turn.is_survey or (plain is not None and turn.is_probe):
            rounds = 1
            plain = None
        schedulers = self.schedules.schedulers
        fetched, schedulers[turn.key] = self._dispatch_rounds(
            plain or self._executables.rounds, sequences, rounds, min_active, turn.schedule, schedulers[turn.key]
        )
        return partial(self._outcome, fetched, self._messages, turn, was_plain=plain is not None)

    def warm_up(self, sizes: Sizes, call: abc.Iterable[Sequence]) -> list[Future]:
        """Starts on every program that a call may come to use at these sizes."""
        futures: list[Future] = [self.compiler.start(sizes)]
        if passes_of(sizes, self.limits).is_worth_large(most_in_a_pass(call, self.limits)):
            futures.append(self.compiler.start_large_pass(sizes))
        if self._gains_from_plain_rounds:
            futures.append(self.compiler.start_plain(sizes))
        return futures

    def copy_state(self, row: int) -> RecurrentState:
        assert self.arrays is not None
        return _copied_row(self.arrays.cache, self._only(row), self._placement)

    def page_bytes(self) -> np.ndarray:
        return self.capacity.page_bytes

    def shared_state(self, *, initial: bool = False) -> Any:
        """The first shard's, on this process's own device. No step may run meanwhile."""
        assert self._shared is not None
        leaves = self._start_shared() if initial else self._shared.to_save()
        outline = shared_outline(self.compiler.blueprint.target, self.compiler.blueprint.drafter)
        first_shard = [jnp.array(x[0]) for x in hosts.to_host(leaves)]
        return jax.tree.unflatten(jax.tree.structure(outline), first_shard)

    def _start_shared(self) -> list[Array]:
        return self.compiler.start_shared(self._weights)

    def _run(self, program: Compiled, arrays: Arrays, *arguments: Any) -> tuple[Any, ...]:
        """Dispatches a program, and keeps the shared state among its results."""
        if self._shared is None:
            return program(self._weights, arrays, *arguments)
        arrays = arrays._replace(shared=self._shared.current())
        with interrupt_deferred():  # from the call until `keep`, nothing else holds the state
            arrays, *results = program(self._weights, arrays, *arguments)
            self._shared.keep(arrays.shared)
        return arrays._replace(shared=[]), *results

    @property
    def _gains_from_plain_rounds(self) -> bool:
        """On a CPU, XLA's operations run over the empty places of an elastic pass too, which costs a small model 8%."""
        is_elastic_cpu = is_elastic(self._placement) and self._placement.backend.is_native
        return self.limits.scheduled and self.limits.alone and is_elastic_cpu

    def _plain_program(self) -> Compiled | None:
        """None until it has compiled, which begins once the drafter has been off for long enough."""
        if not self._gains_from_plain_rounds or self._undrafted_seconds < WORTH_COMPILING_SECONDS:
            return None
        future = self.compiler.start_plain(self._sizes)
        return future.result() if future.done() and future.exception() is None else None

    def _dispatch_rounds(
        self,
        program: Compiled,
        sequences: abc.Sequence[Sequence],
        rounds: int,
        min_active: int,
        schedule: Schedule | None,
        scheduler: list[Array],
    ) -> tuple[Future[Fetched], list[Array]]:
        began = time.perf_counter()
        inputs = rounds_inputs(self._sizes, self.limits, sequences, rounds, min_active, schedule)
        message = self._upload(self._messages.to_rounds, inputs)
        assert self.arrays is not None
        self.arrays, reply, scheduler = self._run(program, self.arrays, message, scheduler)
        guided = GuidedRows({sequence.row: sequence for sequence in sequences})
        return self._fetcher.submit(partial(self._fetch, reply, began, guided)), scheduler

    def _outcome(
        self, fetched: Future[Fetched], messages: Messages, turn: Turn | None = None, was_plain: bool = False
    ) -> Outcome:
        words, seconds, guided = fetched.result()
        seconds = self._agreed(seconds)
        progress, reports = messages.from_rounds.unpack_on_host(words)
        guided.end_failed(progress)
        if turn is None:
            return Outcome(progress, seconds)
        report = jax.tree.map(lambda of_each_shard: of_each_shard[0], reports)
        if turn.is_idle:
            self._undrafted_seconds += seconds
        # The curve is that of the other program.
        drafting_share = self.schedules.learn(turn, report, None if was_plain else seconds)
        return Outcome(progress, seconds, seconds * drafting_share)

    def _restore_state(self, row: int, state: RecurrentState) -> None:
        assert self.arrays is not None
        self.arrays = self.arrays._replace(cache=_with_row(self.arrays.cache, self._only(row), state, self._placement))

    def _only(self, row: int) -> Array:
        return self._by_row(np.arange(self._sizes.rows) == row)

    def _by_row(self, tree: Any) -> Any:
        return hosts.to_devices(tree, self._placement.sharding(("rows",)))

    def _upload(self, layout: Message, inputs: Any) -> Array:
        return self._by_row(layout.pack_on_host(inputs))

    def _fetch(self, reply: Array, began: float, guided: GuidedRows) -> Fetched:
        if guided:  # its guides must live until the last device has stopped asking them, even if nobody reads the step
            reply.block_until_ready()
        words = np.asarray(reply.addressable_data(0))
        now = time.perf_counter()
        seconds = now - max(began, self._idle_since)  # it could not start before the last had ended
        self._idle_since = now
        return Fetched(words, seconds, guided)

    def _agreed(self, seconds: float) -> float:
        return float(hosts.agree(np.float32(seconds)))


@partial(jax.jit, static_argnames="placement")
def _copied_row(arrays: list[Array], chosen: Bool[Array, " rows"], placement: Placement) -> list[Array]:
    """Each device keeps its own share. On the other shards of the rows, that is of no use."""

    def on_device(arrays: list[Array], chosen: Array) -> list[Array]:
        return [array[chosen.argmax(), None] for array in arrays]

    return shard_map(on_device, placement.mesh, placement.spec(("rows",)), POOLS)(arrays, chosen)


@partial(jax.jit, static_argnames="placement", donate_argnames="arrays")
def _with_row(arrays: list[Array], chosen: Bool[Array, " rows"], copies: Any, placement: Placement) -> list[Array]:
    def on_device(arrays: list[Array], chosen: Array, copies: list[Array]) -> list[Array]:
        row = jnp.where(chosen.any(), chosen.argmax(), len(chosen))
        return [array.at[row].set(copy[0], mode="drop") for array, copy in zip(arrays, copies, strict=True)]

    by_row = placement.spec(("rows",))
    return shard_map(on_device, placement.mesh, (by_row, by_row, POOLS), by_row)(arrays, chosen, copies)
