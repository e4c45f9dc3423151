"""Shows that slow steps are under way: as a bar on a terminal or in a notebook.

Where stderr is a log or a pipe, one of jspec's commands prints a line now and then, and the library is silent.
"""

import contextlib
import datetime
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

LINE_SECONDS = 20.0  # between lines, however many steps there are in that time
SHORT_SECONDS = 1.0  # a step that ends sooner is never mentioned

_SHOWING = threading.Lock()


def is_watched() -> bool:
    console = Console(stderr=True)
    return console.is_terminal or (console.is_jupyter and find_spec("ipywidgets") is not None)  # rich draws with those


def is_command() -> bool:
    """Whether the program is `python -m jspec.SOMETHING`, and not one that imports the library."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec is not None and spec.name.startswith("jspec.")


@contextlib.contextmanager
def step(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function to call once for each of the `total` parts."""
    with bar(description, total) as update:
        yield lambda: update(advance=1)


@contextlib.contextmanager
def bar(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields a function that takes `advance`, `completed`, `total` and `description`, as rich's `update` does.

    A bar inside another is not shown.
    """
    watched = is_watched()
    if not (watched or is_command()) or not _SHOWING.acquire(blocking=False):
        yield lambda **_: None
        return
    show = _drawn if watched else _printed
    try:
        with show(description, total) as update:
            yield update
    finally:
        _SHOWING.release()


@contextlib.contextmanager
def _drawn(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        yield functools.partial(progress.update, progress.add_task(description, total=total))


@dataclass
class _Task:
    description: str
    total: float | None
    completed: float = 0

    def update(
        self,
        *,
        advance: float = 0,
        completed: float | None = None,
        total: float | None = None,
        description: str | None = None,
    ) -> None:
        if completed is not None:
            self.completed = completed
        if total is not None:
            self.total = total
        if description is not None:
            self.description = description
        self.completed += advance

    def __str__(self) -> str:
        if not self.total:
            return self.description
        return f"{self.description} ({min(1, self.completed / self.total):.0%})"


class _Lines:
    """One clock for the whole command, so that a series of brief steps is not silent either."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._last_line = self._began

    def follow(self, task: _Task, ended: threading.Event) -> None:
        while not ended.wait(max(SHORT_SECONDS, self._last_line + LINE_SECONDS - time.monotonic())):
            self._last_line = time.monotonic()
            elapsed = datetime.timedelta(seconds=round(self._last_line - self._began))
            with contextlib.suppress(OSError):  # a reader that has left should not end the work
                print(f"[{elapsed}] {task}", file=sys.stderr, flush=True)


_LINES = _Lines()


@contextlib.contextmanager
def _printed(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """From a thread, since a step such as compiling gives no sign until it ends."""
    task = _Task(description, total)
    ended = threading.Event()
    printer = threading.Thread(target=_LINES.follow, args=(task, ended), daemon=True)
    printer.start()
    try:
        yield task.update
    finally:
        ended.set()
        printer.join()
