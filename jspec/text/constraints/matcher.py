"""What the engine asks of a constraint."""

from typing import Protocol

import numpy as np


class ConstraintError(ValueError):
    """An answer cannot go on under its constraint. Its matcher is of no more use, and no other is harmed."""


class Matcher(Protocol):
    """One answer's place in its constraint. All that it says follows from the tokens that it holds, and nothing else.

    Any method may raise `ConstraintError`, which is then that request's error.
    """

    def consume(self, token: int) -> bool:
        """Moves past a token. Returns False, and changes nothing, if the mask forbids it."""

    def rollback(self, count: int) -> None:
        """Takes back the last `count` tokens that were consumed."""

    def fill_mask(self, out: np.ndarray) -> None:
        """Sets bit `t % 32` of the 32-bit word `out[t // 32]` if token `t` may come next. At least one may."""

    def forced_tokens(self) -> list[int]:
        """A hint for drafters: allowed tokens that spell the only text that can follow."""


class Constraint(Protocol):
    """What an answer must keep to. It never changes, so sequences and threads may share it."""

    def matcher(self) -> Matcher:
        """A new matcher, at the start of an answer."""


class AnswerMatcher(Matcher, Protocol):
    """A matcher for the part of a reply that comes after any thinking."""

    def consume_bytes(self, text: bytes) -> bool:
        """As `consume`, for the end of a token that began in the thinking. It counts as one token."""


class Answer(Protocol):
    """A constraint on that part."""

    def matcher(self) -> AnswerMatcher: ...
