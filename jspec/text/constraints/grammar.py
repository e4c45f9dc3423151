"""A grammar in llguidance's dialect of Lark, as a constraint."""

import itertools
import re
from typing import TYPE_CHECKING

import numpy as np

from jspec.text.constraints.matcher import ConstraintError
from jspec.text.constraints.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Otherwise, where only one text can follow, llguidance allows only one way to split it into tokens.
EVERY_TOKENIZATION = '%llguidance {"no_forcing": true}\n'
MOST_FORCED_BYTES = 256  # that a hint covers
TOO_COMPLEX = re.compile("too (many|complex|big|large)|fuel|limit|max is", re.IGNORECASE)


class Grammar:
    """The whole answer is a text of the grammar, and then a stop token. `name` is the option that errors blame."""

    def __init__(self, name: str, lark: str, vocabulary: Vocabulary, stops: frozenset[int]) -> None:
        self.name = name
        self.vocabulary = vocabulary
        self.stops = stops
        self.stop_mask = vocabulary.mask_of(stops)
        self.text_mask = vocabulary.full_mask & ~self.stop_mask
        self._lark = EVERY_TOKENIZATION + lark
        self.matcher().fill_mask(np.empty(vocabulary.words, np.uint32))  # so that a fault shows before any work

    def matcher(self) -> "GrammarMatcher":
        """Compiles the grammar anew. llguidance's copies share a lexer, so one that met a limit would end them all."""
        from llguidance import LLMatcher, LLParserLimits

        # Each optional property of each alternative takes about four items, and real schemas pass the default of 2,000.
        limits = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
        grammar = LLMatcher.grammar_from_lark(self._lark)
        return GrammarMatcher(self, LLMatcher(self.vocabulary.for_llguidance, grammar, log_level=0, limits=limits))


class GrammarMatcher:
    """A stop token is allowed where the text is complete, and leaves the place in the grammar as it is."""

    def __init__(self, grammar: Grammar, parser: "LLMatcher") -> None:
        self._grammar = grammar
        self._vocabulary = grammar.vocabulary
        self._parser = parser
        self._steps: list[int] = []  # for each token that was consumed, how many ids the parser was given
        self._last_mask_at = 0  # the steps that had been taken when the parser last computed a mask
        self._mask_is_stale = False  # whether some of those steps have been taken back

    def consume(self, token: int) -> bool:
        if not 0 <= token < self._vocabulary.size:
            return False
        if token not in self._grammar.stops:
            return self._advance([int(token)])
        return self._is_complete() and self._advance([])

    def consume_bytes(self, text: bytes) -> bool:
        return self._advance(self._vocabulary.byte_ids(text))

    def rollback(self, count: int) -> None:
        given = sum(self._steps.pop() for _ in range(count))
        self._parser.rollback(given)
        self._mask_is_stale |= len(self._steps) < self._last_mask_at
        self._check()

    def fill_mask(self, out: np.ndarray) -> None:
        allowed = np.frombuffer(self._parser_mask(), np.uint32, self._vocabulary.words)
        mask = out.view(np.uint32)
        np.bitwise_and(allowed, self._grammar.text_mask, out=mask)
        if self._is_complete():
            mask |= self._grammar.stop_mask
        elif not mask.any():
            raise ConstraintError(
                f"{self._grammar.name}: the model's tokens cannot spell the text that must come next: "
                "leave out characters that the tokenizer lacks, and stop_token_ids that the text needs"
            )

    def forced_tokens(self) -> list[int]:
        text = self._parser.compute_ff_bytes()
        self._check()
        if not text:
            return []
        # The parser has now run ahead over that text, and only a rollback brings it back.
        first = self._vocabulary.tokenize(text[:16])[:1] or self._vocabulary.byte_ids(text[:1])
        self._parser.consume_tokens(first)
        self._parser.rollback(1)
        self._check()
        tokens = self._vocabulary.tokenize(text[:MOST_FORCED_BYTES])
        return list(itertools.takewhile(lambda token: token not in self._grammar.stops, tokens))

    def _parser_mask(self) -> bytes:
        self._last_mask_at = len(self._steps)
        self._mask_is_stale = False
        return self._parser.compute_bitmask()

    def _advance(self, ids: list[int]) -> bool:
        if self._mask_is_stale:
            # llguidance keeps its last mask through a rollback, and would reuse it at a like place on another branch:
            # within a string, say, that must be followed by something else. A mask from here replaces it.
            self._parser_mask()
        taken = self._parser.try_consume_tokens(ids) if ids else 0
        if taken < len(ids):
            self._parser.rollback(taken)
            self._check()
            return False
        self._check()
        self._steps.append(taken)
        return True

    def _is_complete(self) -> bool:
        is_complete = self._parser.is_accepting()
        self._check()
        return is_complete

    def _check(self) -> None:
        """llguidance raises nothing. After a fault it offers its end token, as if the text were complete."""
        if self._parser.is_error():
            raise ConstraintError(f"{self._grammar.name}: {_cause(self._parser)}")


def _cause(parser: "LLMatcher") -> str:
    """llguidance's error, in one line and without its excerpts of our grammar."""
    lines = [line.strip() for line in parser.get_error().splitlines()]
    lines = [line for line in lines if line and not re.match(r"\d* *\||\^+$|<non-verbose/>", line)]
    cause = re.sub(r"^at \d+\(\d+\): ", "", " ".join(line[:200] for line in lines))[:400]
    if "NoExtension" in cause:
        return "no text can keep to it"
    if TOO_COMPLEX.search(cause):
        return f"it is too complex ({cause}): use fewer alternatives, or smaller bounded repeats"
    return cause
