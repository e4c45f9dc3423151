"""Reads a schema of any draft into a graph of subschemas, in one spelling and with its references resolved."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import referencing
import referencing.exceptions
import referencing.jsonschema

from jspec.text.constraints.schemas import ecma
from jspec.text.constraints.schemas.effort import Effort
from jspec.text.constraints.schemas.string_formats import FORMATS, REFUSED_FORMATS

if TYPE_CHECKING:
    from referencing._core import Resolver

Scalar = str | int | float | bool | None

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}
LONGEST_PLACE = 200  # characters of a JSON pointer, in an error
REFUSED = ("$dynamicRef", "$recursiveRef", "maxContains")
REFUSED_IN_DRAFT_3 = ("extends", "disallow")
DRAFTS_WHERE_REF_STANDS_ALONE = ("draft-03", "draft-04", "draft-06", "draft-07")


@dataclasses.dataclass(eq=False, repr=False)
class Subschema:
    """A list of conditions that must all hold. Each is a keyword and its checked value, in the order written.

    `const`, `$ref`, `if` and the dependencies are spelled with the other keywords. Those that only have a meaning
    together are one condition: `members` holds a `MemberRule`, and `items` an `ItemRule`.
    """

    where: str
    conditions: list[tuple[str, Any]] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def negated(self) -> Subschema:
        return Subschema(self.where, [("not", self)])


ANYTHING = Subschema("#")
NOTHING = Subschema("#", [("anyOf", [])])


@dataclasses.dataclass(frozen=True, eq=False)
class MemberRule:
    """`properties`, `patternProperties` and `additionalProperties`, which is None where it is not given."""

    properties: dict[str, Subschema]
    patterns: dict[str, Subschema]
    additional: Subschema | None


@dataclasses.dataclass(frozen=True)
class ItemRule:
    """What the first items must be, and what the rest must be."""

    prefix: tuple[Subschema, ...]
    rest: Subschema
    is_tuple: bool = False  # the first items are listed, and nothing is said of the rest

    def at(self, index: int) -> Subschema:
        return self.prefix[index] if index < len(self.prefix) else self.rest


def exact(number: float) -> Fraction:
    """Returns the number as it was written, so that 0.1 is a tenth."""
    return Fraction(str(number))


class SchemaReader:
    """Reads the parts of one document that its root can reach. Nothing outside the document is ever opened."""

    def __init__(self, effort: Effort) -> None:
        self._effort = effort
        self._draft = referencing.jsonschema.DRAFT202012
        self._by_identity: dict[int, Subschema] = {}
        self._unread: list[tuple[Subschema, dict[str, Any], Resolver]] = []
        self._resolver = referencing.Registry().resolver()  # of the part that is being read

    def read(self, document: Any) -> Subschema:
        if isinstance(document, dict):
            self._open(document)
        root = self._part(document, "#")
        while self._unread:
            subschema, keywords, self._resolver = self._unread.pop()
            for keyword in self._in_force(keywords):
                self._effort.spend()
                subschema.conditions += self._conditions(keyword, keywords, subschema.where)
        return root

    def _open(self, document: dict[str, Any]) -> None:
        # The old drafts' addresses are often misspelled with https.
        dialect = str(document.get("$schema", "")).replace("s://json-schema.org/draft-", "://json-schema.org/draft-")
        self._draft = referencing.jsonschema.specification_with(dialect, default=self._draft)
        resource = self._draft.create_resource(document)
        try:
            base = resource.id() or ""
            registry = referencing.Registry().with_resource(base, resource)
        except (AttributeError, TypeError):
            raise ValueError("the id at # must be a string") from None
        # A malformed part is named when it is read, and pointers to the others still resolve.
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            registry = registry.crawl()
        self._resolver = registry.resolver(base)

    def _in_force(self, keywords: dict[str, Any]) -> list[str]:
        if "$ref" in keywords and self._draft.name in DRAFTS_WHERE_REF_STANDS_ALONE:
            return ["$ref"]
        groups = {"patternProperties": "properties", "additionalProperties": "properties", "prefixItems": "items"}
        return list(dict.fromkeys(groups.get(keyword, keyword) for keyword in keywords))

    def _part(self, schema: Any, where: str, resolver: Resolver | None = None) -> Subschema:
        """Returns the subschema. Its conditions are read later, so that a cycle needs no recursion."""
        if schema is True or schema == {}:
            return ANYTHING
        if schema is False:
            return NOTHING
        if not isinstance(schema, dict):
            raise ValueError(f"{where} must be a JSON object, not {json.dumps(schema)[:40]}")
        if id(schema) not in self._by_identity:
            resolver = resolver or self._resolver_inside(schema)
            if len(where) > LONGEST_PLACE:
                where = "..." + where[-LONGEST_PLACE:]
            self._by_identity[id(schema)] = Subschema(where)
            self._unread.append((self._by_identity[id(schema)], schema, resolver))
        return self._by_identity[id(schema)]

    def _resolver_inside(self, schema: dict[str, Any]) -> Resolver:
        try:
            return self._resolver.in_subresource(self._draft.create_resource(schema))
        except (AttributeError, TypeError, ValueError):
            return self._resolver  # an id that is no URI names nothing

    def _conditions(self, keyword: str, keywords: dict[str, Any], where: str) -> list[tuple[str, Any]]:
        """Returns what a keyword asks for. One that the standard does not know is a comment."""
        value: Any = keywords.get(keyword)
        place = f"{keyword} at {where}"
        inside = f"{where}/{keyword}"
        if keyword in REFUSED or (keyword in REFUSED_IN_DRAFT_3 and self._draft.name == "draft-03"):
            raise ValueError(f"{place} is not implemented: leave it out, and check it afterwards")
        if keyword in COUNTS:
            return [(keyword, _count(value, place))]
        match keyword:
            case "$ref":
                return [("allOf", [self._referred(_checked(value, str, place), where)])]
            case "oneOf" if _are_distinct_constants(_choices(value, place)):
                return [("anyOf", self._parts(value, inside))]
            case "allOf" | "anyOf" | "oneOf":
                return [(keyword, self._parts(_choices(value, place), inside))]
            case "not" | "propertyNames":
                return [(keyword, self._part(value, inside))]
            case "if":
                return self._branches(keywords, where)
            case "type":
                return _types(value, where)
            case "const":
                return self._one_of_values([value], where)
            case "enum":
                return self._one_of_values(_choices(value, place), where)
            case "minimum" | "maximum":
                is_exclusive = keywords.get(BOUNDS[keyword]) is True  # draft 4
                return [(BOUNDS[keyword] if is_exclusive else keyword, _number(value, place))]
            case "exclusiveMinimum" | "exclusiveMaximum" if not isinstance(value, bool):
                return [(keyword, _number(value, place))]
            case "multipleOf" | "divisibleBy":
                if _number(value, place) <= 0:
                    raise ValueError(f"{place} must be over 0, not {value}")
                return [("multipleOf", exact(value))]
            case "pattern":
                return [(keyword, _pattern(part, place)) for part in ecma.conjuncts(_checked(value, str, place))]
            case "format":
                if _checked(value, str, place) in REFUSED_FORMATS:
                    raise ValueError(f"format {value} at {where} is not implemented: give a pattern in its place")
                return [(keyword, value)] if value in FORMATS else []
            case "properties":
                return self._members(keywords, where)
            case "required" if not isinstance(value, bool):
                return [(keyword, _names(value, place))]
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                needs = _checked(value, dict, place)
                return [self._dependency(name, need, inside) for name, need in needs.items()]
            case "items":
                return [(keyword, self._items(keywords, where))]
            case "contains":
                fewest = _count(keywords.get("minContains", 1), f"minContains at {where}")
                return [(keyword, (self._part(value, inside), fewest))] if fewest else []
            case "uniqueItems" if _checked(value, bool, place):
                return [(keyword, where)]
            case "unevaluatedProperties" | "unevaluatedItems" if value not in (True, {}):
                return self._unevaluated(keyword, keywords, where)
        return []

    def _parts(self, schemas: list[Any], where: str) -> list[Subschema]:
        return [self._part(schema, f"{where}/{index}") for index, schema in enumerate(schemas)]

    def _referred(self, reference: str, where: str) -> Subschema:
        self._effort.spend(10)
        try:
            resolved = self._resolver.lookup(reference)
        except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError):
            raise ValueError(
                f"$ref {reference!r} at {where} is not a part of this schema: copy what it names into $defs"
            ) from None
        return self._part(resolved.contents, _printable(reference), resolved.resolver)

    def _branches(self, keywords: dict[str, Any], where: str) -> list[tuple[str, Any]]:
        if "then" not in keywords and "else" not in keywords:
            return []
        test, then, otherwise = (
            self._part(keywords.get(key, True), f"{where}/{key}") for key in ("if", "then", "else")
        )
        passed = Subschema(where, [("allOf", [test, then])])
        failed = Subschema(where, [("allOf", [test.negated, otherwise])])
        return [("anyOf", [passed, failed])]

    def _dependency(self, name: str, need: Any, where: str) -> tuple[str, Any]:
        where = f"{where}/{_printable(name)}"
        if isinstance(need, str):  # draft 3
            need = [need]
        if isinstance(need, list):
            needed = Subschema(where, [("required", _names(need, where))])
        else:
            needed = self._part(need, where)
        present = Subschema(where, [("type", ("object",)), ("required", (name,))])
        return "anyOf", [present.negated, Subschema(where, [("allOf", [present, needed])])]

    def _one_of_values(self, values: list[Any], where: str, depth: int = 0) -> list[tuple[str, Any]]:
        """Returns the conditions of an `enum`, in which an object or an array is spelled out as a schema."""
        self._effort.spend(len(values))
        if depth > 32:
            raise ValueError(f"a constant at {where} is nested over 32 deep: flatten it")
        scalars = tuple(value for value in values if not isinstance(value, dict | list))
        if len(scalars) == len(values):
            return [("enum", scalars)]

        def constant(value: Any) -> Subschema:
            return Subschema(where, self._one_of_values([value], where, depth + 1))

        options = [Subschema(where, [("enum", scalars)])]
        for value in values:
            if isinstance(value, dict):
                members = MemberRule({name: constant(member) for name, member in value.items()}, {}, NOTHING)
                options.append(Subschema(where, [("type", ("object",)), ("members", members), ("required", (*value,))]))
            elif isinstance(value, list):
                items = ItemRule(tuple(map(constant, value)), NOTHING)
                options.append(Subschema(where, [("type", ("array",)), ("items", items), ("minItems", len(value))]))
        return [("anyOf", options)]

    def _members(self, keywords: dict[str, Any], where: str) -> list[tuple[str, Any]]:
        listed = _checked(keywords.get("properties", {}), dict, f"properties at {where}")
        properties = {name: self._part(part, f"{where}/properties/{_printable(name)}") for name, part in listed.items()}
        patterns: dict[str, Subschema] = {}
        place = f"patternProperties at {where}"
        for pattern, schema in _checked(keywords.get("patternProperties", {}), dict, place).items():
            part = self._part(schema, f"{where}/patternProperties/{_printable(pattern)}")
            translation = _pattern(pattern, place)
            if translation in patterns:  # two spellings of one pattern
                part = Subschema(part.where, [("allOf", [patterns[translation], part])])
            patterns[translation] = part
        additional = None
        for keyword in ("unevaluatedProperties", "additionalProperties"):
            if keyword in keywords and (keyword == "additionalProperties" or not IN_PLACE & keywords.keys()):
                additional = self._part(keywords[keyword], f"{where}/{keyword}")
        conditions: list[tuple[str, Any]] = [("members", MemberRule(properties, patterns, additional))]
        # Draft 3 marks a required property in the property's own schema.
        marked = [
            name for name, schema in listed.items() if isinstance(schema, dict) and schema.get("required") is True
        ]
        if marked:
            conditions.append(("required", tuple(marked)))
        return conditions

    def _items(self, keywords: dict[str, Any], where: str) -> ItemRule:
        prefix_key = "prefixItems"
        rest_key = "items"
        if isinstance(keywords.get("items"), list):  # before draft 2020-12
            if "prefixItems" in keywords:
                raise ValueError(f"items at {where} must be one schema, since prefixItems is beside it")
            prefix_key = "items"
            rest_key = "additionalItems"
        if rest_key not in keywords:
            rest_key = "unevaluatedItems"
        prefix = _checked(keywords.get(prefix_key, []), list, f"{prefix_key} at {where}")
        rest = self._part(keywords.get(rest_key, True), f"{where}/{rest_key}")
        is_tuple = bool(prefix) and rest_key not in keywords
        return ItemRule(tuple(self._parts(prefix, f"{where}/{prefix_key}")), rest, is_tuple)

    def _unevaluated(self, keyword: str, keywords: dict[str, Any], where: str) -> list[tuple[str, Any]]:
        """With no other schema in place, these two mean what `additionalProperties` and `items` do."""
        plain = "properties" if keyword == "unevaluatedProperties" else "items"
        if others := keywords.keys() & {*IN_PLACE, "contains"}:
            raise ValueError(f"{keyword} beside {min(others)} at {where} is not implemented: list all {plain} there")
        if plain in self._in_force(keywords):
            return []
        return self._conditions(plain, keywords, where)


def _checked(value: Any, kind: type, place: str) -> Any:
    if not isinstance(value, kind):
        name = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}[kind]
        raise ValueError(f"{place} must be {name}, not {json.dumps(value)[:40]}")
    return value


def _choices(value: Any, place: str) -> list[Any]:
    if not _checked(value, list, place):
        raise ValueError(f"{place} must list at least one choice")
    return list(value)


def _are_distinct_constants(schemas: list[Any]) -> bool:
    """Whether a `oneOf` is an enum with titles, whose many branches need not be compared in pairs."""
    if not all(isinstance(schema, dict) and "$ref" not in schema for schema in schemas):
        return False
    constants = [schema.get("const") for schema in schemas]
    return all(isinstance(constant, str | int) for constant in constants) and len(set(constants)) == len(constants)


def _names(value: Any, place: str) -> tuple[str, ...]:
    return tuple(_checked(name, str, f"a name in {place}") for name in _checked(value, list, place))


def _number(value: Any, place: str) -> Fraction:
    if type(value) not in (int, float):
        raise ValueError(f"{place} must be a number, not {json.dumps(value)[:40]}")
    return exact(value)


def _count(value: Any, place: str) -> int:
    if _number(value, place) < 0 or value != int(value):
        raise ValueError(f"{place} must be a whole number, 0 or more, not {value}")
    return int(value)


def _types(value: Any, where: str) -> list[tuple[str, Any]]:
    names = value if isinstance(value, list) else [value]
    if "any" in names:  # draft 3
        return []
    for name in names:
        if name not in TYPES:
            raise ValueError(f"type {name!r:.40} at {where} is unknown: use one of {', '.join(TYPES)}")
    return [("type", tuple(names))]


def _pattern(pattern: str, place: str) -> str:
    try:
        return ecma.translated(pattern)
    except ValueError as error:
        raise ValueError(f"{place}: {error}: write the pattern without it") from None


def _printable(name: str) -> str:
    """Returns a name as an error message may show it."""
    return json.dumps(name[:100], ensure_ascii=not name.isprintable())[1:-1]
