"""Shows that slow steps are under way: on a terminal or in a notebook, and never in a log or a pipe."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_SHOWING = threading.Lock()


def is_watched() -> bool:
    console = Console(stderr=True)
    return console.is_terminal or (console.is_jupyter and find_spec("ipywidgets") is not None)  # rich draws with those


@contextlib.contextmanager
def step(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function to call once for each of the `total` parts."""
    with bar(description, total) as update:
        yield lambda: update(advance=1)


@contextlib.contextmanager
def bar(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields rich's `update` for it. A bar inside another is not shown."""
    if not is_watched() or not _SHOWING.acquire(blocking=False):
        yield lambda **_: None
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    try:
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            yield functools.partial(progress.update, progress.add_task(description, total=total))
    finally:
        _SHOWING.release()
