"""Earlier answers to each prompt, for a drafter that looks them up."""

import itertools
from array import array
from collections import OrderedDict, abc

from jspec.decoding.needs import LEAD
from jspec.engine.sequence import Sequence

MOST_TOKENS = 1 << 24  # over all prompts. Those that were last answered longest ago go first
OTHERS = 8  # prompts, whose answers fill the room that a prompt's own leave


class Answers:
    """Keeps `each` tokens for a prompt. Nothing is lent from one salt to another."""

    def __init__(self, each: int) -> None:
        self.each = each
        self._kept = OrderedDict[tuple[bytes, bytes], array]()

    def to(self, sequence: Sequence) -> abc.Sequence[int]:
        """The latest, end to end, with -1 before each. Those to other prompts come first, and lend their style."""
        if not self._kept or not sequence.group:
            return ()
        key = sequence.salt, sequence.group
        own = self._kept.get(key, array("i"))
        if sequence.private:
            return own
        latest = (texts for other, texts in reversed(self._kept.items()) if other[0] == sequence.salt and other != key)
        others = list(itertools.islice(latest, OTHERS))
        lent = array("i")
        for texts in others:
            share = (self.each - len(own)) // len(others) - 1
            if share > 0:
                lent += array("i", [-1]) + texts[-share:]
        return lent + own

    def add(self, sequence: Sequence) -> None:
        if not self.each or not sequence.answer_length or not sequence.group:
            return
        key = sequence.salt, sequence.group
        new = array("i", [-1]) + sequence.tokens[max(0, sequence.prompt_length - LEAD) :]
        self._kept[key] = (self._kept.pop(key, array("i")) + new)[-self.each :]
        if len(self._kept) * self.each > MOST_TOKENS:
            self._kept.popitem(last=False)
