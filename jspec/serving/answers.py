"""Earlier answers to each prompt, for a drafter that looks them up."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from jspec.serving.jobs import Job

MOST_TOKENS = 1 << 24  # over all prompts. Those that were last answered longest ago go first
LEAD = 4  # of the prompt's tokens go before an answer, so that its start can be matched


class Answers:
    def __init__(self, each: int) -> None:
        self.each = each
        self._kept = OrderedDict[int, array]()

    def to(self, job: Job) -> Sequence[int]:
        """The latest, end to end, with -1 before each."""
        return self._kept.get(job.group, ()) if self.each else ()

    def add(self, job: Job) -> None:
        if self.each and job.group and job.tokens:
            texts = self._kept.pop(job.group, array("i")) + array("i", [-1, *job.prompt[-LEAD:], *job.tokens])
            self._kept[job.group] = texts[-self.each :]
            if len(self._kept) * self.each > MOST_TOKENS:
                self._kept.popitem(last=False)
