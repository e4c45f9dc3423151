"""Grammars for calls of tools, in a family's own form."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jspec.text.chats import tool_schema
from jspec.text.constraints import lark, schemas
from jspec.text.constraints.arguments import GEMMA_QUOTE, GemmaWriter, ParameterWriter
from jspec.text.constraints.vocabulary import Vocabulary
from jspec.text.messages import function_of
from jspec.text.replies.forms import HARMONY_CALLS, MISTRAL_LIST, MISTRAL_SPACED_LIST, Calls

TOOL_NAME = re.compile(r"[\w.:/-]+")  # what every form can write without an escape
ANY_ARGUMENTS = {"type": "object"}
BARE_CALL_START = r'/\s*\{\s*"(?:name|type)"(?s:.*)/'
MISTRAL_ID = '/, "id": "[A-Za-z0-9]{9}"/'  # Its template writes one, and only some of its models do.
# gpt-oss's template names the tool before the channel. Left to itself, the model names it after.
HARMONY_BEFORE_NAME = "<|channel|>commentary to=functions."
HARMONY_AFTER_NAME = " <|constrain|>json<|message|>"


class Tool(NamedTuple):
    name: str
    parameters: str  # the schema of its arguments, as JSON


def tools_of(tools: Sequence[Any]) -> tuple[Tool, ...]:
    """From schemas in OpenAI's form or bare, and from Python's functions."""
    found = []
    for tool in tools:
        function = function_of(tool_schema(tool))
        name = function.get("name")
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise ValueError(f"tools has the name {name!r:.80}: name each tool with letters, digits and _ . : / -")
        parameters = function.get("parameters", function.get("input_schema")) or {"properties": {}}
        if not isinstance(parameters, Mapping):
            raise ValueError(f"the parameters of the tool {name} must be a JSON schema, as a mapping")
        try:
            found.append(Tool(name, json.dumps(_closed(parameters), ensure_ascii=False, allow_nan=False)))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the parameters of the tool {name} are not JSON ({error})") from None
    return tuple(found)


def _closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments are an object, and a function takes none but those that it lists, unless its schema says so."""
    if parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        return dict(parameters)
    closed = {"type": "object", **parameters}
    if "properties" in closed and set(closed.get("required", ())) <= set(closed["properties"]):
        closed.setdefault("additionalProperties", False)
    return closed


def marker_tokens(form: Calls, vocabulary: Vocabulary) -> frozenset[int]:
    """The tokens that give a call its structure, and so must be no part of its strings."""
    texts = [form.before_all, form.before_name, form.after_name, form.after_arguments, form.after_all]
    if form.arguments == "gemma":
        texts.append(GEMMA_QUOTE)
    return frozenset(piece for text in texts for piece in vocabulary.pieces(text) if isinstance(piece, int))


def text_without_calls(form: Calls) -> str:
    """A terminal."""
    if form.marker:
        return lark.text_without([form.marker])
    return f"{lark.text_without(['<|python_tag|>'])} & ~{BARE_CALL_START}"


class CallWriter:
    """Writes the calls that a reply may make: one, or with `several` as many as the form allows."""

    def __init__(self, rules: lark.Rules, form: Calls, tools: Sequence[Tool], *, several: bool) -> None:
        self._rules = rules
        self._form = form
        self._several = several and form.separator is not None
        self._arguments = {tool.name: self._arguments_of(tool) for tool in tools}

    def calls(self) -> str:
        """As the chat template writes them."""
        return f"{self._rules.text(self._form.before_all + self._form.before_name)} {self._from_the_first_name()}"

    def calls_in_any_spelling(self) -> str:
        """A model that is free to answer would seldom call in a spelling that is not its own."""
        if self._form != HARMONY_CALLS:
            return self.calls()
        return f"({self.calls()} | {self._rules.text(HARMONY_BEFORE_NAME)} {self._call(HARMONY_AFTER_NAME)})"

    def text_and_then_any_calls(self) -> str:
        text = text_without_calls(self._form)
        up_to_a_name = self._rules.until(text, self._form.before_all + self._form.before_name)
        return f"({self._rules.terminal(text)} | {up_to_a_name} {self._from_the_first_name()})"

    def _from_the_first_name(self) -> str:
        call = self._call(self._form.after_name)
        calls = call
        if self._several:
            calls += f" ({self._rules.text(f'{self._form.separator}{self._form.before_name}')} {call})*"
        return f"{calls} {self._rules.text(self._form.after_all)}"

    def _call(self, after_name: str) -> str:
        """From its name to its end."""
        end = self._rules.text(self._form.after_arguments)
        if self._form in (MISTRAL_LIST, MISTRAL_SPACED_LIST):
            end = f"{MISTRAL_ID}? {end}"
        calls = (
            f"{self._rules.text(name + after_name)} {arguments} {end}" for name, arguments in self._arguments.items()
        )
        return self._rules.rule(" | ".join(calls))

    def _arguments_of(self, tool: Tool) -> str:
        schema = json.loads(tool.parameters)
        try:
            if self._form.arguments == "json":
                return self._rules.rule(lark.json_as_in_templates(schemas.prepared(schema)))
            if self._form.arguments == "gemma":
                return GemmaWriter(self._rules, schema, [GEMMA_QUOTE, self._form.after_arguments]).arguments()
            return ParameterWriter(
                self._rules, schema, ["</parameter>", *self._form.after_arguments.split()]
            ).arguments()
        except RecursionError:
            raise ValueError(f"the parameters of the tool {tool.name} are nested too deeply: flatten them") from None
        except ValueError as error:
            raise ValueError(f"the tool {tool.name}: {error}") from None
