"""The host's side of a constraint: it follows a row's text with a matcher, and answers for the nodes of its drafts."""

import itertools
import threading
import weakref
from collections import abc
from typing import NamedTuple

import numpy as np

from jspec.text.constraints import Constraint, Matcher

FREE = -1  # the handle of a row without a constraint
WORD_BITS = 32

DraftPath = tuple[int, ...]  # the draft tokens that lead to a node

_HANDLES = itertools.count()
_GUIDES: "weakref.WeakValueDictionary[int, Guide]" = weakref.WeakValueDictionary()


class MatcherFailure(NamedTuple):
    """No mask could be made for the token after this text."""

    text: list[int]
    error: Exception


def guide_with(handle: int) -> "Guide | None":
    """Handles are unique in the process, whichever engine has made them."""
    return _GUIDES.get(handle)


class Guide:
    """Serves one sequence for as long as it keeps one row, so the committed text only grows.

    A node is given by the `length` of the committed answer and its path from there. Several devices may ask about one
    row at once, and one may lag behind another, so no answer depends on what was asked before.
    """

    def __init__(self, constraint: Constraint, answer: abc.Iterable[int], stop_tokens: abc.Iterable[int] = ()) -> None:
        self.handle = next(_HANDLES) % 2**31
        self._constraint = constraint
        self._stop_tokens = frozenset(stop_tokens)
        self._lock = threading.Lock()
        self._text = list(answer)
        self._failures: list[MatcherFailure] = []
        self._forget_matcher()
        _GUIDES[self.handle] = self

    def follow(self, length: int, recent: abc.Sequence[int]) -> None:
        """Learns that the committed answer has `length` tokens, and ends with the `recent` ones."""
        with self._lock:
            new = length - len(self._text)
            assert new <= len(recent), "the host is asked in every round, so it misses no token"
            if new > 0:
                self._text += recent[-new:]

    def mask(self, length: int, path: DraftPath, words: int) -> np.ndarray | None:
        """The bits of the tokens that may follow a node. None if no text goes on from it, or the matcher fails."""
        with self._lock:
            if self._has_failed(length, path):
                return None
            try:
                return self._mask(length, path, words)
            except Exception as error:
                self._failures.append(MatcherFailure([*self._text[:length], *path], error))
                self._forget_matcher()
                return None

    def allows(self, length: int, path: DraftPath) -> bool:
        """Whether a node is worth scoring. Only its parent's mask decides whether it can be accepted."""
        with self._lock:
            if self._has_failed(length, path):
                return False
            try:
                return self._allows(length, path)
            except Exception:  # if the text comes this way, `mask` will meet it too
                self._forget_matcher()
                return False

    def forced_tokens(self, length: int) -> list[int]:
        """A spelling of the text that must come next."""
        with self._lock:
            if self._has_failed(length, ()):
                return []
            try:
                matcher = self._matcher_after(length)
                self._walk(matcher, ())
                return matcher.forced_tokens()
            except Exception:  # it is only a hint
                self._forget_matcher()
                return []

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def error_in(self, answer: list[int]) -> Exception | None:
        """Why a token of this answer had no mask, if one had none. A failure on a rejected draft does no harm."""
        for text, error in self._failures:
            if len(answer) > len(text) and answer[: len(text)] == text:
                return error
        return None

    def _forget_matcher(self) -> None:
        """One that has raised may be in any state. The next question makes another."""
        self._matcher: Matcher | None = None
        self._length = 0  # the matcher has consumed this much of the text
        self._walked: list[int] = []  # and then these draft tokens
        self._masks: dict[DraftPath, np.ndarray] = {}  # at this length, which drafting and verifying share

    def _has_failed(self, length: int, path: DraftPath) -> bool:
        """Whether the matcher has failed at this node, or on the way to it."""
        if not self._failures:
            return False
        node = [*self._text[:length], *path]
        return any(node[: len(failure.text)] == failure.text for failure in self._failures)

    def _mask(self, length: int, path: DraftPath, words: int) -> np.ndarray | None:
        matcher = self._matcher_after(length)
        if path in self._masks:
            return self._masks[path]
        in_mask = self._is_in_parents_mask(path)
        if in_mask is False or not self._stop_tokens.isdisjoint(path):
            return None
        if not self._walk(matcher, path):
            if in_mask:
                raise RuntimeError(f"the constraint refused token {path[-1]}, which its mask had allowed")
            return None
        mask = np.zeros(words, np.int32)
        matcher.fill_mask(mask)
        self._masks[path] = mask
        return mask

    def _allows(self, length: int, path: DraftPath) -> bool:
        matcher = self._matcher_after(length)
        in_mask = self._is_in_parents_mask(path)
        if in_mask is not None:
            return in_mask
        return self._walk(matcher, path)

    def _is_in_parents_mask(self, path: DraftPath) -> bool | None:
        """None if that mask has not been made."""
        mask = self._masks.get(path[:-1]) if path else None
        if mask is None:
            return None
        word, bit = divmod(path[-1], WORD_BITS)
        return word < len(mask) and bool(mask[word] >> bit & 1)

    def _matcher_after(self, length: int) -> Matcher:
        """Makes `length` tokens of the text the base from which paths are walked."""
        if self._matcher is None:
            self._matcher = self._constraint.matcher()
        matcher = self._matcher
        if length == self._length:
            return matcher
        if length < self._length:
            matcher.rollback(self._length - length + len(self._walked))
        elif not self._walk(matcher, self._text[self._length : length]):
            raise RuntimeError("the answer has left its constraint")
        self._length = length
        self._walked = []
        self._masks = {}
        return matcher

    def _walk(self, matcher: Matcher, path: abc.Sequence[int]) -> bool:
        """Moves the matcher to a node through the nearest common ancestor. False if it meets a forbidden token."""
        walked = self._walked
        shared = 0
        while shared < min(len(walked), len(path)) and walked[shared] == path[shared]:
            shared += 1
        if shared < len(walked):
            matcher.rollback(len(walked) - shared)
            del walked[shared:]
        for token in path[shared:]:
            if not matcher.consume(token):
                return False
            walked.append(token)
        return True
