"""What a JSON schema lets a model write, judged by the jsonschema package and by pydantic."""

import calendar
import datetime
import ipaddress
import json
import random
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import jsonschema
import llguidance
import numpy as np
import pydantic
import pytest

from jspec.text.constraints.schemas import prepared
from jspec.text.constraints.schemas.string_formats import FORMATS

BYTES = llguidance.LLTokenizer("byte")
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER = {"type": "integer"}
STRING = {"type": "string"}


def matcher_for(schema):
    matcher = llguidance.LLMatcher(BYTES, "start: %json " + json.dumps(prepared(schema)), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def writes_text(matcher, text):
    matcher = matcher.deep_copy()
    tokens = list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def writes(matcher, value):
    return writes_text(matcher, json.dumps(value))


def validator_for(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


def walks(matcher, count, longest=200):
    """Yields random whole texts. Bytes that close something are favoured, so that most texts end."""
    draw = random.Random(0)
    for _ in range(count):
        walker = matcher.deep_copy()
        text = bytearray()
        while len(text) < longest:
            bits = np.unpackbits(np.frombuffer(walker.compute_bitmask(), np.uint8), bitorder="little")
            assert not walker.is_error(), (text, walker.get_error())
            allowed = np.flatnonzero(bits[:255]).tolist()
            if walker.is_accepting() and (not allowed or draw.random() < 0.3):
                yield text.decode()
                break
            favoured = [byte for byte in draw.choice([b'"]},@', b'"]},:', b"\\u0aAb9.-", b""]) if bits[byte]]
            text.append(draw.choice(favoured or allowed))
            walker.consume_token(text[-1])


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TREE = {"properties": {"children": {"type": "array", "items": {"$ref": "#"}}}, "required": ["children"]}
SHAPE = {
    "properties": {"radius": INTEGER, "length": INTEGER, "width": INTEGER},
    "oneOf": [{"required": ["radius"]}, {"required": ["length", "width"]}],
}

# A schema, values that can be written, and invalid values.
CASES = {
    "anything": ({}, [1, "é😀", [None], {"a": {"b": 1.5}}], []),
    "type beside enum": ({"type": "string", "enum": ["a", 1, None]}, ["a"], [1, None]),
    "true is not 1": ({"enum": [1, False], "not": {"const": True}}, [1, False], [True, 0]),
    "a constant object": ({"const": {"a.b": [1, {'q"': None}]}}, [{"a.b": [1, {'q"': None}]}], [{"axb": [1]}]),
    "additionalProperties beside allOf": (
        {"allOf": [{"properties": {"a": INTEGER}}], "additionalProperties": False},
        [{}],
        [{"a": 1}],
    ),
    "a searched pattern": ({"pattern": "^ftp://"}, ["ftp://", "ftp://host"], ["xftp://"]),
    "anchors in branches": ({"pattern": "^a|b$"}, ["ax", "xb"], ["xa", "bx"]),
    "JavaScript's classes": ({"pattern": r"^[\w.&[-]{2}\<{x}\/$"}, ["&[<{x}/", "a-<{x}/"], ["a!<{x}/"]),
    "lookaheads": ({"pattern": r"^(?=.*\d)(?=.*[a-z]).{3,5}$"}, ["a1b"], ["abc", "123", "a1"]),
    "long strings": ({"type": "string", "maxLength": 1000}, ["x" * 1000], ["x" * 1001]),
    "code points": ({"minLength": 2, "maxLength": 2}, ["😀é", "\n\0"], ["😀", "abc"]),
    "recursion": (TREE, [{"children": [{"children": [{"children": []}]}]}], [{"children": [{}]}]),
    "a member with no end": (
        {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": closed(a={"$ref": "#/$defs/a"})}},
        [{}],
        [{"a": {}}],
    ),
    "ids and anchors": (
        {"$id": "urn:example:a", "items": {"$ref": "#n"}, "$defs": {"x": {"$anchor": "n", **INTEGER}}},
        [[1]],
        [["a"]],
    ),
    "fractional bounds": ({"minimum": 0.5, "exclusiveMaximum": 2.25}, [0.5, 1, 2.2, 2.249], [0.49, 2.25]),
    "huge bounds": ({**INTEGER, "minimum": -(2**63), "maximum": 2**63 - 1}, [0, 2**53], [2**63]),
    "multipleOf": ({**INTEGER, "multipleOf": 2.5, "exclusiveMinimum": -10}, [-5, 0, 15], [-10, 2.5, 7]),
    "fractional multipleOf": ({"multipleOf": 0.25, "maximum": 9}, [0.25, 0.5, 3], [0.3, 0.251]),
    "draft 4": (
        {**DRAFT_4, "items": [{"minimum": 1, "exclusiveMinimum": True}], "additionalItems": STRING},
        [[2, "a"]],
        [[1], [2, 2]],
    ),
    "overlapping oneOf": (
        SHAPE,
        [{"radius": 1}, {"radius": 1, "width": 1}, {"length": 1, "width": 2}],
        [{}, {"radius": 1, "length": 1, "width": 1}],
    ),
    "oneOf of ranges": ({**INTEGER, "oneOf": [{"minimum": 3}, {"maximum": 5}]}, [2, 6], [3, 5]),
    "oneOf of formats": ({**STRING, "oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, ["1.2.3.4", "::1"], ["a"]),
    "oneOf of many titles": ({"oneOf": [{"const": f"c{n}", "title": "T"} for n in range(500)]}, ["c499"], ["c500"]),
    "not": ({"type": ["string", "integer"], "not": {"enum": ["ab", "", 3]}}, ["a", "abc", 2, 4], ["ab", "", 3]),
    "if": (
        {
            **closed(land=STRING, code=STRING),
            "if": {"properties": {"land": {"const": "US"}}},
            "then": {"properties": {"code": {"pattern": "^[0-9]{5}$"}}},
        },
        [{"land": "US", "code": "12345"}, {"land": "UK", "code": "N1"}],
        [{"land": "US", "code": "N1"}],
    ),
    "dependencies": (
        {**DRAFT_7, "properties": {"a": INTEGER, "b": INTEGER}, "dependencies": {"a": ["b"]}},
        [{}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "patternProperties": (
        {"properties": {"x1": {"minimum": 5}}, "patternProperties": {"^x": INTEGER}, "additionalProperties": STRING},
        [{"x1": 5, "x2": 1, "y": "a"}],
        [{"x1": 4}, {"x1": 5.5}, {"x2": "a"}, {"y": 1}],
    ),
    "overlapping patterns": (
        {"patternProperties": {"a": INTEGER, "b": {"minimum": 3}}},
        [{"ab": 3}],
        [{"ab": 2}, {"ab": 3.5}],
    ),
    "propertyNames": (
        {"propertyNames": {"pattern": "^[a-z]+$"}, "additionalProperties": INTEGER},
        [{"ab": 1}],
        [{"A": 1}, {"a": "b"}],
    ),
    "listed propertyNames": ({"propertyNames": {"enum": ["a", "b"]}}, [{"a": 1, "b": 2}], [{"c": 1}]),
    "counts of properties": (
        {"properties": dict.fromkeys("abc", INTEGER), "minProperties": 1, "maxProperties": 2},
        [{"b": 1}, {"a": 1, "c": 1}],
        [{}, {"a": 1, "b": 1, "c": 1}],
    ),
    "uniqueItems": ({"items": {"enum": ["a", "b", "c"]}, "uniqueItems": True}, [[], ["c", "a"]], [["a", "b", "a"]]),
    "contains": ({"items": INTEGER, "contains": {"const": 7}}, [[7], [1, 7, 2]], [[], [1]]),
    "unevaluatedProperties": ({"properties": {"a": INTEGER}, "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
    "an unknown format": ({**STRING, "format": "colour"}, ["any"], [1]),
    "keywords as names": (closed(**{"$ref": INTEGER, "not": STRING}), [{"$ref": 1, "not": "a"}], [{"$ref": 1}]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schema_allows_its_values_and_only_valid_ones(name):
    schema, valid, invalid = CASES[name]
    matcher = matcher_for(schema)
    validator = validator_for(schema)
    for value in valid:
        assert validator.is_valid(value), value
        assert writes(matcher, value), value
    for value in invalid:
        assert not validator.is_valid(value), value
        assert not writes(matcher, value), value
    texts = list(walks(matcher, 12))
    assert texts
    for text in texts:
        assert validator.is_valid(json.loads(text)), text


@pytest.mark.parametrize("name", [name for name in FORMATS if name in jsonschema.FormatChecker.checkers])
def test_a_format_allows_only_what_a_validator_accepts(name):
    schema = {"format": name}
    texts = list(walks(matcher_for(schema), 20))
    assert texts
    for text in texts:
        assert validator_for(schema).is_valid(json.loads(text)), text


def test_dates_are_those_of_the_calendar():
    matcher = matcher_for({"format": "date"})
    for year in [1, 4, 100, 400, 1900, 2000, 2023, 2024, 2096, 2100]:
        for month in range(1, 13):
            written = [day for day in (0, 1, 28, 29, 30, 31, 32) if writes(matcher, f"{year:04}-{month:02}-{day:02}")]
            assert written == [1, *range(28, calendar.monthrange(year, month)[1] + 1)]
    assert not writes(matcher, "0000-01-01")
    assert not writes(matcher, "202400-01-01")


def test_a_time_has_an_offset_and_may_have_a_fraction():
    matcher = matcher_for({"format": "date-time"})
    assert writes(matcher, "2024-02-29T23:59:59.125+05:30")
    for text in ["2023-02-29T00:00:00Z", "2024-01-01T00:00:00", "2024-01-01T12:00:60Z"]:
        assert not writes(matcher, text)


def test_pydantic_accepts_whatever_its_schema_allows():
    class Job(pydantic.BaseModel):
        key: pydantic.UUID4
        lasts: datetime.timedelta
        host: ipaddress.IPv4Address
        at: datetime.datetime

    texts = list(walks(matcher_for(Job.model_json_schema()), 15))
    assert len(texts) > 10
    for text in texts:
        Job.model_validate_json(text)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"properties": {"a": INTEGER}, "additionalProperties": True}, r'{"a": 1, "\u0061": "x"}'),
        ({"properties": {"a": INTEGER}, "additionalProperties": True}, '{"a": 1, "a": "x"}'),
        ({"properties": {"a/": INTEGER}, "additionalProperties": True}, r'{"a\/": "x"}'),
        ({"properties": {"\n": INTEGER}, "additionalProperties": True}, r'{"\u000a": "x"}'),
        ({"properties": {"a": INTEGER}, "additionalProperties": STRING}, r'{"\u0061": "x"}'),
        ({"patternProperties": {"^a": INTEGER}, "additionalProperties": True}, r'{"\u0061": "x"}'),
        ({"exclusiveMaximum": 1}, "0.99999999999999999999"),
        ({"maximum": 5}, "1e3"),
        ({"multipleOf": 3}, "3e-1"),
        ({"pattern": r"^\d\w$"}, '"٣é"'),
        (STRING, r'"\ud83d"'),
        (closed(a=INTEGER), '{"a":  1}'),
        (closed(a=INTEGER), '{"a": 1}\n'),
    ],
)
def test_no_spelling_gets_around_a_schema(schema, text):
    assert not writes_text(matcher_for(schema), text)


@pytest.mark.parametrize(
    "others",
    [
        {"patternProperties": {"^a$": {}}},
        {"patternProperties": {"^$|^[^a]|^a[^]": False}, "additionalProperties": True},
        {"propertyNames": {"pattern": "^a$"}, "additionalProperties": True},
    ],
)
def test_no_comma_is_allowed_where_no_key_can_follow(others):
    matcher = matcher_for({"properties": {"a": INTEGER}, **others})
    assert matcher.validate_tokens(list(b'{"a": 1,')) == len(b'{"a": 1')


def test_only_a_draft_or_additional_properties_invites_other_keys():
    listed = {"properties": {"a": INTEGER}}
    assert not writes(matcher_for(listed), {"a": 1, "b": 2})
    assert not writes(matcher_for(listed), 3)
    assert writes(matcher_for({**listed, "additionalProperties": True}), {"a": 1, "b": 2})
    assert writes(matcher_for({**listed, **DRAFT_7}), {"a": 1, "b": 2})


def test_openais_wrappers_are_unwrapped():
    wrapper = {"name": "count", "strict": True, "schema": INTEGER}
    assert prepared(wrapper) == prepared({"type": "json_schema", "json_schema": wrapper}) == prepared(INTEGER)


def test_a_schema_cannot_set_llguidances_options():
    assert prepared({**INTEGER, "x-guidance": {"lenient": True}}) == prepared(INTEGER)


def random_schema(draw, depth):
    def inner():
        return random_schema(draw, depth - 1)

    name = draw.choice("ab")
    plain = [
        {"type": draw.sample(["object", "array", "string", "integer", "number", "null"], 2)},
        {"enum": draw.sample(VALUES, 4)},
        {draw.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): draw.choice([0, 1, 1.5])},
        {draw.choice(["min", "max"]) + draw.choice(["Length", "Items", "Properties"]): draw.choice([0, 1, 2])},
        {"multipleOf": 2},
        {"pattern": draw.choice(["^a", "b$"])},
        {"required": [name]},
        {"dependentRequired": {"a": ["b"]}},
    ]
    nested = [
        lambda: {draw.choice(["oneOf", "anyOf", "allOf"]): [inner(), inner()]},
        lambda: {"oneOf": [inner(), inner(), inner()]},
        lambda: {"not": inner()},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
        lambda: {"properties": {name: inner()}},
        lambda: {"patternProperties": {f"^{name}": inner()}},
        lambda: {"additionalProperties": draw.choice([False, inner()])},
        lambda: {draw.choice(["items", "contains", "propertyNames"]): inner()},
        lambda: {"prefixItems": [inner()]},
    ]
    schema = {}
    for _ in range(draw.choice([1, 1, 2])):
        schema |= draw.choice(nested)() if depth and draw.random() < 0.7 else draw.choice(plain)
    return schema


VALUES = [None, True, 0, 1, 1.5, 2, "", "a", "ab", "b", [], [1], ["a", 2], [[], 0], {}]
VALUES += [{"a": 1}, {"b": "a"}, {"a": "ab", "b": 2}, {"b": 0, "a": None}, {"c": 1}, {"a": {}}, {"a": {"b": 1}}]


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 2000), marks=pytest.mark.exhaustive)])
def test_random_logic_never_allows_an_invalid_value(seeds):
    written = 0
    for seed in seeds:
        schema = random_schema(random.Random(seed), 3)
        if seed % 2:
            schema["$schema"] = "https://json-schema.org/draft/2020-12/schema"
        validator = jsonschema.Draft202012Validator(schema)
        try:
            matcher = matcher_for(schema)
        except ValueError:
            continue
        values = [value for value in VALUES if writes(matcher, value)] + list(map(json.loads, walks(matcher, 2)))
        written += len(values)
        for value in values:
            assert validator.is_valid(value), (schema, value)
    assert written > 3 * len(seeds)


@pytest.mark.parametrize("step", ["0.01", "0.25", "1.5", "0.125", "7", "3600"])
def test_multiples_are_exact_in_decimal(step):
    matcher = matcher_for({"multipleOf": json.loads(step)})
    for text in walks(matcher, 10):
        assert Fraction(text) % Fraction(step) == 0, text
    for text in ["-21", "0.07", "0.3", "0.5", "0.375", "4.5", "10", "7200"]:
        assert writes_text(matcher, text) == (Fraction(text) % Fraction(step) == 0), text


def test_numbers_keep_to_their_bounds():
    draw = random.Random(0)
    edges = [-100, -10.5, -1, -0.25, -0.001, 0, 0.001, 0.1, 0.25, 0.99, 1, 1.05, 9.9, 10, 120]
    numbers = sorted({round(edge + change, 4) for edge in edges for change in (-0.05, -0.0001, 0, 0.0001, 0.05, 1)})
    for _ in range(60):
        low, high = sorted(draw.sample(edges, 2))
        schema = {draw.choice(["minimum", "exclusiveMinimum"]): low, draw.choice(["maximum", "exclusiveMaximum"]): high}
        schema = dict(draw.sample(sorted(schema.items()), draw.choice([1, 2])))
        matcher = matcher_for(schema)
        validator = validator_for(schema)
        for number in numbers:
            assert writes(matcher, number) == validator.is_valid(number), (schema, number)


def chain(length, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**definitions, str(length): INTEGER}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "not JSON"),
        ('{"const": NaN}', "not JSON"),
        ("[1]", "must be a JSON object"),
        ({"description": "a" * 100_000}, "over the limit of 100,000"),
        (False, "no finite value"),
        (closed(a={"$ref": "#"}), "no finite value"),
        ({"$ref": "#"}, "refers to itself"),
        ({"$ref": "other.json"}, "not a part of this schema"),
        ({"type": "str"}, "type 'str' at # is unknown"),
        ({"items": {"minLength": -1}}, "minLength at #/items"),
        ({"properties": {"a": {"pattern": "(?!a)"}}}, r"pattern at #/properties/a: \(\?! is not implemented"),
        ({"pattern": r"(a)\1"}, "is not implemented"),
        ({"pattern": "a{3,1}"}, "pattern or format cannot be compiled"),
        ({"format": "ipv4network"}, "format ipv4network"),
        ({"items": STRING, "uniqueItems": True}, "uniqueItems"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({**INTEGER, "not": {"multipleOf": 2}}, "opposite of multipleOf at #/not"),
        ({"$dynamicRef": "#a"}, "dynamicRef"),
        ({"allOf": [{}], "unevaluatedProperties": False}, "unevaluatedProperties beside allOf"),
        ({"minItems": 10**9}, "minItems"),
        ({"const": 2**53 + 1}, "cannot be written exactly"),
        ({"multipleOf": 1e-300}, "multipleOf"),
        ({"anyOf": [{"multipleOf": 997}, {"multipleOf": 991}]}, "too few common factors"),
        ({"multipleOf": 2**20}, "multipleOf is over 10,000"),
        ({"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(40)}}, "over 256 alternatives"),
        (chain(150, lambda inner: {"items": inner}), "over 100 deep"),
        (chain(30, lambda inner: {"allOf": [inner, inner]}), "over 300,000 steps"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_kept_to_is_refused_by_name(schema, cause):
    with pytest.raises(ValueError, match=cause):
        prepared(schema)


def test_a_reference_never_opens_a_file(tmp_path):
    path = tmp_path / "other.json"
    path.write_text(json.dumps(INTEGER))
    with pytest.raises(ValueError, match="not a part of this schema"):
        prepared({"$ref": path.as_uri()})


@pytest.mark.exhaustive
def test_the_script_counts_a_files_instances(tmp_path):
    tests = [{"valid": True, "data": {"b": 1, "a": 1}}, {"valid": False, "data": {"a": 1}}]
    path = tmp_path / "cases.jsonl"
    path.write_text(json.dumps({"schema": closed(a=INTEGER, b=INTEGER), "tests": tests}))
    script = Path(__file__).parents[2] / "scripts" / "schemas.py"
    lines = subprocess.check_output([sys.executable, script, path], text=True).splitlines()
    assert [line.split(": ")[1][:6] for line in lines] == ["1 of 1", "0 of 1", "1 of 1", "0 of 1"]
