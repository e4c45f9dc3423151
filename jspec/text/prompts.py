"""From prompts to token ids. Generation, benchmarks and training all go through here."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


class PromptError(ValueError):
    """One prompt of several is unusable."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"prompt {self.index}: {self.cause}"


def as_prompts(prompts: Any) -> list[Any]:
    """A lone string, or a flat list of ids or of messages, is one prompt."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise ValueError(f"prompts must be a string or a list, not {type(prompts).__name__}")
    items = [_plain(item) for item in _plain(prompts)]
    return [items] if items and isinstance(items[0], numbers.Number | Mapping) else items


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def encode(
    prompt: Any, tokenizer: Any, *, raw: bool = False, chat_template_kwargs: Mapping[str, Any] | None = None
) -> list[int]:
    if not isinstance(prompt, str | list | tuple):
        raise ValueError(f"it must be a string, a list of messages or a list of token ids, not {type(prompt).__name__}")
    if not prompt:
        raise ValueError("it is empty")
    if not isinstance(prompt, str) and all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in prompt):
        return [int(token) for token in prompt]
    if not isinstance(prompt, str) and not all(
        isinstance(m, Mapping) and "role" in m and "content" in m for m in prompt
    ):
        raise ValueError("a list must hold only whole token ids, or only messages with a 'role' and a 'content'")
    if tokenizer is None:
        raise ValueError("the model has no tokenizer, so give token ids")
    if not isinstance(prompt, str) and (raw or not tokenizer.chat_template):
        cause = "raw=True skips the chat template" if raw else "the model has no chat template"
        raise ValueError(f"{cause}, so give a string in place of messages")

    templated = not raw and bool(tokenizer.chat_template)
    text = _render(prompt, tokenizer, chat_template_kwargs or {}) if templated else str(prompt)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"it is not valid Unicode: {error}") from error
    # A template writes its own special tokens, and so may the user. Adding more would give two BOS.
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    ids = tokenizer(text, add_special_tokens=not (templated or has_bos), verbose=False)["input_ids"]
    if not ids:
        raise ValueError("it has no tokens")
    return list(ids)


def _render(prompt: Any, tokenizer: Any, options: Mapping[str, Any]) -> str:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    try:
        defaults = {"add_generation_prompt": not options.get("continue_final_message")}
        return tokenizer.apply_chat_template(messages, tokenize=False, **defaults | dict(options))
    except Exception as error:  # templates raise what they like
        raise ValueError(f"the chat template refused it: {error}") from error


def check_ids(ids: list[int], vocab: int) -> None:
    if outside := [token for token in ids if not 0 <= token < vocab]:
        raise ValueError(f"it holds the token id {outside[0]}, but the model's ids are 0 to {vocab - 1}")


def shared_length(ids: Sequence[int], other: Sequence[int]) -> int:
    """Of their common start. Text that is added may change the last tokens of what it follows."""
    return next((i for i, (a, b) in enumerate(zip(ids, other, strict=False)) if a != b), min(len(ids), len(other)))


def characters(prompt: Any) -> int:
    """Of a text, or of the contents of messages."""
    texts = [x.get("content") for x in prompt if isinstance(x, dict)] if isinstance(prompt, list) else [prompt]
    return sum(len(text) for text in texts if isinstance(text, str))
