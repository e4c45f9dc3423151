"""The host's side of decoding: keeps the rows full, and reports each prompt's tokens as they come."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jspec.decoding.drafter import Drafter
from jspec.decoding.ladder import Ladder
from jspec.decoding.prefill import chunk_size, spare_slots
from jspec.decoding.scheduler import Scheduler
from jspec.decoding.state import State
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.runtime import host_memory
from jspec.serving import capacity, costs, programs
from jspec.serving.compiled import Compiled
from jspec.serving.costs import CostCurve
from jspec.serving.jobs import IDLE, Job, Shape, bucket, read
from pallas_kernels.backend import round_up

SMALLEST_BUCKET = 256
EXACT_ROWS = 16  # on each shard; more are rounded up, so that few sizes are compiled
QUEUED_CHUNKS = 8  # of a prompt, so that an accelerator does not wait for the host


class Engine:
    def __init__(
        self,
        target: Transformer,
        drafter: Drafter,
        verifier: str,
        announce: Callable[[str], AbstractContextManager] = nullcontext,
        scheduled: bool = False,
    ) -> None:
        self.target, self.drafter, self.verifier, self.scheduled = target, drafter, verifier, scheduled
        self.models = programs.Models(target, drafter)
        self.shards = target.placement.row_shards
        # Over all runs: "compile", "prefill", "decode", and the part of that which the scheduler puts down to "draft".
        self.seconds: dict[str, float] = defaultdict(float)
        self.tokens = self.rounds = 0  # over all runs
        self.last_run: tuple[Shape, Job] | None = None  # its shape, and a prompt like its first, with its longest limit
        self._announce = announce
        self._compiled = Compiled(self.lower, programs.compiler_options(target.placement))
        self._curves: dict[tuple, CostCurve] = {}
        self.schedulers: dict[tuple, Scheduler] = {}  # what one run has learned serves the next
        self.row_bytes = cache(partial(capacity.row_bytes, target, drafter))

    def shape(self, jobs: Sequence[Job], batch_size: int) -> Shape:
        each, native = -(-len(jobs) // self.shards), self.target.placement.backend.is_native
        each = min(-(-batch_size // self.shards), each if each <= EXACT_ROWS and not native else bucket(each, 1))
        slots = self.needed_slots(jobs)
        if native:
            limits = self.target.config.max_positions, spare_slots(self.target, self.drafter)
            slots = capacity.roomy_slots(self.row_bytes, each * self.target.placement.mesh.size, slots, *limits)
        stops, biases = max(len(job.stop_tokens) for job in jobs), max(len(job.biases) for job in jobs)
        return Shape(each * self.shards, slots, bucket(stops, 16), biases and bucket(biases, 16))

    def fitting_shape(self, jobs: Sequence[Job], batch_size: int, may_shrink: bool) -> Shape:
        """Refuses what the free memory cannot hold."""
        placement, tokens = self.target.placement, max(job.max_length for job in jobs)
        wanted, slots = self.shape(jobs, batch_size).rows, self.needed_slots(jobs)
        each = self.row_bytes(slots)
        if placement.backend.is_native:  # the caches of rows that stay empty take no memory, but the rest of them does
            used = min(wanted, round_up(len(jobs), self.shards))
            wanted, each = used, each + (wanted - used) * self.row_bytes(slots, False) // used
        rows = capacity.fit_rows(wanted, each, placement, tokens, may_shrink)
        return self.shape(jobs, batch_size if rows == wanted else rows)

    def needed_slots(self, jobs: Sequence[Job]) -> int:
        return bucket(max(job.max_length for job in jobs), SMALLEST_BUCKET) + spare_slots(self.target, self.drafter)

    def ladder(self, shape: Shape) -> Ladder:
        whole = self.verifier in ("block", "token")  # a repeatable run needs that
        return Ladder.of(shape.rows // self.shards, self.drafter.nodes, self.target.placement, whole)

    def lower(self, shape: Shape, name: str) -> jax.stages.Lowered:
        """Abstract weights will do."""
        return programs.lower(name, self.models, shape, self.verifier, self._blank(shape))

    def compile(
        self, shape: Shape, names: Sequence[str] = programs.NAMES, then: Sequence[str] = ()
    ) -> tuple[jax.stages.Compiled, ...]:
        """Waits for `names`. `then` are begun too."""
        if not self._compiled.has(shape, names):
            began = time.perf_counter()
            with self._announce("Compiling"):
                self._compiled.start(shape, [*names, *then])
                self._compiled.get(shape, names)
            host_memory.release()
            self.seconds["compile"] += time.perf_counter() - began
        return self._compiled.get(shape, names)

    def curve(self, shape: Shape, like: Job) -> CostCurve:
        """The costs of this loop on this device, for rows that sample as `like` does."""
        placement, ladder, key = self.target.placement, self.ladder(shape), (shape.rows, costs.kind_of_sampling(like))
        if key not in self._curves:
            weights = [(np.shape(x), str(getattr(x, "dtype", ""))) for x in jax.tree.leaves(self.models)]
            what = key, ladder, type(self.drafter).__name__, placement.mesh.shape, placement.backend, weights
            # Several processes must agree, whatever each has stored.
            name = f"costs on {placement.device.device_kind} of {what}" if jax.process_count() == 1 else None
            prior = hosts.agree(costs.roofline(self.target, self.drafter, ladder).astype(np.float32)).astype(float)
            warm_up = placement.device.platform != "cpu"
            self._curves[key] = CostCurve(ladder, self.drafter.draft_tokens, prior, warm_up, name)
        return self._curves[key]

    def run(
        self, jobs: Sequence[Job], batch_size: int, report_seconds: float, repeatable: bool = False
    ) -> Iterator[list[int]]:
        """Decodes the jobs, and about every `report_seconds` yields the indices of those that have advanced.

        The state lives in this generator alone, so abandoning it leaves the engine usable. A `repeatable` run verifies
        whole drafts, so that nothing depends on a clock.
        """
        shape, waiting = self.shape(jobs, batch_size), deque(range(len(jobs)))
        run = partial(self._run, jobs, waiting, report_seconds, repeatable)
        if not repeatable and (spare := self._spare_shape(shape, jobs, batch_size)) is not None:
            compiling = self._compiled.in_background(shape)
            yield from run(spare, lambda: not compiling.done())
        if waiting:
            yield from run(shape, lambda: True)

    def _spare_shape(self, wanted: Shape, jobs: Sequence[Job], batch_size: int) -> Shape | None:
        """Another that is compiled, and can start at once. Only the native kernels give the same logits in any."""
        if self._compiled.has(wanted) or not self.target.placement.backend.is_native or jax.process_count() > 1:
            return None
        slots = self.needed_slots(jobs)
        able = [x for x in self._compiled.shapes() if x.slots >= slots and x.stops >= wanted.stops]
        able = [x for x in able if x.biases >= wanted.biases]
        able = [x for x in able if min(x.rows, len(jobs)) <= round_up(batch_size, self.shards)]
        return min(able, key=lambda x: (x.rows < wanted.rows, abs(x.rows - wanted.rows)), default=None)

    def _run(
        self,
        jobs: Sequence[Job],
        waiting: deque[int],
        report_seconds: float,
        repeatable: bool,
        shape: Shape,
        admitting: Callable[[], bool],
    ) -> Iterator[list[int]]:
        compiled_before, first = self.seconds["compile"], jobs[waiting[0]]
        like = Job([0], max(job.max_length for job in jobs), first.sampling, coupled=first.coupled)
        self.compile(shape, programs.NAMES[:-1], then=programs.NAMES[-1:])  # the loop compiles during the first prefill
        self.last_run = shape, like

        state = self.allocate(shape, [IDLE] * shape.rows)
        running: dict[int, int] = {}  # row to job
        rounds = 1
        while (open_to_more := bool(waiting) and admitting()) or running:
            began = time.perf_counter()
            if open_to_more and (admitted := self._assign(waiting, running, shape.rows)):
                state = self._admit(shape, state, {row: jobs[running[row]] for row in admitted})
                advanced, seconds = admitted, time.perf_counter() - began
                self.seconds["prefill"] += seconds
                for row in advanced:
                    jobs[running[row]].prefill_seconds = seconds
            else:
                self.compile(shape)
                began = time.perf_counter()
                cancelled = np.array([row not in running for row in range(shape.rows)])
                # While prompts wait, the loop returns as soon as a row is free.
                limits = rounds, len(running) if open_to_more else 1, cancelled
                if self.scheduled:
                    state = self.advance_scheduled(shape, state, like, repeatable, *limits)
                else:
                    state, _ = self.advance(shape, state, None, *limits)
                advanced, seconds = list(running), time.perf_counter() - began
                self.seconds["decode"] += seconds
                for row in advanced:
                    jobs[running[row]].decode_seconds += seconds
            current = {row: jobs[running[row]] for row in advanced}
            for job in current.values():
                job.compile_seconds = self.seconds["compile"] - compiled_before
            self.tokens -= sum(len(job.tokens) for job in current.values())
            ran = read(state, current)
            self.rounds += ran
            self.tokens += sum(len(job.tokens) for job in current.values())
            if ran:  # the loop may have returned early, so its limit says nothing of its pace
                rounds = int(hosts.agree(np.clip(ran * report_seconds / seconds, 1, min(2 * rounds, 1024))))
            if self.scheduled and not waiting and all(job.done for job in current.values()):
                self.curve(shape, like).store()
            yield [running[row] for row in advanced]
            running = {row: index for row, index in running.items() if not jobs[index].done}

    def advance_scheduled(self, shape: Shape, state: State, like: Job, whole: bool, rounds: int, *limits: Any) -> State:
        """Runs the loop by the cost curve, and corrects the curve by the time that this took."""
        curve, key = self.curve(shape, like), (shape.rows, costs.kind_of_sampling(like))
        scheduler = self.schedulers.get(key) or Scheduler.start(curve.ladder, curve.costs())
        scheduler = scheduler.replace(costs=curve.costs())
        if whole:
            scheduler = scheduler.pin(curve.depth, len(curve.ladder.sizes) - 1)
        elif curve.survey:
            scheduler, rounds = scheduler.pin(*curve.survey.pop(0)), 1
        began = time.perf_counter()
        state, after = self.advance(shape, state, scheduler, rounds, *limits)
        seconds = float(hosts.agree(np.float32(time.perf_counter() - began)))
        assert after is not None
        self.seconds["draft"] += seconds * curve.learn(jax.tree.map(np.asarray, after.tally), seconds)
        self.schedulers[key] = after.pin()
        return state

    def allocate(self, shape: Shape, jobs: Sequence[Job]) -> State:
        [program] = self.compile(shape, ["allocate"])
        return program(self.models, self._to_devices(shape.request(jobs)), self._blank(shape))

    def advance(
        self,
        shape: Shape,
        state: State,
        scheduler: Scheduler | None,
        rounds: int,
        min_active: int = 1,
        cancelled: np.ndarray | None = None,
    ) -> tuple[State, Scheduler | None]:
        [program] = self.compile(shape, ["advance"])
        by_row = self._to_devices(np.zeros(shape.rows, bool) if cancelled is None else cancelled)
        limits = np.int32(rounds), np.int32(min_active)
        return jax.block_until_ready(program(self.models, state, by_row, *limits, scheduler))

    def _admit(self, shape: Shape, state: State, jobs: dict[int, Job]) -> State:
        """Prefills these rows, at most one on each shard. A call for each chunk lets Ctrl-C in between."""
        begin, admit = self.compile(shape, ["begin", "admit"])
        prompts, rows = [IDLE] * self.shards, np.full(self.shards, -1, np.int32)
        nowhere = self._to_devices(rows.copy())
        for row, job in jobs.items():
            shard, rows[shard] = divmod(row, shape.rows // self.shards)
            prompts[shard] = job
        fresh = begin(self.models, self._to_devices(shape.request(prompts)))
        queued = 1 if self.target.placement.device.platform == "cpu" else QUEUED_CHUNKS
        for chunk in range(1, -(-max(len(job.prompt) for job in prompts) // chunk_size(self.target))):
            state, fresh = admit(self.models, state, fresh, nowhere)
            if chunk % queued == 0:
                jax.block_until_ready(fresh)
        return jax.block_until_ready(admit(self.models, state, fresh, self._to_devices(rows))[0])

    def _blank(self, shape: Shape) -> Scheduler | None:
        return Scheduler.indifferent(self.ladder(shape), self.drafter.draft_tokens) if self.scheduled else None

    def _to_devices(self, tree: Any) -> Any:
        return hosts.to_devices(tree, self.target.placement.sharding(("rows",)))

    def _assign(self, waiting: deque[int], running: dict[int, int], rows: int) -> list[int]:
        """Gives waiting jobs free rows, at most one on each shard. Returns those rows."""
        admitted: dict[int, int] = {}
        for row in range(rows):
            shard = row * self.shards // rows
            if waiting and row not in running and shard not in admitted:
                running[row], admitted[shard] = waiting.popleft(), row
        return list(admitted.values())
