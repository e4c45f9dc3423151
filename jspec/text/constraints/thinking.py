"""Lets a model think before its answer is constrained, and ends the thinking when its budget is spent.

The thinking is outside any grammar, so that the model writes it exactly as it would with no constraint.
"""

import enum
import functools
from typing import NamedTuple

import numpy as np

from jspec.text.constraints.matcher import Answer, AnswerMatcher, ConstraintError
from jspec.text.constraints.vocabulary import Vocabulary
from jspec.text.replies.forms import Thinking


class Phase(enum.Enum):
    OPENING = enum.auto()  # the text so far may yet become the opening marker
    THINKING = enum.auto()
    CLOSING = enum.auto()  # the budget is spent, and the end of the thinking is being forced
    ANSWERING = enum.auto()


class Place(NamedTuple):
    """Where a reply is after one of its tokens."""

    phase: Phase
    answer: AnswerMatcher | None = None  # the matcher that took that token, if any did
    partial: bytes = b""  # the start of the marker that is awaited, with which the text ends
    spent: int = 0  # tokens of thinking
    forced: tuple[int, ...] = ()  # what is left of the forced end


class ThinkingFirst:
    """A thinking, and then `after`. A model that has yet to open its thinking may give `at_once` in place of both.

    `ending` is forced once `budget` tokens have been thought. It holds the closing marker, and `after` follows it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        thinking: Thinking,
        *,
        at_once: Answer | None,
        after: Answer,
        barred: frozenset[int],
        budget: int | None,
        ending: str,
    ) -> None:
        self.vocabulary = vocabulary
        self.open = thinking.open.encode()
        self.close = thinking.close.encode()
        self.at_once = at_once
        self.after = after
        self.budget = budget
        self._barred = barred  # within the thinking
        self._ending = ending
        self._masks: dict[bytes, np.ndarray] = {}

    def matcher(self) -> "ThinkingMatcher":
        return ThinkingMatcher(self)

    def thinking_mask(self, partial: bytes) -> np.ndarray:
        """A token that runs past the closing marker is allowed only if the answer may begin with the rest of it."""
        if partial not in self._masks:
            forbidden = set(self._barred)
            answer = self.after.matcher()
            for token, rest in _overruns(self.vocabulary, self.close, partial).items():
                if answer.consume_bytes(rest):
                    answer.rollback(1)
                else:
                    forbidden.add(token)
            self._masks[partial] = self.vocabulary.full_mask & ~self.vocabulary.mask_of(forbidden)
        return self._masks[partial]

    def opening_mask(self, partial: bytes) -> np.ndarray:
        return _opening_mask(self.vocabulary, self.open, self.close, partial, self._barred)

    def ending_after(self, partial: bytes) -> tuple[int, ...]:
        """The tokens that end the thinking. A marker that the model has begun is finished, and not begun again."""
        text = self._ending.encode()
        if partial:
            text = text[text.index(self.close) + len(partial) :]
        tokens = self.vocabulary.encode(text.decode(errors="ignore"))
        if not tokens:
            raise ConstraintError(f"thinking_budget: the model's tokens cannot spell {self._ending!r}")
        return tuple(tokens)


class ThinkingMatcher:
    def __init__(self, constraint: ThinkingFirst) -> None:
        self._constraint = constraint
        self._vocabulary = constraint.vocabulary
        if constraint.at_once is None:
            self._places = [self._thinking(b"", spent=0)]
        else:
            self._places = [Place(Phase.OPENING, constraint.at_once.matcher())]

    @functools.cached_property
    def _after(self) -> AnswerMatcher:
        return self._constraint.after.matcher()

    def consume(self, token: int) -> bool:
        if not 0 <= token < self._vocabulary.size:
            return False
        following = self._following(self._places[-1], int(token))
        if following is not None:
            self._places.append(following)
        return following is not None

    def rollback(self, count: int) -> None:
        for _ in range(count):
            place = self._places.pop()
            if place.answer is not None:
                place.answer.rollback(1)

    def fill_mask(self, out: np.ndarray) -> None:
        place = self._places[-1]
        mask = out.view(np.uint32)
        if place.phase is Phase.THINKING:
            mask[:] = self._constraint.thinking_mask(place.partial)
        elif place.phase is Phase.CLOSING:
            mask[:] = self._vocabulary.mask_of(place.forced[:1])
        elif place.answer is None:
            mask[:] = self._constraint.opening_mask(place.partial)
            if not mask.any():
                raise ConstraintError(f"the model's tokens cannot spell {self._constraint.open.decode()}")
        else:
            place.answer.fill_mask(out)
            if place.phase is Phase.OPENING:
                mask |= self._constraint.opening_mask(place.partial)

    def forced_tokens(self) -> list[int]:
        place = self._places[-1]
        if place.phase is Phase.ANSWERING and place.answer is not None:
            return place.answer.forced_tokens()
        return list(place.forced)

    def _following(self, place: Place, token: int) -> Place | None:
        """The place after a token, or None if it is forbidden."""
        if place.phase is Phase.OPENING:
            return self._after_opening_token(place, token)
        if place.phase is Phase.THINKING:
            return self._after_thinking_token(place, token)
        if place.phase is Phase.ANSWERING:
            return place if place.answer is not None and place.answer.consume(token) else None
        if token != place.forced[0]:
            return None
        if len(place.forced) > 1:
            return Place(Phase.CLOSING, forced=place.forced[1:])
        return self._answering(b"")

    def _after_opening_token(self, place: Place, token: int) -> Place | None:
        """Until the marker is whole or ruled out, the same text may be the start of an answer too."""
        answer = place.answer
        if answer is not None and not answer.consume(token):
            answer = None
        if answer is None and not _allows(self._constraint.opening_mask(place.partial), token):
            return None
        marker = self._constraint.open
        text = (place.partial + self._vocabulary.spellings[token]).lstrip()
        if text.startswith(marker) and self._constraint.close not in text:
            return self._thinking(text.removeprefix(marker), spent=0)._replace(answer=answer)
        if marker.startswith(text):
            return Place(Phase.OPENING, answer, text)
        return Place(Phase.ANSWERING, answer)

    def _after_thinking_token(self, place: Place, token: int) -> Place | None:
        if not _allows(self._constraint.thinking_mask(place.partial), token):
            return None
        text = place.partial + self._vocabulary.spellings[token]
        _, closed, rest = text.partition(self._constraint.close)
        if closed:
            return self._answering(rest)
        return self._thinking(text, place.spent + 1)

    def _thinking(self, text: bytes, spent: int) -> Place:
        partial = _begun_marker(text, self._constraint.close)
        if spent == self._constraint.budget:
            return Place(Phase.CLOSING, forced=self._constraint.ending_after(partial))
        return Place(Phase.THINKING, partial=partial, spent=spent)

    def _answering(self, text: bytes) -> Place | None:
        if not self._after.consume_bytes(text):
            return None
        return Place(Phase.ANSWERING, self._after)


def _allows(mask: np.ndarray, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def _begun_marker(text: bytes, marker: bytes) -> bytes:
    """The longest start of the marker with which the text ends."""
    starts = (marker[:length] for length in range(len(marker) - 1, 0, -1))
    return next((start for start in starts if text.endswith(start)), b"")


@functools.lru_cache(64)
def _overruns(vocabulary: Vocabulary, marker: bytes, partial: bytes) -> dict[int, bytes]:
    """The tokens that finish a marker and go on, each with its text after the marker."""
    rests = ((partial + spelling).partition(marker)[2] for spelling in vocabulary.spellings)
    return {token: rest for token, rest in enumerate(rests) if rest}


@functools.lru_cache(64)
def _opening_mask(
    vocabulary: Vocabulary, marker: bytes, close: bytes, partial: bytes, barred: frozenset[int]
) -> np.ndarray:
    """The tokens that go on with the opening marker. A part that has a token of its own is not spelled out."""
    first, *others = vocabulary.pieces(marker.removeprefix(partial).decode(errors="ignore"))
    if isinstance(first, int):
        return vocabulary.mask_of({first} - barred)
    text = first.encode()

    def goes_on(spelling: bytes) -> bool:
        if text.startswith(spelling):
            return True
        return not others and spelling.startswith(text) and close not in spelling

    tokens = {token for token, spelling in enumerate(vocabulary.spellings) if goes_on(spelling)}
    return vocabulary.mask_of(filter(vocabulary.is_text, tokens - barred))
