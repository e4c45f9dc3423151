"""What `generate` reports about the results of one record."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jspec.cli.questions import Question
from jspec.result import Result
from jspec.text.prompts import is_ids

if TYPE_CHECKING:
    from jspec.llm import LLM


def stored(llm: "LLM", question: Question, result: Result) -> dict[str, Any]:
    """For `--out`. It has no timings, so that a resumed run writes the bytes of an unbroken one."""
    values: dict[str, Any] = {"text": result.text, "tokens": result.tokens, "finish_reason": result.finish_reason}
    values |= _extras(llm, question, result)
    for key in ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"):
        if getattr(result, key) is not None:
            values[key] = getattr(result, key)
    if "logprobs" in values or "prompt_logprobs" in values:
        values["prompt_token_ids"] = result.prompt_token_ids
    return values


def printed(llm: "LLM", question: Question, result: Result) -> dict[str, Any]:
    """For `--json`."""
    return result.to_dict() | _extras(llm, question, result)


def _extras(llm: "LLM", question: Question, result: Result) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    if _is_chat(llm, question):
        extras["message"] = result.message
    if choices := question.options.get("choices"):
        extras["choice_probabilities"] = _choice_probabilities(llm, result, choices)
    return extras


def _is_chat(llm: "LLM", question: Question) -> bool:
    """Whether the prompt goes through the chat template, as text does too."""
    if question.options.get("raw") or is_ids(question.record.prompt):
        return False
    return llm.tokenizer is not None and bool(llm.tokenizer.chat_template)


def _choice_probabilities(llm: "LLM", result: Result, choices: Sequence[str]) -> dict[str, float] | None:
    """Each result is scored alone, since its neighbours in a pass would change the last digits."""
    prompt: Any = result  # its thinking comes before the choices
    if result.finish_reason != "stop" and not result.message["reasoning"]:
        prompt = result.prompt_token_ids
    try:
        [probabilities] = llm.choice_probabilities([prompt], choices)
    except ValueError as error:  # such as a choice that does not fit the context. The answer itself stands
        warnings.warn(f"a result's choice_probabilities is null: {getattr(error, 'cause', error)}", stacklevel=1)
        return None
    return probabilities
