"""Answers that are not one grammar: any text at all, and a text of either of two grammars."""

from dataclasses import dataclass

import numpy as np

from jspec.text.constraints.grammar import Grammar, GrammarMatcher
from jspec.text.constraints.vocabulary import Vocabulary


@dataclass(frozen=True)
class AnyAnswer:
    """Allows every token. It has no state, so it is its own matcher."""

    vocabulary: Vocabulary

    def matcher(self) -> "AnyAnswer":
        return self

    def consume(self, token: int) -> bool:
        return 0 <= token < self.vocabulary.size

    def consume_bytes(self, text: bytes) -> bool:
        return True

    def rollback(self, count: int) -> None:
        pass

    def fill_mask(self, out: np.ndarray) -> None:
        out.view(np.uint32)[:] = self.vocabulary.full_mask

    def forced_tokens(self) -> list[int]:
        return []


@dataclass(frozen=True)
class Either:
    """Within one grammar, the lexer would commit to a call as soon as an answer began like one."""

    grammars: tuple[Grammar, ...]

    def matcher(self) -> "EitherMatcher":
        return EitherMatcher([grammar.matcher() for grammar in self.grammars])


class EitherMatcher:
    def __init__(self, matchers: list[GrammarMatcher]) -> None:
        self._alive = [matchers]  # at the start, and after each token

    def consume(self, token: int) -> bool:
        return self._keep([matcher for matcher in self._alive[-1] if matcher.consume(token)])

    def consume_bytes(self, text: bytes) -> bool:
        return self._keep([matcher for matcher in self._alive[-1] if matcher.consume_bytes(text)])

    def rollback(self, count: int) -> None:
        for _ in range(count):
            for matcher in self._alive.pop():
                matcher.rollback(1)

    def fill_mask(self, out: np.ndarray) -> None:
        first, *others = self._alive[-1]
        first.fill_mask(out)
        for matcher in others:
            more = np.empty_like(out)
            matcher.fill_mask(more)
            out |= more

    def forced_tokens(self) -> list[int]:
        first, *others = self._alive[-1]
        return [] if others else first.forced_tokens()

    def _keep(self, matchers: list[GrammarMatcher]) -> bool:
        if matchers:
            self._alive.append(matchers)
        return bool(matchers)
