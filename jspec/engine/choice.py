"""Which compiled program runs next. Nobody waits for a program that only others need."""

from collections import Counter, abc
from typing import NamedTuple

from jspec.engine.device import Device, Readiness
from jspec.engine.large_pass import must_await_large_pass, passes_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Demand, DoesNotFit, Sizes

# A program that would only be faster is compiled once another has stood in for it this long. Compiling takes the cores
# for far longer than that.
WORTH_COMPILING_SECONDS = 0.5


class Choice(NamedTuple):
    sizes: Sizes | None  # None while every sequence waits for the compiler
    failures: dict[Demand, Exception]  # of the sequences that no program can serve
    overtaking: bool = True  # False if the sequences must take turns, since no one program serves them all


class Chooser:
    def __init__(self, device: Device, when_changed: abc.Callable[[], None]) -> None:
        """`when_changed` is called, from any thread, when there may be a better choice."""
        self._device = device
        self._when_changed = when_changed
        self._postponed: Sizes | None = None
        self._stood_in_for = Counter[Sizes]()  # seconds

    def choose(self, sequences: abc.Collection[Sequence], running: Sizes | None) -> Choice:
        """The program for all unfinished sequences, or while that is missing, one that serves some of them.

        `running` is the program in use, if any sequence has a row in it.
        """
        self._postponed = None
        demands = Counter(sequence.demand for sequence in sequences)
        everything = Demand.union(demands)
        try:
            wanted = self._device.sizes_for(everything, len(sequences))
        except DoesNotFit:
            return self._in_turns(sequences, demands, running)
        if running is not None and running.serves(everything) and running.rows >= wanted.rows:
            return Choice(running, {})

        if running is not None and wanted not in self._device.ready():
            # Those whom the running program has no place for should not wait, if a ready one has room for all.
            roomy = [sizes for sizes in self._device.ready() if sizes.serves(everything) and sizes.rows >= wanted.rows]
            if roomy and not any(sequence.repeatable for sequence in sequences):
                return Choice(_nearest(roomy, len(sequences)), {})

        stand_in = running or self._best_ready(sequences, demands, exact=True)
        is_brief = self._stood_in_for[wanted] < WORTH_COMPILING_SECONDS
        if stand_in is not None and stand_in.serves(everything) and is_brief:
            self._postponed = wanted
        else:
            self._device.prepare(wanted, self._when_changed)
            self.prepare_awaited_pass(sequences, wanted)  # now, so that they wait only once
        if wanted in self._device.ready():
            self._postponed = None
            return Choice(wanted, {})
        if self._device.failure(wanted) is not None:
            return self._in_turns(sequences, demands, running)
        return Choice(stand_in, {})

    def prepare_awaited_pass(self, sequences: abc.Iterable[Sequence], sizes: Sizes) -> bool:
        """Compiles the large pass if any sequence cannot begin without it. Returns whether such a one must wait."""
        passes = passes_of(sizes, self._device.limits)
        if not sizes.large_pass or not any(must_await_large_pass(sequence, passes) for sequence in sequences):
            return False
        return self._device.prepare_large_pass(sizes, self._when_changed) is Readiness.COMPILING

    def note_step(self, seconds: float) -> None:
        if self._postponed is None:
            return
        self._stood_in_for[self._postponed] += seconds  # type: ignore[assignment]
        if self._stood_in_for[self._postponed] >= WORTH_COMPILING_SECONDS:
            self._when_changed()

    def _in_turns(self, sequences: abc.Collection[Sequence], demands: Counter[Demand], running: Sizes | None) -> Choice:
        """No one program fits them all. Those fail whose own program does not fit either."""
        failures: dict[Demand, Exception] = {}
        is_compiling = False
        for demand, count in demands.items():
            if any(sizes.serves(demand) for sizes in self._device.ready()):
                continue
            try:
                own = self._device.sizes_for(demand, count)
            except DoesNotFit as error:
                failures[demand] = error
                continue
            self._device.prepare(own, self._when_changed)
            if (failure := self._device.failure(own)) is not None:
                failures[demand] = failure
            elif own not in self._device.ready():
                is_compiling = True
        # Nobody waits for the turn of a sequence that could not take it yet.
        sizes = running or self._best_ready(sequences, demands, exact=False)
        return Choice(sizes, failures, overtaking=is_compiling)

    def _best_ready(self, sequences: abc.Collection[Sequence], demands: Counter[Demand], exact: bool) -> Sizes | None:
        """A compiled program for the first sequence in the queue that has one.

        If it must be `exact`, a repeatable sequence takes only its own, since another would round differently.
        """
        repeatable = {sequence.demand for sequence in sequences if exact and sequence.repeatable}
        queue = sorted(sequences, key=lambda sequence: sequence.ticket)
        ready = self._device.ready()
        for demand in dict.fromkeys(sequence.demand for sequence in queue):
            usable = [sizes for sizes in ready if sizes.serves(demand)]
            if usable and demand in repeatable:
                usable = [sizes for sizes in usable if sizes == self._device.sizes_for(demand, demands[demand])]
            if usable:
                return _nearest(usable, len(sequences))
        return None


def _nearest(candidates: list[Sizes], count: int) -> Sizes:
    """The smallest that holds all the sequences, or else the largest."""
    return min(candidates, key=lambda sizes: (sizes.rows < count, abs(sizes.rows - count), sizes.top))
