"""The programs of each size. They compile in threads, and a caller waits only for those that it needs next."""

import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jspec.decoding.drafter import Drafter
from jspec.decoding.ladder import Ladder
from jspec.decoding.scheduler import Scheduler
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement
from jspec.runtime import host_memory, progress
from jspec.runtime.validation import first_line
from jspec.serving import programs
from jspec.serving.capacity import DoesNotFit
from jspec.serving.jobs import Sizes

GPU_OPTIONS = {
    # What goes into CUDA graphs: XLA's own list, which this replaces, and loops and branches.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE,CONDITIONAL",
    # To merge two products of one input, XLA would copy their weights side by side in every round.
    "xla_gpu_dot_merger_threshold_mb": 0,
}


def _in_thread(function: Callable[..., Any], *arguments: Any) -> Future:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)  # Ctrl-C should not have to wait for the compiler
    return future


def compiler_options(program: jax.stages.Lowered, placement: Placement) -> dict[str, Any]:
    if placement.device.platform == "gpu":  # an option here would override the user's own flag
        return {name: value for name, value in GPU_OPTIONS.items() if name not in os.environ.get("XLA_FLAGS", "")}
    # Before 0.12, XLA widens a whole bfloat16 array on a CPU to read a part of it. Its own products need that.
    widens = placement.backend.is_native and placement.mesh.size == 1 and jax.__version_info__ < (0, 12)
    needless = widens and not re.search("(dot_general|convolution).*bf16", program.as_text())
    return {"xla_disable_hlo_passes": "float-normalization-bf16"} if needless else {}


class Compiled:
    def __init__(self, target: Transformer, drafter: Drafter, verifier: str, scheduled: bool = False) -> None:
        self.target, self.drafter, self.verifier, self.scheduled = target, drafter, verifier, scheduled
        self.models = programs.Models(target, drafter)
        self.waited = 0.0  # seconds
        self._programs: dict[tuple[Sizes, str], Future[jax.stages.Compiled]] = {}
        self._tracing = threading.Lock()

    def ladder(self, sizes: Sizes) -> Ladder:
        whole, placement = self.verifier in ("block", "token"), self.target.placement  # a repeatable job needs that
        ladder = Ladder.of(sizes.rows // placement.row_shards, self.drafter.nodes, placement, whole)
        return ladder if placement.branching else ladder._replace(depths=self.drafter.depths)

    def blank_scheduler(self, sizes: Sizes) -> Scheduler | None:
        return Scheduler.indifferent(self.ladder(sizes), self.drafter.draft_tokens) if self.scheduled else None

    def lower(self, sizes: Sizes, name: str) -> jax.stages.Lowered:
        return programs.lower(name, self.models, sizes, self.verifier, self.blank_scheduler(sizes))

    def has(self, sizes: Sizes, names: Sequence[str] = programs.NAMES) -> bool:
        futures = [self._programs.get((sizes, name)) for name in names]
        return all(future is not None and future.done() and not future.exception() for future in futures)

    def ready(self) -> list[Sizes]:
        """Those that can run at once."""
        return [sizes for sizes, name in list(self._programs) if name == "advance" and self.has(sizes)]

    def get(self, sizes: Sizes, names: Sequence[str] = programs.NAMES, then: Sequence[str] = ()) -> list[Any]:
        """Waits for `names`. `then` are begun too."""
        if not self.has(sizes, names):
            began = time.perf_counter()
            with progress.step("Compiling"):
                self._start(sizes, [*names, *then])
                for name in names:
                    self._programs[sizes, name].result()
            host_memory.release()
            self.waited += time.perf_counter() - began
        return [self._programs[sizes, name].result() for name in names]

    def in_background(self, sizes: Sizes) -> None:
        """If this fails, `get` will raise the error to someone who is listening."""
        _in_thread(self._start, sizes, programs.NAMES)

    def _start(self, sizes: Sizes, names: Sequence[str]) -> None:
        """The largest first, so that the others are traced while it compiles. One that failed is tried again."""
        for name in reversed(names):
            with self._tracing:
                future = self._programs.get((sizes, name))
                if future is None or (future.done() and future.exception() is not None):
                    self._programs[sizes, name] = _in_thread(self._compile, self.lower(sizes, name))

    def _compile(self, program: jax.stages.Lowered) -> jax.stages.Compiled:
        options = compiler_options(program, self.target.placement)
        host_memory.release()
        try:
            return program.compile(options)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise DoesNotFit(
                "the loop does not fit in the device's memory: lower batch_size or cache_tokens, or use a mesh that "
                f"splits the model further. The compiler says: {first_line(error)}"
            ) from error
