import json
import re

import jsonschema
import pytest

from tests.text.constraints.walks import Walker, toy
from tests.text.replies.families import FAMILIES, OSLO, TOOLS

STOP = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 3}, "next": {"$ref": "#/$defs/Stop"}},
    "required": ["name"],
    "additionalProperties": False,
}
TRIP = {
    "$defs": {"Stop": STOP},
    "type": "object",
    "properties": {
        "unit": {"enum": ["km", 'mi"les']},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"type": "string", "pattern": "^[A-Z]{2}", "minLength": 3},
        "on": {"type": "string", "format": "date"},
        "Stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "minItems": 1, "maxItems": 2},
        "fast": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "pair": {"type": "array", "prefixItems": [{"enum": [1, "a", [2, "b"]]}, {"type": "boolean"}], "minItems": 1},
        "counts": {"type": "object", "additionalProperties": {"const": 1}},
    },
    "required": ["unit", "code"],
}
SCHEMAS = {"trip": TRIP, "trip_count": {"type": "object", "properties": {}, "additionalProperties": False}}
TRIP_TOOLS = [{"type": "function", "function": {"name": name, "parameters": x}} for name, x in SCHEMAS.items()]
ANSWER = {
    "type": "object",
    "properties": {"name": {"const": "Bob"}},
    "required": ["name"],
    "additionalProperties": False,
}
CALLERS = ["Qwen2.5", "Qwen3.5", "Llama", "Mistral", "Magistral", "Gemma 4", "gpt-oss"]
each_caller = pytest.mark.parametrize("family", CALLERS)


def walker_of(family, markers=True, tools=TRIP_TOOLS, **options):
    if family in ("Qwen3.5", "Magistral", "gpt-oss"):
        options["thinking_budget"] = 2
    return Walker(toy(family, markers), tools=tools, **options)


def valid_calls(message):
    """Their names."""
    for call in message["tool_calls"]:
        schema = SCHEMAS[call["function"]["name"]]
        arguments = json.loads(call["function"]["arguments"])
        jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(arguments)
    return [call["function"]["name"] for call in message["tool_calls"]]


@each_caller
def test_whatever_required_allows_is_read_as_valid_calls(family):
    walker = walker_of(family, tool_choice="required")
    replies = []
    for tokens in walker.walks(25):
        message = walker.message(tokens)
        assert message["content"] is None
        replies.append(valid_calls(message))
    assert all(replies)
    assert {name for names in replies for name in names} == SCHEMAS.keys()
    assert (max(map(len, replies)) > 1) == (family not in ("Llama", "gpt-oss"))


@each_caller
def test_a_named_tool_is_called_once_and_so_is_any_without_parallel_calls(family):
    named = walker_of(family, tool_choice={"type": "function", "function": {"name": "trip"}})
    assert [valid_calls(named.message(tokens)) for tokens in named.walks(8)] == [["trip"]] * 8
    single = walker_of(family, tool_choice="required", parallel_tool_calls=False)
    assert {len(valid_calls(single.message(tokens))) for tokens in single.walks(8)} == {1}


@pytest.mark.parametrize("family", [*CALLERS, "Qwen3"])
@pytest.mark.parametrize("markers", [True, False], ids=["one token", "several"])
def test_a_call_as_the_template_writes_it_is_allowed_and_none_forbids_it(family, markers):
    reply = FAMILIES[family].reply.replace("Wait.\n\n", "").replace("Wait.\n", "").replace("Wait.", "")
    prompt = "<|think|>" if family == "Gemma 4" else "Hi"
    options = {"prompt": prompt, "tools": TOOLS}
    assert Walker(toy(family, markers), tool_choice="required", **options).takes(reply)
    assert not Walker(toy(family, markers), tool_choice="none", **options).takes(reply)
    required = Walker(toy(family, markers), tool_choice="required", **options)
    assert not required.takes(re.sub(r"(days\W+)2", r"\1true", reply))


@each_caller
def test_none_allows_any_other_answer(family):
    lead = {"Qwen3.5": "Hm.</think>\n\n", "gpt-oss": "<|channel|>final<|message|>"}.get(family, "")
    assert Walker(toy(family), tools=TOOLS, tool_choice="none").takes(lead + 'No <tool> {"name": é}\n')


@pytest.mark.parametrize("markers", [True, False], ids=["one token", "several"])
def test_without_parallel_calls_a_free_reply_ends_at_its_first_call(markers):
    walker = Walker(toy("Qwen2.5", markers), tools=TOOLS, parallel_tool_calls=False)
    call = '<tool_call>\n{"name": "weather", "arguments": ' + OSLO[1] + "}\n</tool_call>"
    assert walker.takes("No <tool>.")
    assert walker.takes(call)
    assert walker.next_texts("Wait.\n", call) == {"</s>"}


@each_caller
def test_with_a_schema_the_reply_is_calls_or_the_schemas_answer(family):
    walker = walker_of(family, json_schema=ANSWER)
    kinds = set()
    for tokens in walker.walks(25):
        message = walker.message(tokens)
        if valid_calls(message):
            assert message["content"] is None
        else:
            assert message["content"].replace(" ", "") == '{"name":"Bob"}', walker.text(tokens)
        kinds.add(message["content"] is None)
    assert True in kinds
    lead = {"Qwen3.5": "</think>\n\n", "gpt-oss": "<|channel|>final<|message|>"}.get(family, "")
    assert walker.takes(lead + '{"name": "Bob"}')


def test_gpt_oss_may_choose_a_call_in_its_own_spelling():
    call = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>" + OSLO[1]
    assert Walker(toy("gpt-oss"), tools=TOOLS, json_schema=ANSWER).takes(call)


@pytest.mark.parametrize("family", ["Qwen3.5", "Llama", "Gemma 4"])
def test_the_mask_follows_from_the_tokens_alone_within_calls(family):
    walker_of(family, json_schema=ANSWER).check_matcher(80)
    walker_of(family, tool_choice="trip").check_matcher(80)


def tool_with(parameter):
    return [{"name": "f", "parameters": {"type": "object", "properties": {"x": parameter}}}]


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("Qwen2.5", {"tool_choice": "required", "tools": None}, "needs tools"),
        ("Qwen2.5", {"tool_choice": "trips"}, "did you mean trip"),
        ("Qwen2.5", {"tool_choice": {"type": "custom"}}, "must be 'auto', 'none'"),
        ("Qwen2.5", {"tool_choice": "required", "regex": "a"}, "leaves no answer to keep to regex"),
        ("Qwen2.5", {"tool_choice": "none", "tools": [{"name": 'a"b'}]}, "tools has the name"),
        ("Qwen3.5", {"tool_choice": "f", "tools": tool_with({"format": "ipv6"})}, "cannot keep to the format 'ipv6'"),
        ("Gemma 4", {"tool_choice": "f", "tools": tool_with({"required": ["a b"]})}, "cannot keep to the key 'a b'"),
        ("Gemma 4", {"tool_choice": "f", "tools": tool_with({"$ref": "#/no"})}, "the tool f: "),
    ],
)
def test_what_cannot_be_forced_is_refused_by_name(family, options, cause):
    with pytest.raises(ValueError, match=cause):
        walker_of(family, **options)


def test_a_call_that_is_not_forced_is_not_refused_for_its_schema():
    walker = walker_of("Gemma 4", tools=tool_with({"format": "ipv6"}), parallel_tool_calls=False)
    assert walker.takes('<|tool_call>call:f{x:[1,<|"|>a<|"|>,{y:null}]}<tool_call|>')
