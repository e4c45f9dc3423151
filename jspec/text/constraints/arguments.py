"""Grammars for a call's arguments, in the families that do not write them as JSON.

llguidance reads a schema only as JSON, so here its objects, arrays and strings are walked. A keyword that the walk
cannot keep to is refused.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from jspec.text.constraints import lark

Schema = Mapping[str, Any]

KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "integer": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedProperties"},
}
COMBINING = {"$ref", "$dynamicRef", "anyOf", "allOf", "oneOf", "not", "if", "const", "enum"}
ASSERTING = COMBINING.union({"type"}, *KEYWORDS.values())  # any other keyword is a comment
PYTHON_TYPES = {"string": str, "integer": int, "number": int | float, "array": list, "object": dict}
# Each matches only what a validator accepts.
DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
LEAP_YEAR = r"[1-9]\d(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00"
DATE = rf"(?:[1-9]\d{{3}}-(?:{DAY})|(?:{LEAP_YEAR})-02-29)"
TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w+-]+(?:\.[\w+-]+)*@(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}",
    "uri": r"[a-z][a-z0-9]*://[\w.-]+(?::\d{1,5})?(?:[/?](?:[\w./?=&~:@+,-]|%[0-9A-F]{2})*)?(?:#[\w./-]*)?",
}
BARE_KEY = r"[\w.$@-]+"
FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
GEMMA_QUOTE = '<|"|>'
PARAMETER_END = "\n</parameter>\n"


class Property(NamedTuple):
    key: str
    schema: Schema | bool
    is_required: bool


class ArgumentWriter:
    """What the two forms share. `root` is the schema of one tool's arguments, and `closers` may be in no string."""

    def __init__(self, rules: lark.Rules, root: Schema, closers: Collection[str]) -> None:
        self.rules = rules
        self.root = root
        self.closers = closers

    def branches(self, schema: Schema | bool, followed: tuple[str, ...] = ()) -> Iterator[Schema]:
        """Schemas that together allow what this one does. Each has one `type`, and may have an `enum`."""
        if not isinstance(schema, Mapping):
            if schema:
                yield from self.branches({})
        elif "$ref" in schema:
            _refuse_others(schema, {"$ref"}, "beside $ref")
            if schema["$ref"] not in followed:
                yield from self.branches(self._referred(schema["$ref"]), (*followed, schema["$ref"]))
        elif "anyOf" in schema:
            _refuse_others(schema, {"anyOf"}, "beside anyOf")
            for branch in schema["anyOf"]:
                yield from self.branches(branch, followed)
        elif len(schema.get("allOf", ())) == 1:
            _refuse_others(schema, {"allOf"}, "beside allOf")
            yield from self.branches(schema["allOf"][0], followed)
        else:
            yield from _by_type(schema)

    def string(self, schema: Schema) -> str:
        """A terminal for a string's own text, with no quotes or escapes."""
        terms = [lark.text_without(self.closers)]
        if "enum" in schema:
            terms.append(lark.one_of(schema["enum"]))
        if "minLength" in schema or "maxLength" in schema:
            terms.append(f"/(?s:.){_repeats(schema.get('minLength', 0), schema.get('maxLength'))}/")
        if "pattern" in schema:
            terms.append(lark.search(schema["pattern"]))
        if "format" in schema:
            if schema["format"] not in FORMATS:
                raise _refusal(f"the format {schema['format']!r}")
            terms.append(lark.regex(FORMATS[schema["format"]]))
        return " & ".join(terms)

    def properties(self, schema: Schema) -> list[Property]:
        """An object that lists some properties gets no others."""
        _refuse_others(schema, {"type", "properties", "required", "additionalProperties"}, "in an object")
        required = schema.get("required", ())
        listed = dict(schema.get("properties", {}))
        for key in required:
            listed.setdefault(key, schema.get("additionalProperties", True))
        for key in listed:
            if not re.fullmatch(BARE_KEY, key):
                raise _refusal(f"the key {key!r}")
        return [
            Property(key, value, key in required) for key, value in listed.items() if value is not False or key in required
        ]

    def arguments_schema(self) -> Schema:
        objects = [branch for branch in self.branches(self.root) if branch["type"] == "object"]
        if len(objects) != 1:
            raise _refusal("parameters that are not one object")
        return objects[0]

    def alternatives(self, expressions: list[str], name: str | None = None) -> str:
        if not expressions:
            raise ValueError("no value keeps to one of its parameters")
        return self.rules.rule(" | ".join(expressions), name)

    def _referred(self, reference: str) -> Schema | bool:
        if reference != "#" and not reference.startswith("#/"):
            raise _refusal(f"the $ref {reference!r}")
        found: Any = self.root
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            found = found[int(key)] if isinstance(found, list) else found[key]
        return found


class ParameterWriter(ArgumentWriter):
    """Qwen3.5's form: a tag for each parameter, with a string as it is, and any other value as JSON."""

    def arguments(self) -> str:
        schema = self.arguments_schema()
        parameters = []
        for key, value, is_required in self.properties(schema):
            parameter = self.rules.text(f"<parameter={key}>\n") + " " + self._value(value)
            parameters.append(parameter if is_required else f"({parameter})?")
        if _has_free_keys(schema):
            opening = self.rules.terminal(f'"<parameter=" {FREE_KEY} ">\\n"')
            parameters.append(f"({opening} {self._value(schema.get('additionalProperties', True))})*")
        return " ".join(parameters)

    def _value(self, schema: Schema | bool) -> str:
        """With the tag that closes it."""
        branches = list(self.branches(schema))
        strings = [branch for branch in branches if branch["type"] == "string"]
        others = [branch for branch in branches if branch["type"] != "string"]
        expressions = [self.rules.until(self.string(branch), PARAMETER_END) for branch in strings]
        if others:
            value = self.rules.rule(lark.json_as_in_templates(self._with_definitions({"anyOf": others})))
            expressions.append(f"{value} {self.rules.text(PARAMETER_END)}")
        return self.alternatives(expressions)

    def _with_definitions(self, part: Schema) -> Schema:
        """A part of the root as a schema of its own."""
        if '"$ref"' not in json.dumps(part):
            return part
        whole = {**part, **{key: self.root[key] for key in ("$defs", "definitions") if key in self.root}}
        if outside := re.search(r'"\$ref": "(?!#/\$defs/|#/definitions/)([^"]*)"', json.dumps(whole)):
            raise _refusal(f"the $ref {outside[1]!r}, which is not into $defs")
        return whole


class GemmaWriter(ArgumentWriter):
    """Gemma 4's form: like JSON, with sorted bare keys, no spaces, and a marker in place of quotes."""

    def __init__(self, rules: lark.Rules, root: Schema, closers: Collection[str]) -> None:
        super().__init__(rules, root, closers)
        self._names: dict[str, str] = {}  # of the rule for each schema, so that a schema may hold itself

    def arguments(self) -> str:
        return self._object(self.arguments_schema())

    def _value(self, schema: Schema | bool) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self.rules.new_name()
            self.alternatives([self._branch(branch) for branch in self.branches(schema)], self._names[key])
        return self._names[key]

    def _branch(self, schema: Schema) -> str:
        if schema["type"] == "string":
            return f"{self.rules.text(GEMMA_QUOTE)} {self.rules.until(self.string(schema), GEMMA_QUOTE)}"
        if schema["type"] == "object":
            return self._object(schema)
        if schema["type"] == "array":
            return self._array(schema)
        return self.rules.rule(lark.json_as_in_templates(schema))

    def _array(self, schema: Schema) -> str:
        _refuse_others(schema, {"type", "items", "minItems", "maxItems"}, "in an array")
        if isinstance(schema.get("items"), list):
            raise _refusal("a list of items")
        fewest = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        items = item
        if most != 1:
            items += f' ("," {item}){_repeats(max(fewest - 1, 0), most and most - 1)}'
        return f'"[" {items} "]"' if fewest else f'"[" ({items})? "]"'

    def _object(self, schema: Schema) -> str:
        properties = sorted(self.properties(schema), key=lambda entry: entry.key.lower())
        if _has_free_keys(schema):
            entry = f'{self.rules.terminal(FREE_KEY)} ":" {self._value(schema.get("additionalProperties", True))}'
            return f'"{{" ({entry} ("," {entry})*)? "}}"'
        # From the last property back: what may come if nothing has been written yet, and if something has.
        as_first = self.rules.rule('"}"')
        as_later = as_first
        for key, value, is_required in reversed(properties):
            present = f"{lark.one_of([key + ':'])} {self._value(value)} {as_later}"
            as_first = self.rules.rule(present if is_required else f"{present} | {as_first}")
            as_later = self.rules.rule(f'"," {present}' if is_required else f'"," {present} | {as_later}')
        return f'"{{" {as_first}'


def _by_type(schema: Schema) -> Iterator[Schema]:
    _refuse_others(schema, ASSERTING - COMBINING | {"const", "enum"}, "in a parameter")
    types = schema.get("type", list(KEYWORDS))
    for name in [types] if isinstance(types, str) else types:
        if name not in KEYWORDS:
            raise ValueError(f"the type {name!r} is unknown: give one of {', '.join(KEYWORDS)}")
        branch = {key: value for key, value in schema.items() if key in KEYWORDS[name]} | {"type": name}
        if "const" in schema or "enum" in schema:
            values = schema.get("enum", [schema.get("const")])
            values = [value for value in values if value == schema.get("const", value)]
            branch["enum"] = [value for value in values if _is_of_type(value, name)]
        if branch.get("enum") != []:
            yield branch


def _is_of_type(value: object, name: str) -> bool:
    if value is None:
        return name == "null"
    if isinstance(value, bool):
        return name == "boolean"
    return name in PYTHON_TYPES and isinstance(value, PYTHON_TYPES[name])  # type: ignore[arg-type]


def _has_free_keys(schema: Schema) -> bool:
    return not schema.get("properties") and not schema.get("required") and schema.get("additionalProperties") is not False


def _repeats(fewest: int, most: int | None) -> str:
    return f"{{{int(fewest)},{'' if most is None else int(most)}}}"


def _refuse_others(schema: Schema, kept: Collection[str], where: str) -> None:
    for keyword, value in schema.items():
        if keyword in ASSERTING and keyword not in kept and (keyword, value) != ("uniqueItems", False):
            raise _refusal(f"{keyword} {where}")


def _refusal(what: str) -> ValueError:
    return ValueError(f"this model's form of a call cannot keep to {what}: leave it out, or use tool_choice='auto'")
