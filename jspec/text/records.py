"""From one record of a prompt file to a prompt."""

import json
from collections.abc import Sequence
from typing import Any

from jspec.text.chats import Chat
from jspec.text.messages import SPELLINGS

KEYS = ("prompt", "messages", "tokens", "conversations")
# Training looks for the assistant's turns by their role. `function` is left to the chat, as a stored corpus has it.
ROLE_NAMES = {name: role for name, role in SPELLINGS.items() if name != "function"} | {"observation": "tool"}


class Text(str):
    """From a record's `text`: something to learn from as it is, and no prompt."""


def lowered(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def is_one_prompt(items: list[Any]) -> bool:
    def is_message(item: Any) -> bool:
        keys = lowered(item).keys() if isinstance(item, dict) else set()
        return bool(keys & {"role", "from"}) and not keys & {*KEYS, "text"}

    return bool(items) and all(isinstance(x, int) or is_message(x) for x in items)


def prompt_of(record: Any, where: str, keys: Sequence[str]) -> Any:
    """The prompt of a record, which is under one of `keys` if the record is a mapping."""
    try:
        if not isinstance(record, dict):
            return _prompt(record)
        prompt = _prompt(_value(record, keys))
        return _with_setting(prompt, _one_of(record, "system", "system_prompt"), _tools(record))
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def with_default_system(prompt: Any, system: str, where: str) -> Any:
    """Puts a system message before a prompt that has none."""
    first = prompt[0] if isinstance(prompt, list) else None
    if isinstance(first, dict) and first["role"] in ("system", "developer"):
        return prompt
    try:
        return _with_setting(prompt, system, getattr(prompt, "tools", None))
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _value(record: dict[str, Any], keys: Sequence[str]) -> Any:
    names = {key: key.strip().lower() for key in record}
    candidates = [key for key in record if names[key] in keys]
    if not candidates:
        found = f"has only {', '.join(record)}" if record else "is empty"
        raise ValueError(f"the record {found}, but needs exactly one of {', '.join(keys)}")
    present = [key for key in candidates if record[key] is not None]
    if not present:
        raise ValueError(f"{candidates[0]} is null")
    # Each of these is a field like any other if the record has a prompt besides.
    counts = [key for key in present if names[key] not in ("prompt", "text") and _is_count(record[key])]
    texts = [key for key in present if names[key] == "text"]
    for unlikely in (counts, texts):
        others = [key for key in present if key not in unlikely]
        if others:
            present = others
    if len(present) > 1:
        raise ValueError(f"the record has both {present[0]} and {present[1]}: keep one, and rename the other")
    [key] = present
    if names[key] == "text" and isinstance(record[key], str):
        return Text(record[key])
    return record[key]


def _is_count(value: Any) -> bool:
    """Data sets note how many `tokens` or `messages` a record has: as a number, as its digits, or as several."""
    if isinstance(value, dict):
        return all(map(_is_count, value.values()))
    if isinstance(value, str):
        return not any(character.isalpha() for character in value)
    return isinstance(value, int | float)


def _one_of(fields: dict[str, Any], *names: str) -> Any:
    """The value under any of some names for one thing, in any case. Two that differ are an error."""
    keys = [key for key in fields if key.strip().lower() in names and fields[key]]
    for other in keys[1:]:
        if fields[other] != fields[keys[0]]:
            raise ValueError(f"{keys[0]} and {other} mean the same, but differ: keep one")
    return fields[keys[0]] if keys else None


def _tools(record: dict[str, Any]) -> Any:
    tools = _decoded("tools", _one_of(record, "tools"))
    functions = _one_of(record, "functions")  # OpenAI's older name
    if isinstance(functions, str) and functions.lstrip().startswith("["):
        functions = _decoded("functions", functions)
    if not isinstance(functions, list) or not functions:
        return tools
    wrapped = [{"type": "function", "function": function} for function in functions]
    if tools and tools not in (wrapped, functions):
        raise ValueError("tools and functions mean the same, but differ: keep one")
    return tools or wrapped


def _prompt(value: Any) -> Any:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return [_message(item) for item in value]
    if not isinstance(value, str | list) or not value:
        raise ValueError(f"{value!r} is not a prompt: give text, messages or token ids")
    return value


def _message(record: dict[str, Any]) -> dict[str, Any]:
    fields = lowered(record)
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))
    content = _one_of(record, "content", "value") or content
    is_empty = content is None and not fields.keys() & {"tool_calls", "function_call", "refusal"}
    if not isinstance(role, str) or is_empty:
        raise ValueError("each message needs a role and a content")
    if role == "function_call":
        calls = _decoded("a function_call", content)
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        return {"role": "assistant", "content": None, "tool_calls": calls}
    role = role.strip().lower()
    return fields | {"role": ROLE_NAMES.get(role, role), "content": content}


def _with_setting(prompt: Any, system: Any, tools: Any) -> Any:
    """Adds what a record says beside its prompt: the system's text, and the tools."""
    if not (system or tools):
        return prompt
    if isinstance(prompt, Text) or (isinstance(prompt, list) and not isinstance(prompt[0], dict)):
        raise ValueError(f"{'system' if system else 'tools'} needs a chat, and has no place in token ids or plain text")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    if system and messages[0]["content"] != system:
        raise ValueError("the record has both system and another system message: keep one")
    return Chat(messages, tools, prompt)


def _decoded(name: str, value: Any) -> Any:
    """Tables, and many data sets, keep JSON inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{name} is not valid JSON") from None
