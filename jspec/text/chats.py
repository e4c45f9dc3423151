"""Messages as OpenAI's clients write them, rendered by chat templates that each expect a part of that."""

import contextlib
import itertools
import json
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Message = dict[str, Any]
PLACEHOLDER = "\ue000"  # Python would print it as an escape
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class Chat(list):
    """A record's prompt, `bare`, as messages with the record's system text and tools."""

    def __init__(self, messages: Sequence[Message], tools: Any, bare: Any) -> None:
        super().__init__(messages)
        self.tools, self.bare = tools, bare

    def __repr__(self) -> str:
        return f"Chat({list(self)!r}, {self.tools!r})"


def plain(value: Any) -> Any:
    """A client's reply is an object, which people append to their messages as it is."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def is_message(value: Any) -> bool:
    return isinstance(plain(value), Mapping) and "role" in plain(value)


def check_tools(name: str, tools: Any) -> None:
    if tools and not (isinstance(tools, list | tuple) and all(isinstance(x, Mapping) or callable(x) for x in tools)):
        raise ValueError(f"{name} must be a list of JSON schemas, or of functions")


def render(
    messages: Sequence[Any], tokenizer: Any, options: Mapping[str, Any], dropped: Callable[[str], None] | None = None
) -> str:
    """`dropped` is told of each part of the chat that the template leaves out."""
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    chat = [_message(plain(message), "developer" in str(tokenizer.chat_template)) for message in messages]

    def apply(chat: list[Message], **changes: Any) -> str:
        try:
            return tokenizer.apply_chat_template(chat, tokenize=False, **options | changes)
        except Exception as error:  # templates raise what they like
            raise ValueError(f"the chat template refused it: {error}") from error

    def attempt(chat: list[Message], **changes: Any) -> str:
        with contextlib.suppress(ValueError):
            return apply(chat, **changes)
        return ""

    def shows(key: str, chat: list[Message], text: str) -> bool:
        return all(key not in x for x in chat) or text != attempt([{k: x[k] for k in x if k != key} for x in chat])

    def suits(chat: list[Message]) -> bool:
        text = attempt(chat)
        return bool(text) and not any(repr(x) in text for x in _structures(chat)) and shows("tool_calls", chat, text)

    # Templates disagree on whether they read parts, and on what they turn into JSON themselves.
    probe = [{"role": "user", "content": [{"type": "text", "text": PLACEHOLDER}]}]
    with_parts = any(isinstance(x["content"], Parts) for x in chat) and PLACEHOLDER in attempt(probe)
    forms: list[list[Message]] = []
    for form in itertools.product((False, True), repeat=2):
        if (shaped := [_shaped(message, with_parts, *form) for message in chat]) not in forms:
            forms.append(shaped)
    suited = next(filter(suits, forms if len(forms) > 1 else ()), None)
    chat = suited or [_shaped(message, with_parts, True, True) for message in chat]
    text = apply(chat)
    if dropped is not None:
        if not shows("tool_calls", chat, text):
            dropped("tool_calls")
        if options.get("tools") and text == attempt(chat, tools=None):
            dropped("tools")
        for role in ("system", "tool"):
            changed = [x | {"content": PLACEHOLDER} if x["role"] == role else x for x in chat]
            if changed != chat and text == attempt(changed):
                dropped(f"{role} messages")
    return text


class Parts(list):
    """The texts of a content's parts."""


def _message(message: Mapping[str, Any], knows_developer: bool) -> Message:
    """Templates ask whether a key is there, so one that says nothing must go."""
    if not message.keys() & {"content", "tool_calls", "function_call", "refusal"}:
        raise ValueError("each message needs a 'role' and a 'content'")
    own = {key: value for key, value in message.items() if value is not None and (value != [] or key == "content")}
    if "function_call" in own:
        own.setdefault("tool_calls", [{"type": "function", "function": own.pop("function_call")}])
    if "tool_calls" in own:
        calls = own["tool_calls"]
        if not isinstance(calls, list | tuple) or not all(isinstance(plain(call), Mapping) for call in calls):
            raise ValueError("tool_calls must be a list of calls")
        own["tool_calls"] = list(map(plain, calls))
    renamed = {"function": "tool"} | ({} if knows_developer else {"developer": "system"})
    role = renamed.get(str(own.get("role")), own.get("role"))
    return own | {"role": role, "content": _content(own.get("content", own.get("refusal", "")), role)}


def _content(content: Any, role: Any) -> Any:
    """A string, `Parts`, or the data that a tool returned."""
    if isinstance(content, str | numbers.Number):
        return str(content)
    parts = [plain(part) for part in content] if isinstance(content, list | tuple) else [content]
    are_parts = parts and all(isinstance(x, Mapping) and str(x.get("type")) in TEXT_PARTS for x in parts)
    if role in ("tool", "ipython") and not are_parts:
        return content
    texts = Parts(x.get(TEXT_PARTS.get(str(x.get("type")))) if isinstance(x, Mapping) else x for x in parts)
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise ValueError(f"content has a part of type {kind!r} without text, and jspec runs only text")
    return texts


def _shaped(message: Message, with_parts: bool, json_calls: bool, json_results: bool) -> Message:
    def call(original: Mapping[str, Any]) -> Mapping[str, Any]:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # then it stays as it is
            function = original["function"]
            if json_calls != isinstance(arguments := function["arguments"], str):
                arguments = _json(arguments) if json_calls else json.loads(arguments)
            return {**original, "function": {**function, "arguments": arguments}}
        return original

    if isinstance(content := message["content"], Parts):
        texts = content if message["role"] == "user" else ["\n".join(content)]  # some read only a first part there
        content = [{"type": "text", "text": text} for text in texts] if with_parts else "\n".join(content)
    elif json_results and not isinstance(content, str):
        content = _json(content)
    if "tool_calls" not in message:
        return message | {"content": content}
    return message | {"content": content, "tool_calls": list(map(call, message["tool_calls"]))}


def _structures(chat: list[Message]) -> list[Any]:
    """What a template must not print as Python would."""
    calls = [call.get("function", call) for message in chat for call in message.get("tool_calls", ())]
    values = [*(x["content"] for x in chat), *(x.get("arguments") for x in calls if isinstance(x, Mapping))]
    return [x for x in values if isinstance(x, Mapping | list) and repr(x) != _json(x)]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
