"""The programs of each shape, compiled once: while the caller waits, or beside a run that makes do with others."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import jax

from jspec import host_memory
from jspec.decoding import programs
from jspec.decoding.jobs import Shape


class Compiled:
    def __init__(self, lower: Callable[[Shape, str], jax.stages.Lowered]) -> None:
        self._lower = lower
        self._programs: dict[tuple[Shape, str], jax.stages.Compiled] = {}
        self._begun: dict[Shape, Future] = {}
        self._one_at_a_time = threading.Lock()

    def has(self, shape: Shape, names: Sequence[str] = programs.NAMES) -> bool:
        return all((shape, name) in self._programs for name in names)

    def shapes(self) -> list[Shape]:
        """Those that can run at once."""
        return [shape for shape, name in list(self._programs) if name == "advance" and self.has(shape)]

    def get(self, shape: Shape, names: Sequence[str] = programs.NAMES) -> tuple[jax.stages.Compiled, ...]:
        if not self.has(shape, names):
            with self._one_at_a_time:
                self._compile(shape, [name for name in reversed(names) if (shape, name) not in self._programs])
        return tuple(self._programs[shape, name] for name in names)

    def begin(self, shape: Shape) -> Future:
        """If this fails, `get` will try again, and raise the error to someone who is listening."""
        if shape not in self._begun:
            pool = ThreadPoolExecutor(1)
            self._begun[shape] = pool.submit(self.get, shape)
            pool.shutdown(wait=False)
        return self._begun[shape]

    def _compile(self, shape: Shape, names: Sequence[str]) -> None:
        """The largest first, so that the others are traced while it compiles."""
        pool = ThreadPoolExecutor()
        with ExitStack() as leaving:
            leaving.callback(pool.shutdown, wait=False)  # Ctrl-C should not have to wait for the compiler
            started = {name: pool.submit(programs.compile_within_memory, self._lower(shape, name)) for name in names}
            self._programs |= {(shape, name): future.result() for name, future in started.items()}
        host_memory.release()
