"""From messages to text. The model reads all of a chat, or the chat is refused."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jspec.text.family_forms import REWRITES
from jspec.text.messages import Message, Parts, function_of, normalized, plain, shaped, to_json
from jspec.text.omissions import Omission, omissions
from jspec.text.replies.history import amended, with_replies_as_written
from jspec.text.templates import Template

PLACEHOLDER = "\ue000"  # Python would print it as an escape


class Chat(list):
    """A record's prompt, `bare`, as messages with the record's system text and tools."""

    def __init__(self, messages: Sequence[Message], tools: Any, bare: Any) -> None:
        super().__init__(messages)
        self.tools = tools
        self.bare = bare

    def __repr__(self) -> str:
        return f"Chat({list(self)!r}, {self.tools!r})"


class Rendering(NamedTuple):
    text: str
    omissions: list[Omission]


def check_tools(name: str, tools: Any) -> None:
    if tools and not (isinstance(tools, list | tuple) and all(isinstance(x, Mapping) or callable(x) for x in tools)):
        raise ValueError(f"{name} must be a list of JSON schemas, or of functions")


def render(messages: Sequence[Any], tokenizer: Any, options: Mapping[str, Any], *, excerpt: bool = False) -> str:
    """The text of a chat. What the template leaves out is written in the family's own form, or else refused.

    An `excerpt` is rendered only to find a place in a whole chat, so the template may leave out parts of it.
    """
    if tools := options.get("tools"):
        check_tools("tools", tools)
        options = {**options, "tools": [tool_schema(tool) for tool in tools]}
    template = Template(tokenizer, options)
    chat = [normalized(plain(message), template.words) for message in messages]
    source = amended(template.source, chat, has_tools=bool(tools))
    if source != template.source:
        template = Template(tokenizer, {**options, "chat_template": source})
    chat = with_replies_as_written(chat, template)

    best = _rendering(chat, template)
    for rewrite in REWRITES:
        if not best.omissions:
            break
        rewritten = rewrite(chat, template)
        if rewritten == chat:
            continue
        try:
            rendering = _rendering(rewritten, template)
        except ValueError:
            continue
        if len(rendering.omissions) < len(best.omissions):
            chat = rewritten
            best = rendering

    if best.omissions and not excerpt:
        omission = best.omissions[0]
        raise ValueError(f"the chat template leaves out {omission.what}: {omission.way_out}")
    return best.text


def tool_schema(tool: Any) -> Mapping[str, Any]:
    """A tool is given as its schema, or as a function with type hints and a docstring."""
    if isinstance(tool, Mapping):
        return tool
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers' own types, for a missing docstring or type hint
        raise ValueError(f"tools has a function that cannot be described: {error}") from error


def _rendering(chat: list[Message], template: Template) -> Rendering:
    """The chat in the shape of which the template leaves out least, and prints nothing as Python would."""
    *shapes, all_text = _shapes(chat, template)
    renderings = []
    for shape in shapes:
        try:
            text = template.apply(shape)
            if not any(repr(data) in text for data in _data_in(shape)):
                renderings.append(Rendering(text, omissions(shape, template)))
        except ValueError:
            continue
        if renderings and not renderings[-1].omissions:
            return renderings[-1]
    try:
        renderings.append(Rendering(template.apply(all_text), omissions(all_text, template)))
    except ValueError:
        if not renderings:
            raise
    return min(renderings, key=lambda rendering: len(rendering.omissions))


def _shapes(chat: list[Message], template: Template) -> list[list[Message]]:
    """The different shapes of a chat. The last has all its data as JSON text."""
    part_choices = [False]
    if any(isinstance(message["content"], Parts) for message in chat):
        probe = [{"role": "user", "content": [{"type": "text", "text": PLACEHOLDER}]}]
        if PLACEHOLDER in template.attempt(probe):
            part_choices = [True, False]

    shapes = []
    for keep_parts, json_arguments, json_results in itertools.product(part_choices, (False, True), (False, True)):
        shape = [
            shaped(message, keep_parts=keep_parts, json_arguments=json_arguments, json_results=json_results)
            for message in chat
        ]
        if shape not in shapes:
            shapes.append(shape)
    return shapes


def _data_in(chat: list[Message]) -> list[Any]:
    """The contents and arguments that Python prints otherwise than JSON does."""
    values = [message["content"] for message in chat]
    values += [function_of(call).get("arguments") for message in chat for call in message.get("tool_calls", ())]
    return [value for value in values if isinstance(value, Mapping | list) and repr(value) != to_json(value)]
