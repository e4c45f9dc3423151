"""The host's side of decoding: keeps the rows full, and reports each prompt's tokens as they come."""

import dataclasses
import hashlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jspec import disk_cache, host_memory
from jspec.decoding import capacity, costs, programs
from jspec.decoding.drafter import Drafter
from jspec.decoding.jobs import IDLE, Job, Shape, bucket, read
from jspec.decoding.prefill import chunk_size, spare_slots
from jspec.decoding.scheduler import Costs, Ladder, Scheduler
from jspec.decoding.state import State
from jspec.models.transformer import Transformer
from jspec.parallel import hosts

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
        self.last_run: tuple[Shape, Job] | None = None  # its shape, and a prompt like its first
        self._announce = announce
        self._compiled: dict[tuple[Shape, str], jax.stages.Compiled] = {}
        self._fingerprints: dict[Shape, str] = {}
        self.schedulers: dict[tuple, Scheduler] = {}  # what one run has learned serves the next
        self.row_bytes = cache(partial(capacity.row_bytes, target, drafter))

    def shape(self, jobs: Sequence[Job], batch_size: int) -> Shape:
        each = -(-len(jobs) // self.shards)
        return Shape(
            rows=min(-(-batch_size // self.shards), each if each <= EXACT_ROWS else bucket(each, 1)) * self.shards,
            slots=bucket(max(job.max_length for job in jobs), SMALLEST_BUCKET) + spare_slots(self.target, self.drafter),
            stops=bucket(max(len(job.stop_tokens) for job in jobs), 16),
        )

    def fitting_shape(self, jobs: Sequence[Job], batch_size: int, may_shrink: bool) -> Shape:
        """Refuses what the free memory cannot hold."""
        shape, tokens = self.shape(jobs, batch_size), max(job.max_length for job in jobs)
        rows = capacity.fit_rows(shape.rows, self.row_bytes(shape.slots), self.target.placement, tokens, may_shrink)
        return dataclasses.replace(shape, rows=rows)

    def ladder(self, shape: Shape) -> Ladder:
        return Ladder.of(shape.rows // self.shards, self.drafter.nodes, self.target.placement)

    def lower(self, shape: Shape, name: str) -> jax.stages.Lowered:
        """Abstract weights will do."""
        return programs.lower(name, self.models, shape, self.verifier, self._blank(shape))

    def compile(self, shape: Shape, names: Sequence[str] = programs.NAMES) -> tuple[jax.stages.Compiled, ...]:
        if missing := [name for name in reversed(names) if (shape, name) not in self._compiled]:
            began, started = time.perf_counter(), {}
            # The largest first, so that the others are traced while it compiles.
            pool = ThreadPoolExecutor()
            with self._announce("Compiling"), ExitStack() as leaving:
                leaving.callback(pool.shutdown, wait=False)  # Ctrl-C should not have to wait for the compiler
                for name in missing:
                    lowered = self.lower(shape, name)
                    started[shape, name] = pool.submit(programs.compile_within_memory, lowered)
                    if name == "advance" and self.scheduled:
                        self._fingerprints[shape] = hashlib.sha256(lowered.as_text().encode()).hexdigest()
                self._compiled |= {key: future.result() for key, future in started.items()}
            host_memory.release()
            self.seconds["compile"] += time.perf_counter() - began
        return tuple(self._compiled[shape, name] for name in names)

    def costs(self, shape: Shape, like: Job) -> Costs:
        """The cost curve of this loop on this device, for rows that sample as `like` does."""
        self.compile(shape, ["advance"])

        def measure() -> Costs:
            with self._announce("Timing this device"):
                sizes = shape, self.ladder(shape), self.drafter.draft_tokens, like, self.target.config.vocab
                return costs.measure(partial(self.allocate, shape), partial(self.advance, shape), *sizes)

        if jax.process_count() > 1:  # all must measure together, whatever each has stored
            return measure()
        device = self.target.placement.device.device_kind
        key = f"costs of {self._fingerprints[shape]} on {device}, sampling {costs.kind_of_sampling(like)}"
        return Costs(*disk_cache.measured(key, measure))

    def warm_up(self, shape: Shape, like: Job) -> Scheduler | None:
        """Compiles and measures whatever a run still needs. Both count as compiling."""
        self.compile(shape)
        key, began = (shape, costs.kind_of_sampling(like)), time.perf_counter()
        if self.scheduled and key not in self.schedulers:
            self.schedulers[key] = Scheduler.start(self.ladder(shape), self.costs(shape, like))
            self.seconds["compile"] += time.perf_counter() - began
        return self.schedulers.get(key)

    def run(
        self, jobs: Sequence[Job], batch_size: int, report_seconds: float, repeatable: bool = False
    ) -> Iterator[list[int]]:
        """Decodes the jobs, and about every `report_seconds` yields the indices of those that have advanced.

        The state lives in this generator alone, so abandoning it leaves the engine usable. A `repeatable` run verifies
        whole drafts, so that nothing depends on a clock.
        """
        shape, began = self.shape(jobs, batch_size), time.perf_counter()
        scheduler, key = self.warm_up(shape, jobs[0]), (shape, costs.kind_of_sampling(jobs[0]))
        if scheduler is not None and repeatable:
            scheduler = scheduler.pin(self.drafter.draft_tokens, len(scheduler.ladder.sizes) - 1)
        compile_seconds = time.perf_counter() - began

        self.last_run = shape, Job([0], 0, jobs[0].sampling, coupled=jobs[0].coupled)

        state = self.allocate(shape, [IDLE] * shape.rows)
        waiting = deque(range(len(jobs)))
        running: dict[int, int] = {}  # row to job
        rounds = 1
        while waiting or running:
            began = time.perf_counter()
            if admitted := self._assign(waiting, running, shape.rows):
                state = self._admit(shape, state, {row: jobs[running[row]] for row in admitted})
                advanced, seconds = admitted, time.perf_counter() - began
                self.seconds["prefill"] += seconds
                for row in advanced:
                    jobs[running[row]].compile_seconds = compile_seconds
                    jobs[running[row]].prefill_seconds = seconds
            else:
                cancelled = np.array([row not in running for row in range(shape.rows)])
                # While prompts wait, the loop returns as soon as a row is free.
                min_active = len(running) if waiting else 1
                state, scheduler = self.advance(shape, state, scheduler, rounds, min_active, cancelled)
                if scheduler is not None:
                    self.seconds["draft"] += float(np.asarray(scheduler.drafting_seconds))
                    self.schedulers[key] = scheduler.pin()
                advanced, seconds = list(running), time.perf_counter() - began
                self.seconds["decode"] += seconds
                for row in advanced:
                    jobs[running[row]].decode_seconds += seconds
            current = {row: jobs[running[row]] for row in advanced}
            self.tokens -= sum(len(job.tokens) for job in current.values())
            ran = read(state, current)
            self.rounds += ran
            self.tokens += sum(len(job.tokens) for job in current.values())
            if ran:  # the loop may have returned early, so its limit says nothing of its pace
                rounds = int(hosts.agree(np.clip(ran * report_seconds / seconds, 1, min(2 * rounds, 1024))))
            yield [running[row] for row in advanced]
            running = {row: index for row, index in running.items() if not jobs[index].done}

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
        return costs.unmeasured(self.ladder(shape), self.drafter.draft_tokens) if self.scheduled else None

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
