"""Earlier answers to each prompt, for a drafter that looks them up."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from jspec.decoding.context import LEAD
from jspec.serving.jobs import Job

MOST_TOKENS = 1 << 24  # over all prompts. Those that were last answered longest ago go first
OTHERS = 8  # prompts, whose answers fill the room that a prompt's own leave


class Answers:
    def __init__(self, each: int) -> None:
        self.each = each
        self._kept = OrderedDict[tuple[bytes, int], array]()

    def to(self, job: Job) -> Sequence[int]:
        """The latest, end to end, with -1 before each. Those to other prompts come first, and lend their style."""
        if not self._kept or not (name := job.group):
            return ()
        key = job.salt, name
        own = self._kept.get(key, array("i"))
        if job.private:
            return own
        latest = (texts for other, texts in reversed(self._kept.items()) if other[0] == job.salt and other != key)
        others, lent = list(itertools.islice(latest, OTHERS)), array("i")
        for texts in others:
            if (share := (self.each - len(own)) // len(others) - 1) > 0:
                lent += array("i", [-1]) + texts[-share:]
        return lent + own

    def add(self, job: Job) -> None:
        if self.each and job.tokens and (name := job.group):
            key = job.salt, name
            texts = self._kept.pop(key, array("i")) + array("i", [-1, *job.prompt[-LEAD:], *job.tokens])
            self._kept[key] = texts[-self.each :]
            if len(self._kept) * self.each > MOST_TOKENS:
                self._kept.popitem(last=False)
