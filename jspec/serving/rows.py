"""What the host knows of one row of the batch."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jspec.serving.jobs import Job
from jspec.serving.pages import Lease
from jspec.serving.snapshots import Key, Snapshot


@dataclass(eq=False)
class Row:
    job: Job
    lease: Lease
    shard: int
    cached: int  # positions that were in the cache when it began
    position: int  # how far prefill has read
    goal: int
    copy: ArrayLike  # the page that it shares only a part of, and its own in that place
    new: bool = True  # to the device
    # For recurrent layers: the state to begin with, where prefill pauses to keep one, and the last kept while decoding.
    snapshot: Snapshot | None = None
    pauses: set[int] = field(default_factory=set)
    latest: Key | None = None

    @property
    def decoding(self) -> bool:
        return self.position >= self.goal

    @property
    def key(self) -> Key:
        return self.shard, self.position, self.lease.name(self.position + 1)


class Match(NamedTuple):
    cached: int  # the positions that a row can skip
    pages: np.ndarray
    in_pages: int  # more, if recurrent layers have no state for them
    snapshot: Snapshot | None
