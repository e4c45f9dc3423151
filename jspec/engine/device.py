"""What the host asks of the devices. `Runner` does it with jax, and the host's tests with NumPy."""

import enum
from collections import abc
from typing import NamedTuple, Protocol

import numpy as np

from jspec.engine.sequence import Progress, Sequence
from jspec.engine.sizes import Demand, Sizes

RecurrentState = object  # a copy on the devices, which the host only keeps and hands back


class Limits(NamedTuple):
    """What the models and the mesh fix."""

    shards: int  # of the rows. Each has its own pages
    lanes: int  # prompts in one pass of prefill, on each shard
    pass_tokens: int  # in the small pass of prefill, on each shard
    multiple: int  # a chunk of a prompt begins at a multiple of this
    round_tokens: int  # the most that one round adds to a row
    drafter_resumes: bool  # it needs nothing of a cached prefix but its pages
    drafter_reads_features: bool
    recalls: int  # tokens of earlier answers that the drafter looks in
    scheduled: bool
    alone: bool  # one process drives the devices, so it may follow its own clock
    drafter_shares: bool = False  # it has a shared state

    def places(self, tokens: int) -> int:
        """How much of a pass a chunk takes."""
        return -(-tokens // self.multiple) * self.multiple


class Readiness(enum.Enum):
    COMPILING = enum.auto()
    READY = enum.auto()
    FAILED = enum.auto()


class Beginning(NamedTuple):
    """What a row needs before its first chunk."""

    copy: np.ndarray | None  # [2, kinds]: a page that it can use only in part, and its own in that place
    recurrent_state: RecurrentState | None


class PromptChunk(NamedTuple):
    """One sequence's share of a pass of prefill."""

    sequence: Sequence
    lane: int
    start: int
    tokens: int
    drafter_only: bool  # the target has these positions cached
    beginning: Beginning | None
    shard: int


class Outcome(NamedTuple):
    progress: Progress  # by lane after prefill, and by row after decoding
    seconds: float
    draft_seconds: float = 0.0


PendingStep = abc.Callable[[], Outcome]  # waits for a step that has been dispatched


class Device(Protocol):
    """Steps run in the order of their dispatch."""

    limits: Limits

    def sizes_for(self, demand: Demand, sequences: int) -> Sizes:
        """The program for this many sequences. Raises `DoesNotFit` if not even one has room."""

    def prepare(self, sizes: Sizes, when_done: abc.Callable[[], None]) -> None:
        """Compiles in the background, unless that has been done or has failed."""

    def prepare_large_pass(self, sizes: Sizes, when_done: abc.Callable[[], None]) -> Readiness:
        """As `prepare`, for the large pass of prefill."""

    def ready(self) -> list[Sizes]:
        """The sizes whose programs are compiled."""

    def failure(self, sizes: Sizes) -> Exception | None:
        """Why these sizes did not compile, if they have been tried."""

    def use(self, sizes: Sizes) -> None:
        """Makes empty rows. The pages keep their contents if the paging stays the same."""

    def clear(self) -> None:
        """Frees the rows and the pages."""

    def restart(self) -> None:
        """Is called when work arrives and there was none."""

    def rest(self) -> None:
        """Is called when no work is left."""

    def prefill(self, chunks: abc.Sequence[PromptChunk], large: bool) -> PendingStep: ...

    def decode(self, sequences: abc.Sequence[Sequence], rounds: int, min_active: int) -> PendingStep:
        """Runs at most `rounds` rounds, and while at least `min_active` of the sequences are unfinished."""

    def copy_state(self, row: int) -> RecurrentState: ...

    def page_bytes(self) -> np.ndarray:
        """Of a page of each kind, for the target and for the drafter."""
