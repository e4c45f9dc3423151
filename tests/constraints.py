"""Schemas, and constraints that are written by hand over the 258 tokens of the tiny chat model."""

import numpy as np

from jspec.text.constraints import ConstraintError

TEXT_TOKENS = range(2, 258)
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
}
SCHEMAS = [
    PERSON,
    {"type": "array", "items": {"enum": ['a"b', 1.5, None, {"k": [1]}, "é"]}, "minItems": 1, "maxItems": 3},
    {
        "$defs": {"P": PERSON},
        "properties": {"who": {"anyOf": [{"$ref": "#/$defs/P", "title": "W"}, {"type": "null"}]}, 'q"\\': {"const": 1}},
        "required": ['q"\\', "unlisted"],
        "additionalProperties": {"type": ["boolean", "number"], "exclusiveMinimum": -3, "maximum": 1},
    },
    {
        "prefixItems": [
            {"pattern": r'^(.\d|[^a]"\S)$|^x\\$'},
            {"format": "date"},
            {"format": "email"},
            {"format": "uri"},
        ]
    },
    {"type": "object", "properties": {"anything": {}}, "additionalProperties": False},
]
NESTED = {
    "$defs": {
        "Node": {
            "type": "object",
            "properties": {
                "v": {"enum": [1, "x"]},
                "c": {"type": "array", "items": {"$ref": "#/$defs/Node"}, "maxItems": 2},
            },
            "required": ["v", "c"],
            "additionalProperties": False,
        }
    },
    "$ref": "#/$defs/Node",
}


def allowed_by(mask):
    return None if mask is None else np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


class ByRule:
    """Its subclasses say which tokens are `allowed` after an answer."""

    masks_made = 0

    def matcher(self):
        return RuleMatcher(self)


class RuleMatcher:
    def __init__(self, rule):
        self.rule = rule
        self.answer = []

    def consume(self, token):
        if token not in self.rule.allowed(self.answer):
            return False
        self.answer.append(token)
        return True

    def rollback(self, count):
        del self.answer[len(self.answer) - count :]

    def fill_mask(self, out):
        self.rule.masks_made += 1
        bits = np.isin(np.arange(32 * len(out)), self.rule.allowed(self.answer))
        out.view(np.uint8)[:] = np.packbits(bits, bitorder="little")

    def forced_tokens(self):
        return []


class Cycle(ByRule):
    """Any text for `start` tokens, and then 2, 3, 4, 2, 3, 4 and so on."""

    def __init__(self, start=0):
        self.start = start

    def allowed(self, answer):
        return TEXT_TOKENS if len(answer) < self.start else [2 + (len(answer) - self.start) % 3]


class Breaking(ByRule):
    """Any text, but it raises `after` one."""

    def __init__(self, after):
        self.after = after

    def allowed(self, answer):
        if answer == self.after:
            raise ConstraintError("the matcher broke")
        return TEXT_TOKENS
