"""Finds what a chat template leaves out. Each piece of a chat gets a mark, which must come out of the template."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jspec.text.messages import ROLES, Message, function_of, usual_role, with_function
from jspec.text.templates import Template

# Families drop the thinking of earlier turns on purpose, and were trained so.
THINKING_KEYS = ("reasoning", "reasoning_content", "reasoning_details", "thinking", "thinking_blocks")
# What clients and data sets note about a message, and nobody means the model to read.
BOOKKEEPING_KEYS = (
    *("id", "uuid", "message_id", "tool_call_id", "call_id", "type", "status", "model", "finish_reason", "weight"),
    *("timestamp", "created_at", "metadata", "annotations", "cache_control", "provider_specific_fields"),
    "parsed",  # the content again, as OpenAI's client has read it
)
# Letters and digits come through a template's JSON, and through its trimming, as they are.
MARK = re.compile(r"jspecmark\d+x")
QUOTED_CHARACTERS = 40
OTHER_MODEL = "or use a model whose template has a place for"


class Omission(NamedTuple):
    what: str
    way_out: str
    beside_calls: int | None = None  # for the content of a message that has calls, the index of that message


def omissions(chat: list[Message], template: Template) -> list[Omission]:
    """What the model would not read of a chat and its tools. It is a `ValueError` if the template refuses the chat."""
    marker = _Marker(template)
    changes = {}
    if tools := template.options.get("tools"):
        changes["tools"] = [marker.tool(tool) for tool in tools]
    marked = [marker.message(message, index, index == len(chat) - 1) for index, message in enumerate(chat)]
    written = set(MARK.findall(template.apply(marked, **changes).lower()))

    found = []
    for mark, omission in marker.marks.items():
        if mark in written:
            continue
        # gpt-oss takes the text beside a call for thinking: it writes it until the turn has its final answer.
        if omission.beside_calls is not None:
            until_call = marked[: omission.beside_calls + 1]
            if mark in template.attempt(until_call, add_generation_prompt=True, continue_final_message=False):
                continue
        found.append(omission)
    return found


class _Marker:
    """Makes marked copies, and keeps what the absence of each mark would mean."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self.marks: dict[str, Omission] = {}

    def tool(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        function = function_of(tool)
        name = function.get("name")
        way_out = f"leave out tools and describe them in a message, {OTHER_MODEL} them"
        if not isinstance(name, str):
            return self._marked(tool, Omission("tools that have no name", way_out))
        changes = {"name": self._marked(name, Omission(f"tools, such as {name!r}", way_out))}
        if description := function.get("description"):
            changes["description"] = self._marked(description, Omission(f"the description of {name!r}", way_out))
        return with_function(tool, changes)

    def message(self, message: Message, index: int, is_last: bool) -> Message:
        marked = dict(message)
        role = message["role"]
        if role not in ROLES and role not in self._template.words:
            # Such a template may skip the message, or pass it off as another role's.
            unknown = Omission(f"the role {role!r}", f"use one of {', '.join(ROLES)}")
            marked["role"] = self._marked(role, unknown)
        marked["content"] = self._content(message, index)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        for key, value in message.items():
            if self._is_for_the_model(key, message, is_last) and _has_text(value):
                what = f"the key {key!r} of {_described(message)}"
                unread = Omission(what, "move its text into the content, or remove it")
                marked[key] = self._marked(value, unread)
        return marked

    def _is_for_the_model(self, key: str, message: Message, is_last: bool) -> bool:
        if key in ("role", "content", "tool_calls", *BOOKKEEPING_KEYS):
            return False
        if key in ("name", "tool_name") and usual_role(message) == "tool":  # the call has it too
            return False
        if key in THINKING_KEYS and message["role"] == "assistant":
            return is_last and bool(self._template.options.get("continue_final_message"))
        return True

    def _content(self, message: Message, index: int) -> Any:
        role = usual_role(message)
        what = _described(message)
        if "tool_calls" in message:
            way_out = "give that text a message of its own, or remove it"
            omission = Omission(f"the content beside the tool_calls of {what}", way_out, beside_calls=index)
        elif role == "system" and index > 0:
            omission = Omission(what, "move its text into the first system message, or into a user's")
        elif role == "user":
            omission = Omission(what, f"join it to another message, {OTHER_MODEL} it")
        else:
            omission = Omission(what, f"move its text into a user's message, {OTHER_MODEL} it")

        content = message["content"]
        if isinstance(content, list):  # a template may read only some of the parts
            return [self._marked(part, omission) for part in content]
        return self._marked(content, omission)

    def _call(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = function_of(call)
        name = function.get("name")
        way_out = f"write the call in the content as the model would, {OTHER_MODEL} it"
        if not name or not isinstance(name, str):
            return self._marked(call, Omission("tool_calls that have no name", way_out))
        changes = {"name": self._marked(name, Omission(f"tool_calls, such as {name!r}", way_out))}
        for key in ("arguments", "parameters"):
            if function.get(key) and function[key] != "{}":
                omission = Omission(f"the {key} of a call of {name!r}", "give a JSON object under 'arguments'")
                changes[key] = self._marked(function[key], omission)
        return with_function(call, changes)

    def _marked(self, value: Any, omission: Omission) -> Any:
        if isinstance(value, str) and not value.strip():
            return value
        if isinstance(value, Mapping) and value.get("type") == "text" and not _has_text(value.get("text", "data")):
            return value
        mark = f"jspecmark{len(self.marks)}x"
        self.marks[mark] = omission
        return _with_mark(value, mark)


def _described(message: Message) -> str:
    """By its first words, since a chat that has been rewritten has other numbers than the user's."""
    content = message["content"]
    if isinstance(content, list) and content and isinstance(content[0], Mapping):
        content = content[0].get("text", content)
    text = str(content)
    if len(text) > QUOTED_CHARACTERS:
        text = text[:QUOTED_CHARACTERS] + "..."
    return f"the {message['role']} message {text!r}"


def _with_mark(value: Any, mark: str) -> Any:
    """A text is marked at both ends, since a template may cut thinking from either."""
    if isinstance(value, Mapping):
        marked = {key: item if key == "type" else _with_mark(item, mark) for key, item in value.items()}
        return marked | {mark: mark}
    if isinstance(value, list | tuple):
        return [_with_mark(item, mark) for item in value] or [mark]
    return f"{mark}{value}{mark}"


def _has_text(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_text, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_text, value))
    return isinstance(value, str) and bool(value.strip())
