"""From prompts to token ids. Generation, benchmarks and training all go through here."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jspec.text import chats
from jspec.text.messages import is_message, plain

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

CONTEXT_TOKENS = 32  # of a prompt's end: more than can affect how the text after it is split
# Texts that hardly any token spans the end of. What begins with a digit needs the second or third.
SEPARATE_CONTEXTS = ("0", "=", chats.PLACEHOLDER)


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
    return value.tolist() if hasattr(value, "tolist") else plain(value)


def encode(
    prompt: Any,
    tokenizer: Any,
    *,
    raw: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tools: Sequence[Any] | None = None,
) -> list[int]:
    """A chat's own tools take the place of `tools`."""
    if not isinstance(prompt, str | list | tuple):
        raise ValueError(f"it must be a string, a list of messages or a list of token ids, not {type(prompt).__name__}")
    if not prompt:
        raise ValueError("it is empty")
    settings = {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
    for_template = " and ".join(name for name, value in settings.items() if value)
    if is_ids(prompt):
        if for_template:
            raise ValueError(f"{for_template} go into the chat template, which token ids skip: give text or messages")
        return [int(token) for token in prompt]
    if not isinstance(prompt, str) and not all(map(is_message, prompt)):
        raise ValueError("a list must hold only whole token ids, or only messages with a 'role' and a 'content'")
    if tokenizer is None:
        raise ValueError("the model has no tokenizer, so give token ids")
    if not raw and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = chats.render(messages, tokenizer, template_options(prompt, chat_template_kwargs, tools))
        return ids_of(text, tokenizer, templated=True)

    cause = "raw=True skips the chat template" if raw else "the model has no chat template"
    if for_template:
        raise ValueError(f"{cause}, so leave out {for_template}")
    if not isinstance(prompt, str):
        raise ValueError(f"{cause}, so give a string in place of messages, with no system text")
    return ids_of(str(prompt), tokenizer, templated=False)


def is_ids(prompt: str | Sequence[Any]) -> bool:
    return all(isinstance(item, numbers.Integral) and not isinstance(item, bool) for item in prompt)


def template_options(prompt: Any, options: Mapping[str, Any] | None, tools: Any = None) -> dict[str, Any]:
    """All that the chat template gets beside the messages."""
    options = dict(options or {})
    if tools and options.get("tools") and options["tools"] != tools:
        raise ValueError("tools and chat_template_kwargs have different tools: give them all in tools")
    if tools := getattr(prompt, "tools", None) or tools:
        options["tools"] = tools
    return options


def completion_ids(prompt_ids: Sequence[int], completion: str, tokenizer: Any) -> list[int]:
    """The tokens that a text has after a prompt. On its own, SentencePiece would put a space before it.

    The prompt's tokens are those that the model generates from, so they never change. Where one token would span the
    end of the prompt and the start of the completion, the completion begins with a token of its own.
    """
    _check_unicode(completion, "its completion")
    prompt_end = tokenizer.decode(list(prompt_ids[-CONTEXT_TOKENS:]), clean_up_tokenization_spaces=False)
    for context in (prompt_end, *SEPARATE_CONTEXTS):
        before = tokenizer.encode(context, add_special_tokens=False, verbose=False)
        together = tokenizer.encode(context + completion, add_special_tokens=False, verbose=False)
        if before and together[: len(before)] == before:
            return together[len(before) :]
    raise ValueError("the tokenizer cannot split its completion from the text before it: give it as token ids")


def _check_unicode(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from error


def ids_of(text: str, tokenizer: Any, *, templated: bool) -> list[int]:
    _check_unicode(text, "it")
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
