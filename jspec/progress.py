"""Shows that slow steps are under way: on a terminal or in a notebook, and never in a log or a pipe."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def is_watched() -> bool:
    console = Console(stderr=True)
    return console.is_terminal or console.is_jupyter


@contextlib.contextmanager
def step(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function to call once for each of the `total` parts."""
    if not is_watched():
        yield lambda: None
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(description, total=total)
        yield lambda: progress.advance(task)
