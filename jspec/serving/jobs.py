"""Prompts as the host keeps them, and their way to the device and back."""

import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from jspec.decoding.automata import FREE
from jspec.decoding.context import Context, Group
from jspec.decoding.control import GREEDY, Needs
from jspec.decoding.sampling import Bias, Sampling
from jspec.decoding.state import Prompts, Record
from jspec.serving.pages import Paging
from jspec.text.constraints import Automaton

# How long the device runs before the host looks again: the delay of a stream, of a stop string and of Ctrl-C.
STREAM_SECONDS = 0.03
BATCH_SECONDS = 0.5


class Report(NamedTuple):
    """All that comes back from the device: what each row has gained in one call."""

    count: Any
    tokens: Any
    record: Record
    drafter_length: Any  # the positions that the drafter's caches hold


@dataclass(slots=True, eq=False)
class Job:
    """One answer to a prompt, and what has become of it."""

    prompt: Sequence[int]
    max_length: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: Sequence[int] = ()
    key: Sequence[int] = (0, 0)
    coupled: bool = False
    biases: Sequence[tuple[int, float, int]] = ()  # as `Bias` has them
    repeatable: bool = False  # its tokens could follow the sizes of passes, which must then not follow a clock
    whole_drafts: bool = False  # its tokens follow the drafts themselves, so no scheduler or other row may cut them
    salt: bytes = b""  # it shares pages and answers only with jobs of the same
    private: bool = False  # its salt is its prompt's alone, so its pages are not kept for later jobs
    automaton: Automaton | None = None
    reports_sampled: bool = False  # its log-probabilities are after its settings
    top: int = 0  # how many of the likeliest tokens it reports
    has_stop_strings: bool = False  # which only the host can see
    streamed: bool = False
    ticket: int = 0  # its place in the queue
    listener: Callable[[], None] = lambda: None  # is told of each change, and may set `done`
    # As it gets a row: its state among the batch's automata, and earlier answers to its prompt.
    state: int = FREE
    earlier: Sequence[int] = ()

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    verified: list[int] = field(default_factory=list)
    corrected: list[bool] = field(default_factory=list)
    done: bool = False
    stopped: bool = False
    cancelled: bool = False
    error: Exception | None = None
    target_nan: bool = False
    drafter_nan: bool = False
    expert_load: Any = None
    cached_tokens: int = 0
    weights_changed_at: list[int] = field(default_factory=list)  # the tokens that it had at each change
    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    @property
    def needs(self) -> Needs:
        own: Any = self.sampling
        sampled, filtered = bool(own.temperature > 0), bool(own.top_k > 0 or own.top_p < 1)
        penalised = (own.repetition_penalty, own.presence_penalty, own.frequency_penalty) != (1, 0, 0)
        return Needs(sampled, sampled and filtered, penalised, sampled and not self.coupled)

    @property
    def group(self) -> int:
        """Names its prompt. 0 is no group, for a job whose drafts must not depend on others."""
        if self.whole_drafts:
            return 0
        return zlib.crc32(self.salt + array("q", self.prompt).tobytes()) >> 1

    def take_in(self, report: Report, row: int) -> None:
        record, new, rounds = report.record, slice(report.count[row]), slice(report.record.rounds[row])
        self.tokens += report.tokens[row, new].tolist()
        odds: Any = record.odds
        self.logprobs += (odds.own if self.reports_sampled else record.logprobs)[row, new].tolist()
        if self.top:
            top = (x[row, new, : self.top].tolist() for x in (odds.top_tokens, odds.top))
            self.top_logprobs += [
                {k: x for k, x in zip(*both, strict=True) if x > -np.inf} for both in zip(*top, strict=True)
            ]
        self.accepted += record.accepted[row, rounds].tolist()
        self.verified += record.verified[row, rounds].tolist()
        self.corrected += record.corrected[row, rounds].tolist()
        self.done, self.stopped = bool(record.done[row]), bool(record.stopped[row])
        self.target_nan, self.drafter_nan = bool(record.target_nan[row]), bool(record.drafter_nan[row])
        if record.expert_load is not None:
            self.expert_load = record.expert_load[row] + (0 if self.expert_load is None else self.expert_load)


IDLE = Job(prompt=[0], max_length=0, done=True)


def is_coupled(verifier: str, seed: int | None) -> bool:
    return verifier == "coupled" or (verifier == "auto" and seed is not None)


def needs_of(jobs: Iterable[Job]) -> Needs:
    return Needs._make(map(any, zip(GREEDY, *(job.needs for job in jobs), strict=True)))


def bucket(size: int, smallest: int) -> int:
    """The next power of two, so that few sizes are ever compiled."""
    return max(smallest, 1 << (size - 1).bit_length())


class Tables(NamedTuple):
    """The sizes of `Automata`."""

    automata: int = 0
    states: int = 0
    classes: int = 0
    vocab: int = 0


@dataclass(frozen=True)
class Sizes:
    """All that a compilation depends on, beside the models."""

    rows: int
    slots: int
    stops: int
    biases: int = 0
    paging: Paging = Paging(1, (), ())  # noqa: RUF009
    needs: Needs = Needs()  # noqa: RUF009
    top: int = 0  # 0 leaves out `Odds`
    tables: Tables = Tables()  # noqa: RUF009
    recalls: int = 0

    @property
    def columns(self) -> int:
        return -(-self.slots // self.paging.page)

    def suits(self, other: "Sizes") -> bool:
        """Whether it can decode what the other can, if perhaps in another number of rows."""
        own, theirs = ((x.slots, x.stops, x.biases, x.top, *x.tables) for x in (self, other))
        roomy = all(a >= b for a, b in zip(own, theirs, strict=True))
        return roomy and self.paging == other.paging and self.needs.covers(other.needs)

    def prompts(self, jobs: Sequence[Job]) -> Prompts:
        def padded(lists: list[Sequence[int]], width: int, fill: int) -> Any:
            table = np.full((len(lists), width), fill, np.int32)
            for row, values in zip(table, lists, strict=True):
                row[: len(values)] = values
            return table

        def column(name: str) -> np.ndarray:
            return np.array([getattr(job.sampling, name) for job in jobs], np.int32 if name == "top_k" else np.float32)

        context: Any = {
            "tokens": padded([[*job.prompt, *job.tokens] for job in jobs], self.slots, 0),
            "lengths": np.array([len(job.prompt) + len(job.tokens) for job in jobs], np.int32),
            "prompt_lengths": np.array([len(job.prompt) for job in jobs], np.int32),
            "sampling": Sampling(**{name: column(name) for name in vars(Sampling())}),
            "keys": np.array([job.key for job in jobs], np.uint32),
            "coupled": np.array([job.coupled for job in jobs]),
        }
        if self.biases:
            entries = [[*job.biases, *[(-1, 0, 0)] * (self.biases - len(job.biases))] for job in jobs]
            table, kinds = cast(Any, np.array(entries, float)), (np.int32, np.float32, np.int32)
            context["bias"] = Bias(*(table[..., column].astype(kind) for column, kind in enumerate(kinds)))
        if self.top:
            context |= {"top": self.top, "reports_sampled": np.array([job.reports_sampled for job in jobs])}
        if self.tables.automata:
            context["states"] = np.array([job.state for job in jobs], np.int32)
        if self.recalls:
            names: Any = np.array([job.group for job in jobs], np.int32)
            context["group"] = Group(names, padded([job.earlier for job in jobs], self.recalls, -1))
        limits: Any = np.array([job.max_length for job in jobs], np.int32)
        return Prompts(
            Context(**context, needs=self.needs), limits, padded([job.stop_tokens for job in jobs], self.stops, -1)
        )
