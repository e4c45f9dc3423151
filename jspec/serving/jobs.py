"""Prompts as the host keeps them, and their way to the device and back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jspec.decoding.context import Context
from jspec.decoding.sampling import Bias, Sampling
from jspec.decoding.state import Request, State
from jspec.parallel import hosts


@dataclass(slots=True)
class Job:
    """One prompt, and what has become of it. Set `done` between two reports to end it early."""

    prompt: Sequence[int]
    max_length: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: Sequence[int] = ()
    key: Sequence[int] = (0, 0)
    coupled: bool = False
    biases: Sequence[tuple[int, float, int]] = ()  # as `Bias` has them

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    verified: list[int] = field(default_factory=list)
    corrected: list[bool] = field(default_factory=list)
    done: bool = False
    stopped: bool = False
    target_nan: bool = False
    drafter_nan: bool = False
    expert_load: list[list[int]] | None = None
    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


IDLE = Job(prompt=[0], max_length=0, done=True)


def bucket(size: int, smallest: int) -> int:
    """The next power of two, so that few sizes are ever compiled."""
    return max(smallest, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class Shape:
    """All that a compilation depends on, beside the models."""

    rows: int
    slots: int
    stops: int
    biases: int = 0

    def request(self, jobs: Sequence[Job]) -> Request:
        def padded(lists: list[Sequence[int]], width: int, fill: int) -> np.ndarray:
            return np.array([[*values, *[fill] * (width - len(values))] for values in lists], np.int32)

        def column(name: str) -> np.ndarray:
            return np.array([getattr(job.sampling, name) for job in jobs], np.int32 if name == "top_k" else np.float32)

        lengths = np.array([len(job.prompt) for job in jobs], np.int32)
        context: Any = {
            "tokens": padded([job.prompt for job in jobs], self.slots, 0),
            "lengths": lengths,
            "prompt_lengths": lengths,
            "sampling": Sampling(**{name: column(name) for name in vars(Sampling())}),
            "keys": np.array([job.key for job in jobs], np.uint32),
            "coupled": np.array([job.coupled for job in jobs]),
        }
        if self.biases:
            table: Any = np.array(
                [[*job.biases, *[(-1, 0, 0)] * (self.biases - len(job.biases))] for job in jobs], float
            )
            kinds = np.int32, np.float32, np.int32
            context["bias"] = Bias(*(table[..., column].astype(kind) for column, kind in enumerate(kinds)))
        limits: Any = np.array([job.max_length for job in jobs], np.int32)
        stops: Any = padded([job.stop_tokens for job in jobs], self.stops, -1)
        return Request(Context(**context), limits, stops)


def read(state: State, jobs: dict[int, Job]) -> int:
    """Brings the job of each of these rows up to date. Returns how many rounds have run since."""
    tokens, lengths, record = hosts.to_host((state.context.tokens, state.context.lengths, state.record))
    ran = max(int(record.rounds[row]) - len(job.accepted) for row, job in jobs.items())
    for row, job in jobs.items():
        new = slice(len(job.prompt) + len(job.tokens), lengths[row])
        job.tokens += tokens[row, new].tolist()
        job.logprobs += record.logprobs[row, new].tolist()
        rounds = slice(len(job.accepted), record.rounds[row])
        job.accepted += record.accepted[row, rounds].tolist()
        job.verified += record.verified[row, rounds].tolist()
        job.corrected += record.corrected[row, rounds].tolist()
        job.done, job.stopped = bool(record.done[row]), bool(record.stopped[row])
        job.target_nan, job.drafter_nan = bool(record.target_nan[row]), bool(record.drafter_nan[row])
        if record.expert_load is not None:
            job.expert_load = record.expert_load[row].tolist()
    return ran
