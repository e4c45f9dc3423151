"""Finds a peer's best setting, with as few of its processes as that takes."""

import contextlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from contenders import Contender, Workload, speed
from peers import Peer, Room, Run, Setting

from pallas_kernels.timing import take_turns

Launch = tuple[tuple[str, ...], Room]  # all that distinguishes two processes of one peer


class PeerProcesses:
    """The running processes of one peer. Each holds a copy of the model, so it is reused, and ended when idle."""

    def __init__(self, name: str, peer: Peer) -> None:
        self.name = name
        self.peer = peer
        self._runs: dict[Launch, Run] = {}
        self._exits: dict[Launch, contextlib.ExitStack] = {}

    def contenders(self, settings: Mapping[str, Setting], room: Room, rehearsal: Workload) -> dict[str, Contender]:
        """Starts what these settings need, and warms up each process once."""
        contenders: dict[str, Contender] = {}
        warm = set()
        for name, setting in settings.items():
            launch = (setting.flags, room)
            if launch not in self._runs:
                self._exits[launch] = contextlib.ExitStack()
                self._runs[launch] = self._exits[launch].enter_context(self.peer.start(setting.flags, room))
            contenders[name] = partial(self._runs[launch], setting.request)
            if launch not in warm:
                contenders[name](rehearsal)
                warm.add(launch)
        return contenders

    def keep_only(self, settings: Iterable[Setting], room: Room) -> None:
        needed = {(setting.flags, room) for setting in settings}
        for launch in self._exits.keys() - needed:
            self._runs.pop(launch, None)
            self._exits.pop(launch).close()

    def close(self) -> None:
        for stack in self._exits.values():
            stack.close()


def best_setting(
    processes: PeerProcesses,
    candidates: Mapping[str, Setting],
    room: Room,
    rehearsal: Workload,
    workloads: Sequence[Workload],
) -> str:
    """Returns the fastest candidate's name, and keeps its process unless that remembers the trial's answers.

    Those that share a process take turns.
    """
    groups: dict[tuple[str, ...], dict[str, Setting]] = {}
    for name, setting in candidates.items():
        groups.setdefault(setting.flags, {})[name] = setting

    speeds: dict[str, float] = {}
    for group in groups.values():
        contenders = processes.contenders(group, room, rehearsal)
        laps = take_turns({name: map(contender, workloads) for name, contender in contenders.items()})
        for name, timings in laps.items():
            speeds[name] = speed(timings)
            print(f"  {processes.name}, {name}: {speeds[name]:.1f} tokens/s in its trial", file=sys.stderr)
        best = max(speeds, key=speeds.__getitem__)
        untried = [setting for name, setting in candidates.items() if name not in speeds]
        processes.keep_only([candidates[best], *untried], room)
    if processes.peer.remembers:
        processes.keep_only([], room)
    return best
