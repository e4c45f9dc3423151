"""From a JSON Schema to a regular expression, by outlines-core.

It passes over keywords that it does not know, and text could then break them. So a schema is first rewritten with only
those that it keeps to, and whatever cannot be is refused.
"""

import functools
import json
import re
import uuid
from typing import Any

from jspec.text.constraints import numbers, patterns

KEYWORDS = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": numbers.BOUNDS,
    "integer": numbers.BOUNDS,
    "boolean": (),
    "null": (),
}
CHOICES = ("const", "enum", "anyOf", "oneOf")
# The other keywords that assert something. Any beyond these is a comment, as the standard says.
UNSUPPORTED = ["not", "if", "then", "else", "allOf", "$dynamicRef", "multipleOf", "uniqueItems", "contains"]
UNSUPPORTED += ["minProperties", "maxProperties", "propertyNames", "patternProperties", "dependencies"]
UNSUPPORTED += ["dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"]
ASSERTING = {"type", *CHOICES, *UNSUPPORTED}.union(*KEYWORDS.values())
FORMATS = ("date", "time", "date-time", "uuid")
OWN_FORMATS = {"email": r"[\w.+-]+@[a-z0-9-]+(\.[a-z0-9-]+)+", "uri": r"https?://[\w.-]+(/[\w./?=&%#~-]*)?"}
UNESCAPED = r'[^"\\\x00-\x1f]'
MOST_PARTS, MOST_OPTIONAL = 2000, 64


def as_pattern(text: str) -> str:
    from outlines_core.json_schema import build_regex_from_schema

    try:
        rewriter = Rewriter(json.loads(text))
        pattern = build_regex_from_schema(json.dumps(rewriter.plain(rewriter.root, "#", ())))
    except (json.JSONDecodeError, RecursionError, TypeError, AttributeError) as error:
        raise ValueError(f"it is not a valid schema ({error})") from None
    for mark, own in rewriter.marks.items():
        pattern = pattern.replace(f'"{mark}"', own)
    return pattern


class Rewriter:
    def __init__(self, root: Any) -> None:
        self.root, self.parts = root, 0
        self.marks: dict[str, str] = {}  # constants that stand for patterns of our own

    def plain(self, schema: Any, where: str, inside: tuple[str, ...]) -> dict[str, Any]:
        """`inside` are the references that led here."""
        self.parts += 1
        if self.parts > MOST_PARTS:
            raise ValueError(f"it has over {MOST_PARTS:,} parts, once its references are followed")
        if not isinstance(schema := {} if schema is True else schema, dict):
            raise ValueError(f"{where} must be a JSON object, not {json.dumps(schema)[:40]}")
        if len(schema.get("allOf", ())) == 1 or "$ref" in schema:
            return self._merged(dict(schema), where, inside)
        own = {key: x for key, x in schema.items() if key in ASSERTING and (key, x) != ("uniqueItems", False)}
        if key := next((key for key in UNSUPPORTED if key in own), None):
            raise ValueError(f"{key} at {where} is not implemented: leave it out, and check it afterwards")
        if key := next((key for key in CHOICES if key in own), None):
            if others := own.keys() - {key, *("type", "enum") * (key in CHOICES[:2])}:
                raise ValueError(f"{min(others)} beside {key} at {where} is not implemented")
            if key == "oneOf" and "discriminator" not in schema:
                raise ValueError(f"oneOf at {where} is implemented only with a discriminator: use anyOf")
            if key != "const" and not (isinstance(own[key], list) and own[key]):
                raise ValueError(f"{key} at {where} must list at least one choice")
            if key in CHOICES[:2]:
                return {key: own[key]}
            return {"anyOf": [self.plain(x, f"{where}/{key}/{n}", inside) for n, x in enumerate(own[key])]}
        kinds = own.get("type") or [kind for kind, keys in KEYWORDS.items() if own.keys() & keys]
        each = [self._typed(kind, own, where, inside) for kind in ([kinds] if isinstance(kinds, str) else kinds)]
        return {"anyOf": each or [{}]}  # which also puts them in parentheses

    def _merged(self, schema: dict[str, Any], where: str, inside: tuple[str, ...]) -> dict[str, Any]:
        if (reference := schema.pop("$ref", None)) is None:
            [other] = schema.pop("allOf")
        elif reference in inside:
            raise ValueError(f"{reference} refers to itself, which no finite automaton can follow: limit the depth")
        else:
            first, *keys = reference.split("/")
            try:
                other, inside = functools.reduce(dict.__getitem__, keys, {"#": self.root}[first]), (*inside, reference)
            except (KeyError, TypeError):
                raise ValueError(f"{reference} at {where} is not a part of this schema") from None
        if both := [key for key in ASSERTING & schema.keys() & other.keys() if schema[key] != other[key]]:
            raise ValueError(f"{where} sets {both[0]} twice, which is not implemented")
        return self.plain(other | schema, where, inside)

    def _typed(self, kind: str, schema: dict[str, Any], where: str, inside: tuple[str, ...]) -> dict[str, Any]:
        if kind not in KEYWORDS:
            raise ValueError(f"type {kind!r} at {where} is unknown: use one of {', '.join(KEYWORDS)}")
        own = {key: schema[key] for key in KEYWORDS[kind] if key in schema}
        for low, high in (("minItems", "maxItems"), ("minLength", "maxLength")):
            fewest, most = own.get(low, 0), own.get(high, own.get(low, 0))
            if type(fewest) is not int or type(most) is not int or not 0 <= fewest <= most:
                raise ValueError(f"{low} and {high} at {where} must be whole numbers, in order")
        if kind == "object":
            return self._object(own, where, inside)
        if kind == "string":
            return self._string(own, where)
        if kind == "array" and (prefix := own.get("prefixItems")):
            if not own.get("minItems", 0) <= len(prefix) <= own.get("maxItems", len(prefix)):
                raise ValueError(f"prefixItems at {where} must list every item")
            own = {"prefixItems": [self.plain(x, f"{where}/prefixItems/{n}", inside) for n, x in enumerate(prefix)]}
        elif "items" in own:
            own["items"] = self.plain(own["items"], f"{where}/items", inside)
        elif own and kind != "array":
            return self._marked(numbers.within(own, whole=kind == "integer"))
        return {"type": kind, **own}

    def _object(self, own: dict[str, Any], where: str, inside: tuple[str, ...]) -> dict[str, Any]:
        """One that lists properties gets no others."""
        required, others = own.get("required", []), own.get("additionalProperties", True)
        named = own.get("properties", {})
        named = named | {name: others for name in required if name not in named}
        if not named and others is not False:
            given = {} if others in (True, {}) else {"additionalProperties": self.plain(others, f"{where}/*", inside)}
            return {"type": "object", **given}
        if len(named) - len(required) > MOST_OPTIONAL:
            raise ValueError(f"{where} has over {MOST_OPTIONAL} optional properties")
        spelled = {name: json.dumps(name, ensure_ascii=False)[1:-1] for name in named}
        properties = {spelled[name]: self.plain(x, f"{where}/{name}", inside) for name, x in named.items()}
        return {"type": "object", "properties": properties, "required": [spelled[name] for name in required]}

    def _string(self, own: dict[str, Any], where: str) -> dict[str, Any]:
        form = own.pop("format", None)
        if (pattern := own.pop("pattern", OWN_FORMATS.get(form))) is None and form not in FORMATS:
            return {"type": "string", **own}
        if own:
            raise ValueError(f"{min(own)} beside a pattern or a format at {where} is not implemented")
        if pattern is None:
            return {"type": "string", "format": form}
        return self._marked(f'"({"".join(map(_in_string, patterns.pieces(pattern)))})"')

    def _marked(self, pattern: str) -> dict[str, Any]:
        self.marks[mark := uuid.uuid4().hex] = pattern
        return {"const": mark}


def _in_string(piece: str) -> str:
    """One piece of a pattern, as JSON must write it. A class loses the characters that would need an escape."""
    if piece in ('"', r"\"", "\\\\", r"\n", r"\r", r"\t"):
        return patterns.literal(r"\"" if piece == '"' else piece)
    is_class = re.fullmatch(r"\.|\[.*|\\[sSDWpPxfv].*|[\x00-\x1f]", piece, re.DOTALL)
    return UNESCAPED if piece == "." else f"[{piece}&&{UNESCAPED}]" if is_class else piece
