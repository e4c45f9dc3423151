"""What is new in an answer, for a caller who streams more than its text."""

from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

from jspec.engine.sequence import Sequence
from jspec.text.replies.parser import Parsed, StreamedToolCall
from jspec.text.replies.reader import ReplyReader, ReplyRules


@dataclass(frozen=True)
class Delta:
    """What an answer has gained since the last delta. Joined, the deltas equal the result and its message.

    The texts may lag behind the tokens, since they hold back what may yet turn out to be a marker or a stop string.
    """

    text: str
    tokens: list[int]
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    content: str
    reasoning: str
    tool_calls: list[StreamedToolCall]  # each comes whole, once it is known to be well formed


class Piece(NamedTuple):
    """The text that one step has added to an answer, and how long the answer then was."""

    text: str
    tokens: int
    text_tokens: int  # without a stop token
    final: bool


class DeltaMaker:
    """Turns an answer's pieces into deltas. It works on the reader's thread, so that parsing never holds up a step."""

    def __init__(self, sequence: Sequence, rules: ReplyRules | None, logprobs: bool) -> None:
        self._sequence = sequence
        self._reader = None if rules is None else ReplyReader(rules, sequence.prompt)
        self._logprobs = logprobs
        self._given = 0  # tokens

    def delta(self, pieces: abc.Sequence[Piece]) -> Delta | None:
        """One delta for all the pieces that have come since the last, or None if they add nothing."""
        sequence = self._sequence
        last = pieces[-1]
        new = slice(self._given, last.tokens)
        tokens = sequence.tokens[sequence.prompt_length + new.start : sequence.prompt_length + new.stop].tolist()
        self._given = last.tokens

        text = "".join(piece.text for piece in pieces)
        if self._reader is None:
            parsed = Parsed(content=text)
        else:
            parsed = self._reader.read(tokens[: last.text_tokens - new.start], last.final)
        if not tokens and not text and parsed == Parsed():
            return None
        return Delta(
            text=text,
            tokens=tokens,
            logprobs=sequence.logprobs[new] if self._logprobs else None,
            top_logprobs=sequence.top_logprobs[new] if sequence.top else None,
            content=parsed.content,
            reasoning=parsed.reasoning,
            tool_calls=parsed.tool_calls,
        )
