"""Structured output. Options become a grammar, and llguidance says on the host which tokens may come next."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from jspec.text.constraints.matcher import Constraint, ConstraintError, Matcher
from jspec.text.constraints.reply import reply_constraint
from jspec.text.constraints.requirements import (
    CONSTRAINTS,
    Requirements,
    check_constraint,
    check_tool_choice,
    requirements_of,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

__all__ = [
    "CONSTRAINTS",
    "Constraint",
    "ConstraintError",
    "Matcher",
    "Requirements",
    "check_constraint",
    "check_tool_choice",
    "constraint_for",
    "reply_constraint",
    "requirements_of",
]


def constraint_for(
    name: str, given: Any, tokenizer: "PreTrainedTokenizerFast", vocab: int, stops: Collection[int]
) -> Constraint:
    """The constraint of one of `CONSTRAINTS` on a plain text, which has no chat around it."""
    check_constraint(name, given)
    constraint = reply_constraint(requirements_of({name: given}, None), "", tokenizer, vocab, frozenset(stops))
    assert constraint is not None
    return constraint
