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
        self._kept = OrderedDict[int, array]()

    def to(self, job: Job) -> Sequence[int]:
        """The latest, end to end, with -1 before each. Those to other prompts come first, and lend their style."""
        if not self._kept or not (name := job.group):
            return ()
        own = self._kept.get(name, array("i"))
        if job.salt:  # it must not gain from other calls
            return own
        latest = (texts for group, texts in reversed(self._kept.items()) if group != name)
        others, lent = list(itertools.islice(latest, OTHERS)), array("i")
        for texts in others:
            if (share := (self.each - len(own)) // len(others) - 1) > 0:
                lent += array("i", [-1]) + texts[-share:]
        return lent + own

    def add(self, job: Job) -> None:
        if self.each and job.tokens and (name := job.group):
            texts = self._kept.pop(name, array("i")) + array("i", [-1, *job.prompt[-LEAD:], *job.tokens])
            self._kept[name] = texts[-self.each :]
            if len(self._kept) * self.each > MOST_TOKENS:
                self._kept.popitem(last=False)
