"""From prompts to token ids. Generation, benchmarks and training all go through here."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jspec.text import chats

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
    return value.tolist() if hasattr(value, "tolist") else chats.plain(value)


def warn_of(part: str) -> None:
    warnings.warn(f"the chat template leaves out {part}, so the model does not see them", RuntimeWarning, 2)


def encode(
    prompt: Any,
    tokenizer: Any,
    *,
    raw: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tools: Sequence[Any] | None = None,
    dropped: Callable[[str], None] = warn_of,
) -> list[int]:
    """A chat's own tools take the place of `tools`."""
    if not isinstance(prompt, str | list | tuple):
        raise ValueError(f"it must be a string, a list of messages or a list of token ids, not {type(prompt).__name__}")
    if not prompt:
        raise ValueError("it is empty")
    if not isinstance(prompt, str) and all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in prompt):
        if tools:
            raise ValueError("tools go into the chat template, which token ids skip: give text or messages")
        return [int(token) for token in prompt]
    if not isinstance(prompt, str) and not all(map(chats.is_message, prompt)):
        raise ValueError("a list must hold only whole token ids, or only messages with a 'role' and a 'content'")
    if tokenizer is None:
        raise ValueError("the model has no tokenizer, so give token ids")
    if not raw and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = chats.render(messages, tokenizer, template_options(prompt, chat_template_kwargs, tools), dropped)
        return ids_of(text, tokenizer, templated=True)
    if tools or not isinstance(prompt, str):
        cause = "raw=True skips the chat template" if raw else "the model has no chat template"
        way_out = "give a string in place of messages, with no system text"
        raise ValueError(f"{cause}, so {'leave out tools' if tools else way_out}")
    return ids_of(str(prompt), tokenizer, templated=False)


def template_options(prompt: Any, options: Mapping[str, Any] | None, tools: Any = None) -> dict[str, Any]:
    if tools := getattr(prompt, "tools", None) or tools:
        chats.check_tools("tools", tools)
    return dict(options or {}) | ({"tools": list(tools)} if tools else {})


def ids_of(text: str, tokenizer: Any, *, templated: bool) -> list[int]:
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


def check_ids(ids: list[int], vocab: int) -> None:
    if outside := [token for token in ids if not 0 <= token < vocab]:
        raise ValueError(f"it holds the token id {outside[0]}, but the model's ids are 0 to {vocab - 1}")


def shared_length(ids: Sequence[Any], other: Sequence[Any]) -> int:
    """Of their common start. Text that is added may change the last tokens of what it follows."""
    return next((i for i, (a, b) in enumerate(zip(ids, other, strict=False)) if a != b), min(len(ids), len(other)))


def characters(prompt: Any) -> int:
    """Of a text, or of the contents of messages."""
    if isinstance(prompt, Mapping):
        return characters(prompt.get("content") or prompt.get("text"))
    if isinstance(prompt, list | tuple) and prompt and not isinstance(prompt[0], int | list | tuple):
        return sum(map(characters, prompt))
    return len(prompt) if isinstance(prompt, str) else 0
