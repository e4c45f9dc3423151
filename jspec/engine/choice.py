"""Which compiled program runs next. Nobody waits for a program that only others need."""

from collections import Counter, abc
from typing import NamedTuple

from jspec.engine.device import Device
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Demand, DoesNotFit, Sizes


class Choice(NamedTuple):
    sizes: Sizes | None  # None while every sequence waits for the compiler
    failures: dict[Demand, Exception]  # of the sequences that no program can serve
    overtaking: bool = True  # False if the sequences must take turns, since no one program serves them all


def choose(
    device: Device, sequences: abc.Collection[Sequence], running: Sizes | None, when_compiled: abc.Callable[[], None]
) -> Choice:
    """The program for all unfinished sequences, or while that compiles, one that serves some of them.

    `running` is the program in use, if any sequence has a row in it.
    """
    demands = Counter(sequence.demand for sequence in sequences)
    everything = Demand.union(demands)
    wanted = _request(device, everything, len(sequences), running, when_compiled)
    if wanted in device.ready():
        return Choice(wanted, {})  # type: ignore[arg-type]

    failures: dict[Demand, Exception] = {}
    has_failed = isinstance(wanted, Exception)
    if has_failed:
        for demand, count in demands.items():
            if not any(sizes.serves(demand) for sizes in device.ready()):
                own = _request(device, demand, count, None, when_compiled)
                if isinstance(own, Exception):
                    failures[demand] = own
    if running is not None:
        return Choice(running, failures, overtaking=not has_failed)

    repeatable = {sequence.demand for sequence in sequences if sequence.repeatable}
    for demand in dict.fromkeys(sequence.demand for sequence in sorted(sequences, key=lambda other: other.ticket)):
        usable = [sizes for sizes in device.ready() if sizes.serves(demand)]
        if usable and demand in repeatable and not has_failed:  # another program would round differently
            usable = [sizes for sizes in usable if sizes == device.sizes_for(demand, demands[demand])]
        if usable:
            return Choice(_nearest(usable, len(sequences)), failures, overtaking=not has_failed)
    return Choice(None, failures)


def _request(
    device: Device, demand: Demand, count: int, running: Sizes | None, when_compiled: abc.Callable[[], None]
) -> Sizes | Exception:
    """Has the program for `count` sequences compiled, and returns its sizes, or why there can be none."""
    try:
        sizes = device.sizes_for(demand, count)
    except DoesNotFit as error:
        return error
    if running is not None and running.serves(demand) and running.rows >= sizes.rows:
        return running
    device.prepare(sizes, when_compiled)
    return device.failure(sizes) or sizes


def _nearest(candidates: list[Sizes], count: int) -> Sizes:
    """The smallest that holds all the sequences, or else the largest."""
    return min(candidates, key=lambda sizes: (sizes.rows < count, abs(sizes.rows - count), sizes.top))
