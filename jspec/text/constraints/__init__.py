"""Structured output. A constraint becomes a regular expression, an automaton over bytes, and then one over tokens."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from jspec.text.constraints import patterns, schemas
from jspec.text.constraints.tokens import Automaton, over_tokens, spellings

__all__ = ["CONSTRAINTS", "Automaton", "automaton_for", "check_constraint"]

CONSTRAINTS = ("json_schema", "regex", "choices")
MOST_CHARACTERS = 100_000


def check_constraint(name: str, given: Any) -> str:
    """As far as needs no compiling. Returns it as text."""
    if name == "regex" and not isinstance(given, str):
        raise ValueError(f"regex must be a string, not {type(given).__name__}")
    if name == "choices" and not (isinstance(given, list | tuple) and given and all(isinstance(x, str) for x in given)):
        raise ValueError("choices must be a list of one or more strings")
    try:
        given = given.model_json_schema() if hasattr(given, "model_json_schema") else given  # pydantic's
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON ({error})") from None
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"{name} has {len(text):,} characters, over the limit of {MOST_CHARACTERS:,}")
    return text


def automaton_for(name: str, given: Any, tokenizer: Any, vocab: int, ends: Sequence[int]) -> Automaton:
    """The `ends` are allowed where the text is complete, and nowhere else."""
    return _compiled(name, check_constraint(name, given), tokenizer, vocab, tuple(ends))


@functools.lru_cache(16)
def _compiled(name: str, text: str, tokenizer: Any, vocab: int, ends: tuple[int, ...]) -> Automaton:
    try:
        if name == "json_schema":
            pattern = schemas.as_pattern(text)
        elif name == "regex":
            pattern = "".join(patterns.pieces(text))
        else:
            pattern = "|".join(map(patterns.literal, json.loads(text)))
        return over_tokens(*patterns.over_bytes(pattern), spellings(tokenizer, vocab), ends)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
