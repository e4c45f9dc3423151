"""Messages as OpenAI's clients and data sets write them, brought to the forms that chat templates read."""

import json
import numbers
from collections.abc import Collection, Mapping
from typing import Any

Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
SPELLINGS = {
    "human": "user",
    "ai": "assistant",
    "bot": "assistant",
    "chatbot": "assistant",
    "chatgpt": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function": "tool",
}
# Some families have these roles. To the others they mean one of the four.
FAMILY_ROLES = {"developer": "system", "ipython": "tool", "observation": "tool"}
# The key that holds the text, for each type of a content's part.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class Parts(list[str]):
    """The texts of a content's parts."""


def plain(value: Any) -> Any:
    """A client's reply is an object, which people append to their messages as it is."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def is_message(value: Any) -> bool:
    return isinstance(plain(value), Mapping) and "role" in plain(value)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a call, or of a tool, that has its name."""
    function = call.get("function")
    return function if isinstance(function, Mapping) else call


def with_function(call: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a call, or of a tool, with changes to the part that has its name."""
    if function_of(call) is call:
        return {**call, **changes}
    return {**call, "function": {**call["function"], **changes}}


def normalized(message: Mapping[str, Any], template_words: Collection[str]) -> Message:
    """The message with a usual role, its calls in `tool_calls`, and a content.

    `template_words` are the strings that the template spells out, among which are the roles that it knows.
    """
    if not message.keys() & {"content", "tool_calls", "function_call", "refusal"}:
        raise ValueError("each message needs a 'role' and a 'content'")
    # Templates ask whether a key is there, so one that says nothing must go.
    fields = {key: value for key, value in message.items() if value is not None and value != []}
    fields["role"] = _role(message.get("role"), template_words)

    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list | tuple) or not all(isinstance(plain(call), Mapping) for call in calls):
        raise ValueError("tool_calls must be a list of calls")
    calls = [plain(call) for call in calls]
    if "function_call" in fields:
        function = plain(fields.pop("function_call"))
        if function not in map(function_of, calls):
            calls.append({"type": "function", "function": function})
    if calls:
        fields["tool_calls"] = [_with_name_first(call) for call in calls]

    content = message.get("content")
    if content is None or content == "":
        content = fields.pop("refusal", "")
    fields["content"] = _content(content, fields["role"])
    return fields


def _with_name_first(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Mistral's templates print a call's function as it is. OpenAI's client puts the name last, and adds a key."""
    function = call.get("function")
    if not isinstance(function, Mapping) or "name" not in function:
        return call
    rest = {key: value for key, value in function.items() if key != "parsed_arguments"}
    return {**call, "function": {"name": function["name"], **rest}}


def _role(written: Any, template_words: Collection[str]) -> str:
    if not isinstance(written, str) or not written.strip():
        raise ValueError(f"{written!r} is not a role: use one of {', '.join(ROLES)}")
    role = written.strip().lower()
    if role in FAMILY_ROLES:
        return role if role in template_words else FAMILY_ROLES[role]
    if role in ROLES:
        return role
    return SPELLINGS.get(role, written)


def usual_role(message: Message) -> str:
    """One of `ROLES`, for a role that only some families have. Any other stays as it is."""
    role: str = message["role"]
    return FAMILY_ROLES.get(role, role)


def _content(content: Any, role: str) -> Any:
    """A string, `Parts`, or the data that a tool returned."""
    if isinstance(content, str | numbers.Number):
        return str(content)
    parts = [plain(part) for part in content] if isinstance(content, list | tuple) else [content]
    are_parts = parts and all(isinstance(part, Mapping) and str(part.get("type")) in TEXT_PARTS for part in parts)
    if FAMILY_ROLES.get(role, role) == "tool" and not are_parts:
        return content
    return Parts(map(_text_of_part, parts))


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = type(part).__name__
    if isinstance(part, Mapping):
        kind = str(part.get("type"))
        if kind in TEXT_PARTS and isinstance(part.get(TEXT_PARTS[kind]), str):
            return part[TEXT_PARTS[kind]]
    raise ValueError(f"content has a part of type {kind!r} without text, and jspec runs only text")


def text_of(message: Message) -> str:
    """The content of a message that is not a tool's, as one string."""
    content = message["content"]
    return "\n".join(content) if isinstance(content, Parts) else content


def shaped(message: Message, *, keep_parts: bool, json_arguments: bool, json_results: bool) -> Message:
    """Templates disagree on whether they read parts, and on what they turn into JSON themselves."""
    content = message["content"]
    if isinstance(content, Parts) and keep_parts:
        # In the other roles, some templates read only the first part.
        texts = content if message["role"] == "user" else [text_of(message)]
        content = [{"type": "text", "text": text} for text in texts]
    elif isinstance(content, Parts):
        content = text_of(message)
    elif json_results and not isinstance(content, str):
        content = to_json(content)

    result = message | {"content": content}
    if "tool_calls" in message:
        result["tool_calls"] = [shaped_call(call, json_arguments) for call in message["tool_calls"]]
    return result


def shaped_call(call: Mapping[str, Any], json_arguments: bool) -> Mapping[str, Any]:
    """The call with its arguments as JSON text, or as data."""
    arguments = function_of(call).get("arguments")
    if arguments is None or isinstance(arguments, str) == json_arguments:
        return call
    if json_arguments:
        return with_function(call, {"arguments": to_json(arguments)})
    try:
        return with_function(call, {"arguments": json.loads(arguments.strip() or "{}")})
    except (ValueError, RecursionError):  # a model may have written anything
        return call
