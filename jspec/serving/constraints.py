"""Which constraints' automata are on the devices."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from jspec.decoding.automata import FREE, Automata
from jspec.parallel import hosts
from jspec.parallel.mesh import Placement
from jspec.serving.jobs import Job, Tables, bucket
from jspec.text.constraints import Automaton

MOST_AT_ONCE = 4  # a job with yet another waits for a place
SMALLEST = 1024  # states and classes, so that most constraints share their programs


def tables_for(jobs: Iterable[Job]) -> Tables:
    if not (each := {job.automaton for job in jobs if job.automaton is not None}):
        return Tables()
    states, classes, vocab = np.max([(*x.moves.shape, len(x.classes)) for x in each], axis=0).tolist()
    return Tables(min(bucket(len(each), 1), MOST_AT_ONCE), bucket(states, SMALLEST), bucket(classes, SMALLEST), vocab)


def stacked(tables: Tables, each: Iterable[Automaton] = ()) -> Automata | None:
    if not tables.automata:
        return None
    classes: Any = np.zeros((tables.automata, tables.vocab), np.int32)
    moves: Any = np.full(tables[:3], -1, np.int16)
    forced: Any = np.full(tables[:2], -1, np.int32)
    for place, automaton in enumerate(each):
        height, width = automaton.moves.shape
        classes[place], moves[place, :height, :width] = automaton.classes, automaton.moves
        forced[place, :height] = automaton.forced
    return Automata(classes, moves, forced)


class Constraints:
    def __init__(self, tables: Tables, placement: Placement) -> None:
        self._tables, self._everywhere = tables, placement.sharding(())
        self._each: list[Automaton] = []
        self.automata = hosts.to_devices(stacked(tables), self._everywhere)

    def admit(self, job: Job, running: Collection[Job]) -> bool:
        """Finds its automaton a place, unless all are in use, and notes its state there."""
        if (automaton := job.automaton) is None:
            job.state = FREE
            return True
        if automaton not in self._each:
            used = {self._each.index(other.automaton) for other in running if other.automaton is not None}
            if len(used) == self._tables.automata:
                return False
            place = min(set(range(self._tables.automata)) - used)
            self._each[place : place + 1] = [automaton]
            self.automata = hosts.to_devices(stacked(self._tables, self._each), self._everywhere)
        job.state = self._each.index(automaton) * self._tables.states + automaton.after(job.tokens)
        return True
