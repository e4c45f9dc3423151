"""Sorts the text of a reply, whole or in pieces, into reasoning, content and calls. Nothing is ever taken back.

transformers' response parser finds the regions. It raises at a malformed call, and drops the markers around it. So it
is given each call as one delimiter, markers and all, which `CallReader` then reads or leaves as content.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from jspec.text.replies.call_reader import CallIds, CallReader
from jspec.text.replies.forms import HARMONY_FIELDS, REASONING_KEYS, Field, ReplyForm, pattern_of

# For each syntax of arguments, a value within which a marker is only text. It may be cut off by the end of the reply.
JSON_STRING = r'"(?:[^"\\\n]++|\\.?)*+"?'
OPAQUE_VALUES = {
    "json": JSON_STRING,
    "parameters": r"<parameter=.*?(?:</parameter>|\Z)",
    "gemma": r'<\|"\|>.*?(?:<\|"\|>|\Z)',
}


class Function(TypedDict):
    name: str
    arguments: str  # a JSON object


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: Function


class StreamedToolCall(ToolCall):
    index: int


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None  # None if there are only calls
    reasoning: str | None
    tool_calls: list[ToolCall]


@dataclass
class Parsed:
    """What some text has added to a message."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[StreamedToolCall] = field(default_factory=list)

    def message(self) -> AssistantMessage:
        calls = [ToolCall(id=call["id"], type="function", function=call["function"]) for call in self.tool_calls]
        content = None if calls and not self.content else self.content
        return AssistantMessage(role="assistant", content=content, reasoning=self.reasoning or None, tool_calls=calls)


class ReplyParser:
    """Parses one reply to `prompt`. With no `tools`, nothing is a call.

    A `constrained` answer keeps to a schema or a pattern, so once it has begun, any marker in it is content.
    """

    def __init__(
        self, form: ReplyForm, prompt: str, tools: Sequence[Mapping[str, Any]] = (), constrained: bool = False
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._constrained = constrained
        self._content = _Prose()
        self._reasoning = _Prose()
        self._ids = CallIds(prompt)
        self._calls_made = 0
        self._call_reader: CallReader | None = None

        syntax = None
        if form.response_template is None and form.calls is not None:
            syntax = form.calls.arguments
        fields = _fields(form)
        # Where content has a header, that of a call must be recognised even with no tools, or it would pass for one.
        finds_calls = bool(tools) or _is_marked(fields.get("content", {}))
        regions = {}
        for name, spec in fields.items():
            if name != "tool_calls":
                regions[name] = _text_region(name, spec, constrained)
            elif finds_calls and _is_marked(spec):
                regions[name] = _call_region(spec, syntax)
                self._call_reader = CallReader(spec, tools, syntax)
        # transformers drops what is outside every region. Only a tokenizer's own template may mean it to.
        drops_other_text = form.response_template is not None and "content" in regions
        if not drops_other_text and all(map(_is_marked, regions.values())):
            regions["other_text"] = {}
        self._regions = ResponseParser({"start_anchor_pattern": r"\A", "fields": regions}, prefix=form.written(prompt))
        self._marked = {name for name, region in regions.items() if _is_marked(region)}

    def feed(self, text: str, final: bool = False) -> Parsed:
        """What `text` adds. An ending that may begin a marker is held back, and so is a call until it is whole."""
        events = self._regions.feed(text)
        if final:
            events += self._regions.finalize()[1]

        parsed = Parsed()
        for event in events:
            name = event["field"]
            if name == "tool_calls":
                if event["type"] == "region_close":
                    self._add_calls(event["value"], parsed)
            elif event["type"] == "region_chunk":
                if name in REASONING_KEYS:
                    parsed.reasoning += self._reasoning.add(event["text"])
                else:
                    parsed.content += self._content.add(event["text"])
            elif name in REASONING_KEYS:
                parsed.reasoning += self._reasoning.pass_marker()
                parsed.content += self._content.pass_marker()
            elif name in self._marked and event["type"] == "region_open" and self._content.begun:
                parsed.content += self._content.pass_marker()
        if final:
            parsed.content += self._content.finish()
        return parsed

    def _add_calls(self, text: str, parsed: Parsed) -> None:
        assert self._call_reader is not None
        calls = self._call_reader.read(text)
        if self._constrained:
            # Llama's calls are bare JSON, so an answer may look like one.
            names_other_tool = any(call.name not in self._call_reader.tool_names for call in calls)
            if self._content.begun or names_other_tool:
                calls = []
        if not calls:
            parsed.content += self._content.add(text)
            return
        parsed.content += self._content.pass_marker()
        for call in calls:
            function = Function(name=call.name, arguments=call.arguments)
            streamed = StreamedToolCall(
                index=self._calls_made, id=self._ids.new(call), type="function", function=function
            )
            parsed.tool_calls.append(streamed)
            self._calls_made += 1


class _Prose:
    """The content or the reasoning. Line breaks beside a marker belong to the marker, and are left out.

    Parts that markers keep apart are joined by a line break.
    """

    def __init__(self) -> None:
        self.begun = False
        self._after_marker = False
        self._spaces = ""  # held back until it is known what follows them

    def add(self, text: str) -> str:
        text = self._spaces + text
        words = text.rstrip()
        self._spaces = text[len(words) :]
        if not words:
            return ""
        if self._after_marker:
            words = words.lstrip("\n")
            if self.begun:
                words = "\n" + words
        self.begun = True
        self._after_marker = False
        return words

    def pass_marker(self) -> str:
        spaces = self.finish().rstrip("\n") if self.begun else ""
        self._spaces = ""
        self._after_marker = True
        return spaces

    def finish(self) -> str:
        return "" if self._after_marker else self._spaces


def _fields(form: ReplyForm) -> Mapping[str, Field]:
    """The fields of the form's response template."""
    if form.response_template is not None:
        return form.response_template["fields"]
    fields: dict[str, Field] = {}
    if form.answer_header:
        fields |= HARMONY_FIELDS
    elif form.thinking is not None:
        # Only a reply's first words open a thinking. Later, the marker is something that the answer talks about.
        opening = _at_start(re.escape(form.thinking.open))
        fields["reasoning"] = {"open_pattern": opening, "close": form.thinking.close}
    if form.calls is not None:
        fields["tool_calls"] = form.calls.field
    return fields


def _is_marked(spec: Field) -> bool:
    """Whether a field has an opening delimiter. One that has none takes the text outside the others."""
    return pattern_of(spec, "open") is not None


def _at_start(pattern: str) -> str:
    return rf"\A\s*(?:{pattern})"


def _text_region(name: str, spec: Field, constrained: bool) -> Field:
    """Only the delimiters of a field, so that its text is streamed as it is."""
    region = {key: spec[key] for key in ("open", "open_pattern", "close", "close_pattern") if key in spec}
    region["transform"] = "{content}"  # without one, transformers refuses a pattern that has a named group
    if not constrained:
        return region
    if name not in REASONING_KEYS:
        return {key: value for key, value in region.items() if not key.startswith("close")}
    if (opening := pattern_of(region, "open")) is not None:
        region.pop("open", None)
        region["open_pattern"] = _at_start(opening)
    return region


def _call_region(spec: Field, syntax: str | None) -> Field:
    """A field whose opening delimiter is all of a call, to its closing marker or else to the end of the reply."""
    opening = pattern_of(spec, "open")
    closing = pattern_of(spec, "close")
    if syntax is None and spec.get("content") == "json":
        syntax = "gemma" if spec.get("content_args", {}).get("string_delims") else "json"

    if closing is None:
        call = rf"(?:{opening}).*"
    else:
        step = rf"(?!{closing})."
        if syntax is not None:
            step = rf"{OPAQUE_VALUES[syntax]}|{step}"
        call = rf"(?:{opening})(?>{step})*+(?:{closing}|\Z)"
    return {"open_pattern": rf"(?P<whole_call>{call})", "close_pattern": "", "transform": "{whole_call}"}
