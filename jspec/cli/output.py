"""A command's output: errors in writing that name their file, and signs of life where no bar can be drawn."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

REPORT_SECONDS = 30


class WriteError(OSError):
    """Its message names the file. The system's own, such as that of a full disk, does not."""


@contextlib.contextmanager
def writing_to(name: str | Path, way_out: str) -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, WriteError):
        raise
    except OSError as error:
        raise WriteError(f"could not write to {name} ({error.strerror or error}): {way_out}") from error


class NamedStdout:
    """Stands in for standard output."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._named_errors():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._named_errors():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            name = self._name()
            # Python flushes the stream once more as it closes, and would complain.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            with writing_to(name, "make room there, or redirect it elsewhere"):
                raise

    def _name(self) -> str:
        try:
            return f"standard output, {os.readlink(f'/proc/self/fd/{self._stream.fileno()}')}"
        except OSError:  # only Linux tells where it leads
            return "standard output"


@contextlib.contextmanager
def reporting(status: Callable[[], str]) -> Iterator[None]:
    """Prints the status on stderr now and then. A thread does, since compiling or one answer may take minutes."""
    ended = threading.Event()

    def report() -> None:
        with contextlib.suppress(OSError):
            while not ended.wait(REPORT_SECONDS):
                print(status(), file=sys.stderr, flush=True)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
