"""What other threads leave for the engine while one of them steps it."""

import threading
from collections import abc, deque

from jspec.engine.device import Limits
from jspec.engine.large_pass import most_in_a_pass
from jspec.engine.sequence import Sequence, demand_of


class Inbox:
    """New sequences, each with a ticket for its place in the queue, and cancelled ones."""

    def __init__(self, limits: Limits, lock: threading.Condition) -> None:
        self.submitted = deque[Sequence]()  # changed only under the lock
        self.news = threading.Event()  # a sequence has arrived or been cancelled, or a program has compiled
        self._limits = limits
        self._lock = lock
        self._cancelled = deque[Sequence]()
        self._serving_ticket = 0
        self._last_ticket = 0

    def submit(self, call: list[Sequence], last: bool) -> None:
        if not call:
            return
        demand = demand_of(call)
        call_tokens = most_in_a_pass(call, self._limits)
        with self._lock:
            ticket = self._last_ticket if last else self._serving_ticket
            for sequence in call:
                ticket += 1
                sequence.ticket = ticket
                sequence.demand = demand
                sequence.call_tokens = call_tokens
            self._last_ticket = max(ticket, self._last_ticket)
            self.submitted += call
        self.news.set()

    def cancel(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.cancelled = True
            self._cancelled.append(sequence)
            self.news.set()

    def end_again(self, sequences: list[Sequence]) -> None:
        """For those whose ending an interruption may have cut short."""
        self._cancelled += sequences
        self.news.set()

    def take_cancelled(self) -> list[Sequence]:
        return [self._cancelled.popleft() for _ in range(len(self._cancelled))]

    def note_served(self, sequences: abc.Iterable[Sequence]) -> None:
        """The next call's tickets follow theirs."""
        self._serving_ticket = max([self._serving_ticket, *(sequence.ticket for sequence in sequences)])
