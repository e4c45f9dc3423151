"""The programs of each shape. They compile in threads, and a caller waits only for those that it needs next."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jspec.serving import programs
from jspec.serving.jobs import Shape


def _in_thread(function: Callable[..., Any], *arguments: Any) -> Future:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)  # Ctrl-C should not have to wait for the compiler
    return future


class Compiled:
    def __init__(self, lower: Callable[[Shape, str], jax.stages.Lowered], options: dict[str, Any]) -> None:
        self._lower, self._options = lower, options
        self._programs: dict[tuple[Shape, str], Future[jax.stages.Compiled]] = {}
        self._tracing = threading.Lock()

    def has(self, shape: Shape, names: Sequence[str] = programs.NAMES) -> bool:
        futures = [self._programs.get((shape, name)) for name in names]
        return all(future is not None and future.done() and not future.exception() for future in futures)

    def shapes(self) -> list[Shape]:
        """Those that can run at once."""
        return [shape for shape, name in list(self._programs) if name == "advance" and self.has(shape)]

    def start(self, shape: Shape, names: Sequence[str] = programs.NAMES) -> None:
        """The largest first, so that the others are traced while it compiles. One that failed is tried again."""
        for name in reversed(names):
            if self._is_missing(shape, name):
                with self._tracing:
                    if self._is_missing(shape, name):
                        lowered = self._lower(shape, name)
                        self._programs[shape, name] = _in_thread(programs.compile_within_memory, lowered, self._options)

    def get(self, shape: Shape, names: Sequence[str] = programs.NAMES) -> tuple[jax.stages.Compiled, ...]:
        self.start(shape, names)
        return tuple(self._programs[shape, name].result() for name in names)

    def in_background(self, shape: Shape) -> Future:
        """If this fails, `get` will raise the error to someone who is listening."""
        return _in_thread(self.get, shape)

    def _is_missing(self, shape: Shape, name: str) -> bool:
        future = self._programs.get((shape, name))
        return future is None or (future.done() and future.exception() is not None)
