"""Questions about strings and numbers that llguidance answers. Unlike Python's `re`, it never backtracks."""

from __future__ import annotations

import functools
import json
from typing import TYPE_CHECKING, Any

from jspec.text.constraints.schemas.effort import Effort
from jspec.text.constraints.schemas.subschemas import exact

if TYPE_CHECKING:
    import llguidance

STEPS_TO_COMPILE = 500


def grammar_error(schema: dict[str, Any]) -> str:
    """Returns why llguidance cannot compile the schema, in one line. It is empty if it can."""
    import llguidance

    return _one_line(llguidance.LLMatcher.validate_grammar(_grammar(schema)))


class Prober:
    """Compiles each small schema once, and charges it to the effort."""

    def __init__(self, effort: Effort) -> None:
        self._effort = effort
        self._matchers: dict[str, llguidance.LLMatcher] = {}

    def is_empty(self, schema: dict[str, Any]) -> bool:
        """Whether no value keeps to the schema. Raises a ValueError if it cannot be compiled."""
        error = self._matcher(schema).get_error()
        if error and "Unsatisfiable" not in error:
            raise ValueError(_one_line(error))
        return bool(error)

    def allows(self, schema: dict[str, Any], string: str) -> bool:
        if self.is_empty(schema):
            return False
        text = json.dumps(string, ensure_ascii=False).replace("\x7f", r"\u007f").encode()
        self._effort.spend(len(text) // 4)
        matcher = self._matcher(schema)
        allowed: int = matcher.validate_tokens(list(text))
        if matcher.is_error():
            raise ValueError(f"a pattern is too costly to match ({_one_line(matcher.get_error())}): simplify it")
        return allowed == len(text)

    def finds(self, pattern: str, string: str) -> bool:
        return self.allows({"type": "string", "pattern": pattern}, string)

    def may_overlap(self, first: dict[str, Any], second: dict[str, Any]) -> bool:
        """False only if no string keeps to both schemas."""
        return "Unsatisfiable" not in self._matcher({"type": "string", "allOf": [first, second]}).get_error()

    def _matcher(self, schema: dict[str, Any]) -> llguidance.LLMatcher:
        import llguidance

        grammar = _grammar(schema)
        self._effort.spend(1 + len(grammar) // 500)
        if grammar not in self._matchers:
            remainders = exact(schema.get("multipleOf", 0)).numerator
            self._effort.spend(STEPS_TO_COMPILE + 2 * remainders)
            limits = llguidance.LLParserLimits(precompute_large_lexemes=False, verbose_errors=False)
            self._matchers[grammar] = llguidance.LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=limits)
        return self._matchers[grammar]


@functools.cache
def _byte_tokenizer() -> llguidance.LLTokenizer:
    import llguidance

    return llguidance.LLTokenizer("byte")


def _grammar(schema: dict[str, Any]) -> str:
    return json.dumps({"grammars": [{"json_schema": schema}]})


def _one_line(error: str) -> str:
    # The lines before a regular expression's fault only draw where it is, in a spelling that the user did not write.
    return " ".join(error.rpartition("\nerror: ")[2].split())[:200]
