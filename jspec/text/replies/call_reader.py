"""From the text of a call to a call in OpenAI's form."""

import hashlib
import json
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import referencing
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from jspec.text.messages import function_of, with_function
from jspec.text.replies.forms import Field, pattern_of

ID_LENGTH = 9  # Mistral's templates take no other
ID_CHARACTERS = string.ascii_letters + string.digits
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}

GEMMA_WORD = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|(?<=[{,])\s*(?P<key>[^\s{}\[\],:"<][^{}\[\],:"<]*):|\bNone\b',
    re.DOTALL,
)
WHOLE_PARAMETERS = re.compile(
    r"<tool_call>\s*<function=[^<>\n]+>(?:\s*<parameter=[^<>\n]+>(?>.*?</parameter>))*\s*</function>\s*(</tool_call>)?",
    re.DOTALL,
)


class WrittenCall(NamedTuple):
    name: str
    arguments: str  # a JSON object
    id: str  # if the model wrote one, as Mistral's do


class CallReader:
    """Reads the calls that one field of a response template describes."""

    def __init__(self, field: Field, tools: Sequence[Mapping[str, Any]], syntax: str | None) -> None:
        """`syntax` is that of `Calls.arguments`, or None for a field from a tokenizer's own template."""
        self._syntax = syntax
        self.tool_names = [function_of(tool).get("name") for tool in tools]
        self._is_json = field.get("content") == "json"
        # JSON has types of its own. transformers would change them, and the chat would then differ from the reply.
        self._tools: list[Any] = [] if self._is_json else [_with_plain_types(tool) for tool in tools]

        field = {**field, "repeats": False, "optional": True}
        self._close = pattern_of(field, "close")
        if self._close is not None:
            # transformers would end the call at a closing marker within one of its strings.
            field.pop("close", None)
            field["close_pattern"] = rf"(?:{self._close})\Z"
        self._template = {"start_anchor_pattern": r"\A", "fields": {"calls": field, "other_text": {}}}

    def read(self, text: str) -> list[WrittenCall]:
        """The calls that `text` consists of, or none if any part of it is malformed or missing."""
        from transformers.utils.chat_parsing import parse_response

        if not self.tool_names or not self._may_be_whole(text):
            return []
        if self._syntax == "gemma":
            text = GEMMA_WORD.sub(_gemma_word_as_json, text)
        try:
            parsed = parse_response(text, self._template, prefix="", tools=self._tools)
            if "other_text" in parsed:
                return []
            calls = parsed["calls"] if isinstance(parsed["calls"], list) else [parsed["calls"]]
            return [self._written_call(call) for call in calls]
        except (ValueError, KeyError, OverflowError, RecursionError):
            return []

    def _may_be_whole(self, text: str) -> bool:
        """transformers skips what it cannot read between tags, and takes a call that was cut off for a shorter one."""
        import regex  # the dialect of response templates

        if self._syntax == "parameters":
            return WHOLE_PARAMETERS.fullmatch(text) is not None
        if self._is_json or self._close is None:
            return True
        return regex.search(rf"(?:{self._close})\Z", text, regex.DOTALL) is not None

    def _written_call(self, call: Any) -> WrittenCall:
        if not isinstance(call, Mapping):
            raise ValueError("a call is an object")
        function = function_of(call)
        name = function.get("name")
        if not isinstance(name, str) or not name:
            raise ValueError("a call has a name")

        arguments = function.get("arguments", function.get("parameters"))
        if function.keys() == {"name"} and name in self.tool_names:
            arguments = {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(arguments, Mapping):
            raise ValueError("a call's arguments are an object")

        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()  # an escape may have made half of a surrogate pair, which no client could be sent
        return WrittenCall(name, text, str(call.get("id", "")))


class CallIds:
    """Gives ids that are the same whenever a prompt gets the same reply, and that are new to the chat."""

    def __init__(self, prompt: str) -> None:
        self._prompt = prompt
        self._given: list[str] = []

    def new(self, call: WrittenCall) -> str:
        # The model's own id is kept if it can be, so that the next prompt has the tokens of this reply.
        is_valid = len(call.id) == ID_LENGTH and set(call.id) <= set(ID_CHARACTERS)
        if is_valid and call.id not in self._given and call.id not in self._prompt:
            call_id = call.id
        else:
            digest = hashlib.sha256(json.dumps([self._prompt, len(self._given), call]).encode()).digest()
            call_id = "".join(ID_CHARACTERS[byte % len(ID_CHARACTERS)] for byte in digest[:ID_LENGTH])
        self._given.append(call_id)
        return call_id


def _gemma_word_as_json(word: re.Match[str]) -> str:
    """transformers reads this syntax too, but not a key such as `content-type`, nor the template's `None`."""
    if word["string"] is not None:
        return json.dumps(word["string"])
    if word["key"] is not None:
        return json.dumps(word["key"].strip()) + ":"
    return "null" if word[0] == "None" else word[0]


def _with_plain_types(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """The tool with a list of types for each parameter. transformers finds no type behind `$ref` or in an `enum`."""
    parameters = function_of(tool).get("parameters")
    if not isinstance(parameters, Mapping) or not isinstance(parameters.get("properties"), Mapping):
        return dict(tool)
    properties = {key: {"type": _types(schema, parameters)} for key, schema in parameters["properties"].items()}
    return with_function(tool, {"parameters": {"properties": properties}})


def _types(schema: Any, root: Mapping[str, Any], followed: tuple[str, ...] = ()) -> list[str]:
    """The JSON types that a schema names. `followed` are the references that led to it."""
    if not isinstance(schema, Mapping):
        return []
    types = [name for name in _listed(schema.get("type")) if isinstance(name, str)]
    if schema.get("nullable"):
        types.append("null")
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    types += [JSON_TYPES.get(type(value), "null") for value in values]
    for keyword in ("anyOf", "oneOf", "allOf"):
        for member in _listed(schema.get(keyword)):
            types += _types(member, root, followed)

    reference = schema.get("$ref")
    if isinstance(reference, str) and reference not in followed:
        registry: referencing.Registry = referencing.Registry().with_resource("", DRAFT202012.create_resource(root))
        try:
            target = registry.resolver().lookup(reference).contents
        except (Unresolvable, ValueError, TypeError, AttributeError):  # the schema of a tool may be malformed
            return types
        types += _types(target, root, (*followed, reference))
    return types


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
