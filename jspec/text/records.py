"""From one record of a prompt file to a prompt."""

import json
from collections.abc import Sequence
from typing import Any

from jspec.text.chats import Chat

KEYS = ("prompt", "messages", "tokens", "conversations")
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's names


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
    try:
        if not isinstance(record, dict):
            return _prompt(record)
        fields = lowered(record)
        return _with_setting(_prompt(_value(record, keys)), fields.get("system") or fields.get("system_prompt"), fields)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _value(record: dict[str, Any], keys: Sequence[str]) -> Any:
    present = [key for key in record if key.strip().lower() in keys and record[key] is not None]
    present = [key for key in present if key.strip().lower() != "text"] or present
    if not present and (nulls := [key for key in record if key.strip().lower() in keys]):
        raise ValueError(f"{nulls[0]} is null")
    if len(present) != 1:
        found = f"has only {', '.join(record)}" if record else "is empty"
        found = f"has both {present[0]} and {present[1]}" if present else found
        raise ValueError(f"the record {found}, but needs exactly one of {', '.join(keys)}")
    value = record[present[0]]
    return Text(value) if present[0].strip().lower() == "text" and isinstance(value, str) else value


def _prompt(value: Any) -> Any:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return [_message(item) for item in value]
    if not isinstance(value, str | list) or not value:
        raise ValueError(f"{value!r} is not a prompt: give text, messages or token ids")
    return value


def _message(record: dict[str, Any]) -> dict[str, Any]:
    fields = lowered(record)
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    is_empty = content is None and not fields.keys() & {"tool_calls", "function_call", "refusal"}
    if not isinstance(role, str) or is_empty:
        raise ValueError("each message needs a role and a content")
    if role == "function_call":
        calls = _decoded("a function_call", content)
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        return {"role": "assistant", "content": None, "tool_calls": calls}
    return fields | {"role": ROLES.get(role.lower(), role.lower()), "content": content}


def _with_setting(prompt: Any, system: Any, fields: dict[str, Any]) -> Any:
    """Adds what a record says beside its prompt: the system's text, and the tools."""
    tools = _decoded("tools", fields.get("tools") or None)
    if not tools and isinstance(functions := fields.get("functions"), list):  # OpenAI's older name
        tools = [{"type": "function", "function": function} for function in functions]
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
