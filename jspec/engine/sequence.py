"""One answer to one prompt, from the queue to its last token."""

import enum
import hashlib
import math
from array import array
from collections import abc
from dataclasses import InitVar, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jspec.decoding.guides import Guide
from jspec.decoding.needs import NO_SALT, Needs
from jspec.engine.pages import PageTable
from jspec.engine.sizes import Demand
from jspec.text.constraints import Constraint

AnyArray = Any  # jax's inside a program, and NumPy's on the host
NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
GROUP_BYTES = 16


class Status(enum.Enum):
    """A sequence that loses its row is `WAITING` again, and later goes on from the same token."""

    WAITING = enum.auto()
    PREFILLING = enum.auto()
    DECODING = enum.auto()
    FINISHED = enum.auto()


class Progress(NamedTuple):
    """What one step has added to each row. `tokens` and `rounds` say how much of the other arrays is filled."""

    tokens: AnyArray
    token_ids: AnyArray
    logprobs: AnyArray
    rounds: AnyArray
    accepted: AnyArray
    verified: AnyArray
    corrected: AnyArray
    done: AnyArray
    stopped: AnyArray
    target_nan: AnyArray
    drafter_nan: AnyArray
    drafter_length: AnyArray  # the positions that the drafter's caches hold
    expert_load: AnyArray | None = None
    # These are None in a program that reports no likeliest tokens.
    sampled_logprobs: AnyArray | None = None
    top_logprobs: AnyArray | None = None
    top_token_ids: AnyArray | None = None


@dataclass(slots=True, eq=False)
class Sequence:
    """The host keeps nothing else about an answer, and the device nothing that `tokens` cannot rebuild."""

    prompt_tokens: InitVar[abc.Iterable[int]]
    max_length: int

    # How to decode it.
    sampling: abc.Mapping[str, float] = field(default_factory=dict)  # the fields of `Sampling` that are set
    stop_tokens: abc.Sequence[int] = ()
    key: abc.Sequence[int] = (0, 0)
    coupled: bool = False
    biases: abc.Sequence[tuple[int, float, int]] = ()  # as `Bias` has them
    constraint: Constraint | None = None
    reports_sampled: bool = False  # its log-probabilities are after its settings
    top: int = 0  # how many of the likeliest tokens it reports
    repeatable: bool = False  # its tokens could follow the sizes of passes, which must then not follow a clock
    whole_drafts: bool = False  # its tokens follow the drafts themselves, so no scheduler or other row may cut them
    starts_afresh: bool = False  # its seed's text could follow what earlier calls have taught the drafter
    salt: bytes = b""  # it shares pages, answers and the drafter's shared state only with sequences of the same
    drafter_salt: bytes | None = None  # takes the place of `salt` for that state
    private: bool = False  # its salt is its prompt's alone, so its pages are not kept for later ones
    has_stop_strings: bool = False  # which only the host can see
    streamed: bool = False
    listener: abc.Callable[[], None] = lambda: None  # is told of each change, and may call `finish`

    # Its place in the engine.
    status: Status = Status.WAITING
    ticket: int = 0  # its place in the queue
    demand: Demand = Demand()  # of all the sequences that were submitted with it  # noqa: RUF009
    call_tokens: int = 0  # the most that the prompts of those sequences could bring to one pass
    cancelled: bool = False
    error: Exception | None = None

    # While it has a row.
    row: int = -1
    pages: PageTable | None = None
    cached: int = 0  # positions that were in the target's cache when it got the row
    prefilled: int = 0  # positions that passes of prefill have been dispatched for
    prefill_end: int = 0
    settled: int = 0  # positions that the host knows to be in the cache
    unread: int = 0  # the most tokens that steps which are still on the device may add
    pauses: frozenset[int] = frozenset()  # where prefill stops to keep a recurrent state
    last_snapshot: int = 0  # the position of the last state that was kept while decoding
    guide: Guide | None = None  # which the devices ask for its masks
    earlier: abc.Sequence[int] = ()  # answers that its drafter may look in
    salt_digest: tuple[int, int] = NO_SALT  # its row of `Context.salts`

    # What it has become.
    tokens: array = field(init=False)  # the prompt, and the answer so far
    prompt_length: int = field(init=False)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    verified: list[int] = field(default_factory=list)
    corrected: list[bool] = field(default_factory=list)
    stopped: bool = False  # by a stop token
    target_nan: bool = False
    drafter_nan: bool = False
    expert_load: np.ndarray | None = None
    cached_tokens: int | None = None  # of its prompt, when it first got a row
    weights_changed_at: list[int] = field(default_factory=list)  # the length of the answer at each change
    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    def __post_init__(self, prompt_tokens: abc.Iterable[int]) -> None:
        self.tokens = array("i", prompt_tokens)
        self.prompt_length = len(self.tokens)

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length].tolist()

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :].tolist()

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def finished(self) -> bool:
        return self.status is Status.FINISHED

    @property
    def needs(self) -> Needs:
        sampled = self.sampling.get("temperature", 0) > 0
        filtered = self.sampling.get("top_k", 0) > 0 or self.sampling.get("top_p", 1) < 1
        penalised = any(self.sampling.get(name, off) != off for name, off in NO_PENALTIES.items())
        return Needs(sampled, sampled and filtered, penalised, sampled and not self.coupled)

    @property
    def group(self) -> bytes:
        """Names its salt and prompt. It is empty for a sequence whose drafts must not depend on others."""
        if self.whole_drafts:
            return b""
        prompt = self.tokens[: self.prompt_length].tobytes()
        return hashlib.blake2b(prompt, digest_size=GROUP_BYTES, key=self.salt).digest()

    def own_demand(self) -> Demand:
        constrained = self.constraint is not None
        top = max(self.top, int(self.reports_sampled))
        return Demand(self.max_length, len(self.stop_tokens), len(self.biases), top, constrained, self.needs)

    def finish(self) -> None:
        self.status = Status.FINISHED

    def extend(self, progress: Progress, place: int) -> None:
        """Takes in what a step has added to the row that is at `place` in its results."""
        by_token = place, slice(progress.tokens[place])
        by_round = place, slice(progress.rounds[place])
        self.tokens.extend(progress.token_ids[by_token].tolist())
        logprobs = progress.sampled_logprobs if self.reports_sampled else progress.logprobs
        assert logprobs is not None
        self.logprobs += logprobs[by_token].tolist()
        if self.top:
            assert progress.top_token_ids is not None
            assert progress.top_logprobs is not None
            for ids, values in zip(progress.top_token_ids[by_token], progress.top_logprobs[by_token], strict=True):
                pairs = zip(ids[: self.top].tolist(), values[: self.top].tolist(), strict=True)
                self.top_logprobs.append({token: value for token, value in pairs if value > -math.inf})
        self.accepted += progress.accepted[by_round].tolist()
        self.verified += progress.verified[by_round].tolist()
        self.corrected += progress.corrected[by_round].tolist()
        self.stopped = bool(progress.stopped[place])
        self.target_nan = bool(progress.target_nan[place])
        self.drafter_nan |= bool(progress.drafter_nan[place])
        if progress.expert_load is not None:
            before = 0 if self.expert_load is None else self.expert_load
            self.expert_load = before + progress.expert_load[place]
        if progress.done[place]:
            self.finish()


def demand_of(sequences: abc.Iterable[Sequence]) -> Demand:
    return Demand.union({sequence.own_demand() for sequence in sequences})
