"""The host's side of decoding: keeps the rows full, and reports each prompt's tokens as they come."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jspec import host_memory
from jspec.decoding import programs
from jspec.decoding.context import Context
from jspec.decoding.drafter import Drafter
from jspec.decoding.prefill import spare_slots
from jspec.decoding.sampling import Sampling
from jspec.decoding.state import Request, State
from jspec.models.transformer import Transformer
from jspec.parallel import hosts

SMALLEST_BUCKET = 256


class DoesNotFit(ValueError):
    """The compiler found that a program needs more memory than a device has."""


@dataclass
class Job:
    """One prompt, and what has become of it. Set `done` between two reports to end it early."""

    prompt: Sequence[int]
    max_length: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: Sequence[int] = ()
    key: Sequence[int] = (0, 0)
    coupled: bool = False

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    done: bool = False
    stopped: bool = False
    target_nan: bool = False
    drafter_nan: bool = False
    expert_load: list[list[int]] | None = None
    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


IDLE = Job(prompt=[0], max_length=0)


def bucket(size: int, smallest: int) -> int:
    """The next power of two, so that few sizes are ever compiled."""
    return max(smallest, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class Shape:
    """All that a compilation depends on, beside the models."""

    rows: int
    slots: int
    stops: int

    def request(self, jobs: Sequence[Job]) -> Request:
        def padded(lists: list[Sequence[int]], width: int, fill: int) -> np.ndarray:
            return np.array([[*values, *[fill] * (width - len(values))] for values in lists], np.int32)

        def column(name: str) -> np.ndarray:
            return np.array([getattr(job.sampling, name) for job in jobs], np.int32 if name == "top_k" else np.float32)

        lengths = np.array([len(job.prompt) for job in jobs], np.int32)
        context: Any = {
            "tokens": padded([job.prompt for job in jobs], self.slots, 0),
            "lengths": lengths,
            "prompt_lengths": lengths,
            "sampling": Sampling(**{name: column(name) for name in vars(Sampling())}),
            "keys": np.array([job.key for job in jobs], np.uint32),
            "coupled": np.array([job.coupled for job in jobs]),
        }
        limits: Any = np.array([job.max_length for job in jobs], np.int32)
        stops: Any = padded([job.stop_tokens for job in jobs], self.stops, -1)
        return Request(Context(**context), limits, stops)


class Engine:
    def __init__(
        self,
        target: Transformer,
        drafter: Drafter,
        verifier: str,
        announce: Callable[[str], AbstractContextManager] = nullcontext,
    ) -> None:
        self.target, self.drafter, self.verifier = target, drafter, verifier
        self.models = programs.Models(target, drafter)
        self.shards = target.placement.row_shards
        self.seconds: dict[str, float] = defaultdict(float)  # "compile", "prefill" and "decode", over all runs
        self._announce = announce
        self._compiled: dict[Shape, tuple[jax.stages.Compiled, ...]] = {}

    def shape(self, jobs: Sequence[Job], batch_size: int) -> Shape:
        return Shape(
            rows=-(-min(batch_size, len(jobs)) // self.shards) * self.shards,
            slots=bucket(max(job.max_length for job in jobs), SMALLEST_BUCKET) + spare_slots(self.target, self.drafter),
            stops=bucket(max(len(job.stop_tokens) for job in jobs), 16),
        )

    def lower(self, shape: Shape) -> tuple[jax.stages.Lowered, ...]:
        """The programs that allocate, admit and advance. Abstract weights will do."""
        mesh, by_row = self.target.placement.mesh, self.target.placement.spec(("rows",))

        def placed(x: Any, spec: PartitionSpec = by_row) -> Any:
            return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(mesh, spec)), x)

        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # tells Pallas which GPU it is compiling for
            allocate = programs.allocate.lower(self.models, placed(shape.request([IDLE] * shape.rows)))
            state = jax.tree.map(placed, allocate.out_info, allocate.out_info.specs())
            request, rows = placed((shape.request([IDLE] * self.shards), np.zeros(self.shards, np.int32)))
            admit = programs.admit.lower(self.models, state, request, rows)
            cancelled, count = placed(np.zeros(shape.rows, bool)), np.int32(0)
            advance = programs.advance.lower(self.models, state, cancelled, count, count, self.verifier)
        return allocate, admit, advance

    def compile(self, shape: Shape) -> tuple[jax.stages.Compiled, ...]:
        if shape not in self._compiled:
            began = time.perf_counter()
            # Where the weights share the host's memory with the compiler: one at a time, and the largest first.
            workers = 1 if self.target.placement.device.platform == "cpu" else None
            with self._announce("Compiling"), ThreadPoolExecutor(workers) as pool:
                self._compiled[shape] = tuple(pool.map(_compile, self.lower(shape)[::-1]))[::-1]
            host_memory.release()
            self.seconds["compile"] += time.perf_counter() - began
        return self._compiled[shape]

    def run(self, jobs: Sequence[Job], batch_size: int, report_seconds: float) -> Iterator[list[int]]:
        """Decodes the jobs, and about every `report_seconds` yields the indices of those that have advanced.

        The state lives in this generator alone, so abandoning it leaves the engine as it was.
        """
        shape, began = self.shape(jobs, batch_size), time.perf_counter()
        allocate, admit, advance = self.compile(shape)
        compile_seconds = time.perf_counter() - began

        state = allocate(self.models, self._by_row(shape.request([IDLE] * shape.rows)))
        waiting = deque(range(len(jobs)))
        running: dict[int, int] = {}  # row to job
        rounds = 1
        while waiting or running:
            began = time.perf_counter()
            if admitted := self._assign(waiting, running, shape.rows):
                per_shard = shape.rows // self.shards
                rows = [admitted.get(shard) for shard in range(self.shards)]
                request = shape.request([IDLE if row is None else jobs[running[row]] for row in rows])
                local_rows = np.array([-1 if row is None else row % per_shard for row in rows], np.int32)
                state = jax.block_until_ready(admit(self.models, state, *self._by_row((request, local_rows))))
                advanced, seconds = list(admitted.values()), time.perf_counter() - began
                self.seconds["prefill"] += seconds
                for row in advanced:
                    jobs[running[row]].compile_seconds = compile_seconds
                    jobs[running[row]].prefill_seconds = seconds
            else:
                cancelled = np.array([row not in running for row in range(shape.rows)])
                # While prompts wait, the loop returns as soon as a row is free.
                limits = np.int32(rounds), np.int32(len(running) if waiting else 1)
                state = jax.block_until_ready(advance(self.models, state, self._by_row(cancelled), *limits))
                advanced, seconds = list(running), time.perf_counter() - began
                self.seconds["decode"] += seconds
                for row in advanced:
                    jobs[running[row]].decode_seconds += seconds
                rounds = int(hosts.agree(np.clip(rounds * report_seconds / seconds, 1, min(2 * rounds, 1024))))
            _read(state, {row: jobs[running[row]] for row in advanced})
            yield [running[row] for row in advanced]
            running = {row: index for row, index in running.items() if not jobs[index].done}

    def _by_row(self, tree: Any) -> Any:
        return hosts.to_devices(tree, self.target.placement.sharding(("rows",)))

    def _assign(self, waiting: deque[int], running: dict[int, int], rows: int) -> dict[int, int]:
        """Gives waiting jobs free rows, at most one on each shard. Returns the row of each such shard."""
        admitted: dict[int, int] = {}
        for row in range(rows):
            shard = row * self.shards // rows
            if waiting and row not in running and shard not in admitted:
                running[row], admitted[shard] = waiting.popleft(), row
        return admitted


def _compile(program: jax.stages.Lowered) -> jax.stages.Compiled:
    host_memory.release()
    try:
        return program.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise DoesNotFit(
            "the loop does not fit in the device's memory: lower batch_size or the length, or use a mesh that splits "
            f"the model further. The compiler says: {str(error).splitlines()[0]}"
        ) from error


def _read(state: State, jobs: dict[int, Job]) -> None:
    tokens, lengths, record = hosts.to_host((state.context.tokens, state.context.lengths, state.record))
    for row, job in jobs.items():
        new = slice(len(job.prompt) + len(job.tokens), lengths[row])
        job.tokens += tokens[row, new].tolist()
        job.logprobs += record.logprobs[row, new].tolist()
        job.accepted += record.accepted[row, len(job.accepted) : record.rounds[row]].tolist()
        job.done, job.stopped = bool(record.done[row]), bool(record.stopped[row])
        job.target_nan, job.drafter_nan = bool(record.target_nan[row]), bool(record.drafter_nan[row])
        if record.expert_load is not None:
            job.expert_load = record.expert_load[row].tolist()
