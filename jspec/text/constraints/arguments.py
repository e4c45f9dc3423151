"""Grammars for a call's arguments, in the families that do not write them as JSON.

llguidance reads a schema only as JSON, so here its objects, arrays and strings are walked. `schemas.prepared` has by
then left only plain types and enums, under `anyOf` and `$ref`.
"""

import abc
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from jspec.text.constraints import lark, schemas

Schema = Mapping[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
BARE_KEY = re.compile(r"[\w.$@-]+")
FREE_KEY = "/[A-Za-z0-9_][A-Za-z0-9_-]*/"
GEMMA_QUOTE = '<|"|>'
PARAMETER_END = "\n</parameter>\n"


class Property(NamedTuple):
    key: str
    schema: Schema | bool
    is_required: bool


class ArgumentWriter(abc.ABC):
    """What the two forms share, for one tool. The `closers` would end a call, so they may be in no string."""

    def __init__(self, rules: lark.Rules, parameters: Schema, closers: Collection[str]) -> None:
        self.rules = rules
        self.root = schemas.prepared(parameters)
        self.closers = closers

    def arguments(self) -> str:
        objects = [self.members(branch) for branch in self.branches(self.root) if branch.get("type") == "object"]
        if not objects:
            raise _refusal("parameters that are not an object")
        return self.rules.rule(" | ".join(objects))

    @abc.abstractmethod
    def members(self, schema: Schema) -> str:
        """An expression for the objects of a schema."""

    def branches(self, schema: Schema | bool) -> Iterator[Schema]:
        """Schemas that together allow what this one does. A string, an array or an object has its `type`."""
        if not isinstance(schema, Mapping):
            if schema:
                yield from self.branches({})
        elif "$ref" in schema:
            yield from self.branches(self.root["$defs"][schema["$ref"].rpartition("/")[2]])
        elif "anyOf" in schema:
            for branch in schema["anyOf"]:
                yield from self.branches(branch)
        elif "enum" in schema:
            yield from _constants_by_type(schema["enum"])
        elif "type" in schema:
            yield {key: value for key, value in schema.items() if key not in ("$defs", "x-guidance")}
        else:
            yield from ({"type": name} for name in TYPES)

    def string(self, schema: Schema) -> str:
        """A terminal for a string's own text, with no quotes or escapes."""
        return " & ".join([lark.text_without(self.closers), *_string_terms(schema)])

    def properties(self, schema: Schema) -> list[Property]:
        for keyword in ("minProperties", "maxProperties"):
            if keyword in schema:
                raise _refusal(keyword)
        listed = {key: value for key, value in schema.get("properties", {}).items() if value is not False}
        for key in listed:
            if not BARE_KEY.fullmatch(key):
                raise _refusal(f"the key {key!r}")
        return [Property(key, value, key in schema.get("required", ())) for key, value in listed.items()]

    def free_keys(self, schema: Schema) -> list[tuple[str, Schema | bool]]:
        """Terminals for keys, each with the schema of its values. An object that lists some keys gets no others."""
        if schema.get("properties"):
            return []
        by_pattern = schema.get("patternProperties", {})
        found = [(f"{FREE_KEY} & {lark.search(pattern)}", value) for pattern, value in by_pattern.items()]
        found = found or [(FREE_KEY, schema.get("additionalProperties", True))]
        return [(key, value) for key, value in found if value is not False]


class ParameterWriter(ArgumentWriter):
    """Qwen3.5's form: a tag for each parameter, with a string as it is, and any other value as JSON."""

    def members(self, schema: Schema) -> str:
        parameters = []
        for key, value, is_required in self.properties(schema):
            parameter = self.rules.text(f"<parameter={key}>\n") + " " + self._value(value)
            parameters.append(parameter if is_required else f"({parameter})?")
        for key, value in self.free_keys(schema):
            opening = self.rules.terminal(f'"<parameter=" ({key}) ">\\n"')
            parameters.append(f"({opening} {self._value(value)})*")
        return " ".join(parameters) or '""'

    def _value(self, schema: Schema | bool) -> str:
        """With the tag that closes it."""
        branches = list(self.branches(schema))
        strings = [branch for branch in branches if branch.get("type") == "string"]
        others = [branch for branch in branches if branch.get("type") != "string"]
        expressions = [self.rules.until(self.string(branch), PARAMETER_END) for branch in strings]
        if others:
            part = {"anyOf": others, "$defs": self.root["$defs"], "x-guidance": self.root["x-guidance"]}
            expressions.append(f"{self.rules.rule(lark.json_as_in_templates(part))} {self.rules.text(PARAMETER_END)}")
        return self.rules.rule(" | ".join(expressions))


class GemmaWriter(ArgumentWriter):
    """Gemma 4's form: like JSON, with sorted bare keys, no spaces, and a marker in place of quotes."""

    def __init__(self, rules: lark.Rules, parameters: Schema, closers: Collection[str]) -> None:
        super().__init__(rules, parameters, closers)
        self._names: dict[str, str] = {}  # of the rule for each schema, so that a schema may hold itself

    def members(self, schema: Schema) -> str:
        properties = sorted(self.properties(schema), key=lambda entry: entry.key.lower())
        if free_keys := self.free_keys(schema):
            entries = (f'{self.rules.terminal(key)} ":" {self._value(value)}' for key, value in free_keys)
            entry = self.rules.rule(" | ".join(entries))
            return f'"{{" ({entry} ("," {entry})*)? "}}"'
        # From the last property back: what may come if nothing has been written yet, and if something has.
        as_first = as_later = '"}"'
        for key, value, is_required in reversed(properties):
            present = f"{lark.one_of([key + ':'])} {self._value(value)} {as_later}"
            as_first = self.rules.rule(present if is_required else f"{present} | {as_first}")
            as_later = self.rules.rule(f'"," {present}' if is_required else f'"," {present} | {as_later}')
        return f'"{{" {as_first}'

    def _value(self, schema: Schema | bool) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self.rules.new_name()
            self.rules.rule(" | ".join(map(self._branch, self.branches(schema))), self._names[key])
        return self._names[key]

    def _branch(self, schema: Schema) -> str:
        match schema.get("type"):
            case "string":
                return f"{self.rules.text(GEMMA_QUOTE)} {self.rules.until(self.string(schema), GEMMA_QUOTE)}"
            case "object":
                return self.members(schema)
            case "array":
                return self._array(schema)
        return self.rules.rule(lark.json_as_in_templates(schema))

    def _array(self, schema: Schema) -> str:
        fewest = schema.get("minItems", 0)
        most = schema.get("maxItems")
        others = schema.get("items", True)
        # The first item has no comma before it, so it is always spelled out.
        spelled_out = (schema.get("prefixItems") or [others])[:most]
        rest = '"]"'
        if most is None or most > len(spelled_out):
            room = None if most is None else most - len(spelled_out)
            rest = f'("," {self._value(others)}){_repeats(max(fewest - len(spelled_out), 0), room)} "]"'
        for index, item in reversed(list(enumerate(spelled_out))):
            comma = '"," ' if index else ""
            present = f"{comma}{self._value(item)} {rest}"
            rest = self.rules.rule(present if index < fewest else f'{present} | "]"')
        return f'"[" {rest}'


def _constants_by_type(values: list[Any]) -> Iterator[Schema]:
    if strings := [value for value in values if isinstance(value, str)]:
        yield {"type": "string", "enum": strings}
    if scalars := [value for value in values if not isinstance(value, str | list)]:
        yield {"enum": scalars}
    for value in values:
        if isinstance(value, list):
            items = [{"enum": [item]} for item in value]
            yield {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}


def _string_terms(schema: Schema) -> Iterator[str]:
    """Terminals that a string must all match."""
    if "format" in schema:  # one that only llguidance can spell
        raise _refusal(f"the format {schema['format']!r}")
    if "anyOf" in schema:
        raise _refusal("a format that has several shapes")
    if "enum" in schema:
        yield lark.one_of(schema["enum"])
    if "minLength" in schema or "maxLength" in schema:
        yield f"/(?s:.){_repeats(schema.get('minLength', 0), schema.get('maxLength'))}/"
    if "pattern" in schema:
        yield lark.search(schema["pattern"])
    for part in schema.get("allOf", ()):
        yield from _string_terms(part)


def _repeats(fewest: int, most: int | None) -> str:
    return f"{{{fewest},{'' if most is None else most}}}"


def _refusal(what: str) -> ValueError:
    return ValueError(f"this model's form of a call cannot keep to {what}: leave it out, or use tool_choice='auto'")
