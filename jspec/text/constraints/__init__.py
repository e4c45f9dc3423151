"""Structured output. An option becomes a grammar, and llguidance says on the host which tokens may come next."""

import functools
import json
from collections.abc import Collection
from typing import Any

from jspec.text.constraints import lark
from jspec.text.constraints.grammar import Grammar
from jspec.text.constraints.matcher import Constraint, ConstraintError, Matcher
from jspec.text.constraints.vocabulary import vocabulary_of

__all__ = ["CONSTRAINTS", "Constraint", "ConstraintError", "Matcher", "check_constraint", "constraint_for"]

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


def constraint_for(name: str, given: Any, tokenizer: Any, vocab: int, stops: Collection[int]) -> Constraint:
    """The `stops` are allowed where the text is complete, and nowhere else."""
    return _compiled(name, check_constraint(name, given), tokenizer, vocab, frozenset(stops))


@functools.lru_cache(16)
def _compiled(name: str, text: str, tokenizer: Any, vocab: int, stops: frozenset[int]) -> Constraint:
    try:
        if name == "json_schema":
            answer = lark.json_of(text)
        elif name == "regex":
            answer = lark.regex(text)
        else:
            answer = lark.one_of(json.loads(text))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return Grammar(name, f"start: {answer}", vocabulary_of(tokenizer, vocab), stops)
