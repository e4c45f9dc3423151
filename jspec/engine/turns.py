"""Lets one thread at a time own the engine."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class Turns:
    """A thread that only waits for a result gives up its claim once the result has come."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._owner: int | None = None
        self._urgent = 0  # threads that go before those that would step

    @contextlib.contextmanager
    def take(self, unless: Callable[[], bool]) -> Iterator[bool]:
        """Waits for the turn, `unless` that becomes needless. Yields whether this thread has it."""
        try:
            with self.changed:
                self.changed.wait_for(lambda: (self._owner is None and not self._urgent) or unless())
                if not unless():
                    self._owner = threading.get_ident()
            yield self._owner == threading.get_ident()
        finally:
            self._give_back()

    @contextlib.contextmanager
    def take_first(self) -> Iterator[None]:
        try:
            with self.changed:
                self._urgent += 1
                try:
                    self.changed.wait_for(lambda: self._owner is None)
                    self._owner = threading.get_ident()
                finally:
                    self._urgent -= 1
            yield
        finally:
            self._give_back()

    def _give_back(self) -> None:
        with self.changed:
            if self._owner == threading.get_ident():
                self._owner = None
            self.changed.notify_all()
