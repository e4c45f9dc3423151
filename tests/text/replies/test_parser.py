"""A reply's text becomes the same message, however it is cut into pieces."""

import functools
import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspec.text.replies.forms import Start, form_of
from jspec.text.replies.parser import ReplyParser
from tests.text.replies.families import (
    ANALYSIS,
    BERN,
    FAMILIES,
    NESTED,
    OSLO,
    QUESTION,
    TOOLS,
    Family,
    chatml,
    summary,
    tagged,
)

every_family = pytest.mark.parametrize("name", FAMILIES)
calling_families = pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.calls])


@functools.cache
def reader(name):
    return FAMILIES[name].reader()


def cut(text, places):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(places), len(text)])]


def read_both_ways(read, reply):
    message = read(reply)
    assert read(*reply, "") == message
    return summary(message)


@every_family
def test_a_reply_is_the_same_whole_by_characters_and_cut_once_anywhere(name):
    family = FAMILIES[name]
    read = reader(name)
    assert read_both_ways(read, family.reply) == (family.reasoning, family.content, family.calls)
    whole = read(family.reply)
    for place in range(len(family.reply) + 1):
        assert read(*cut(family.reply, [place])) == whole


@pytest.mark.exhaustive
@every_family
def test_a_reply_is_the_same_cut_twice_anywhere(name):
    reply = FAMILIES[name].reply
    whole = reader(name)(reply)
    for places in itertools.combinations(range(1, len(reply)), 2):
        assert reader(name)(*cut(reply, places)) == whole


@every_family
@settings(max_examples=30, deadline=None)
@given(data=st.data())
def test_a_jumbled_reply_raises_nothing_and_is_the_same_in_any_pieces(name, data):
    reply = FAMILIES[name].reply
    words = [*re.split(r"(<[^<>]*>|\[[A-Z_/]+\])", reply), reply, "\n", " ", '"', "\\", "<"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=10)))
    places = data.draw(st.lists(st.integers(0, len(text)), max_size=8))
    read = reader(name)
    assert read(*cut(text, places)) == read(*text, "") == read(text)


@calling_families
def test_a_call_that_is_cut_off_stays_content(name):
    family = FAMILIES[name]
    for end in range(family.reply.index("Oslo") + 4, family.reply.index("2", family.reply.index("Oslo")) + 1):
        _, content, calls = summary(reader(name)(family.reply[:end]))
        assert not calls
        assert content.endswith(family.reply[family.reply.index("weather") : end])


@calling_families
def test_with_no_tools_nothing_is_a_call(name):
    family = FAMILIES[name]
    reasoning, content, calls = read_both_ways(family.reader(tools=()), family.reply)
    assert (reasoning, calls) == (family.reasoning, ())
    assert content.endswith(family.reply[family.reply.index("weather") :])


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.5", "SmolLM3", "Magistral", "Gemma 4", "gpt-oss"])
def test_a_call_inside_the_thinking_is_no_call(name):
    family = FAMILIES[name]
    form = form_of(family.tokenizer())
    call = family.reply[family.reply.index(form.calls.marker) :].strip()
    assert summary(reader(name)(family.reply.replace("Hm.", call + "Hm."))) == (
        call + family.reasoning,
        family.content,
        family.calls,
    )


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("Qwen3", "  Spaces stay. \n"),
        ("Qwen3", "Write <think>so</think>."),
        ("Qwen3", "Ends with <tool_"),
        ("Qwen3", "A\n<tool_call>\nweather(Oslo)\n</tool_call>\nB"),
        ("Qwen3", "<tool_call>[]</tool_call><tool_call>7</tool_call><tool_call></tool_call>"),
        ("Qwen3", tagged("[1]")),
        ("Qwen3", tagged('{"days": NaN}')),
        ("Qwen3", tagged('{"city": "\\ud83d"}')),
        ("Qwen3", tagged("[" * 2000)),
        ("Llama", '{"name": "Ada", "born": 1815}'),
        ("Llama", 'Call {"name": "weather", "parameters": {}}'),
        ("Mistral", '[TOOL_CALLS] [{"name": "weather", "arguments": {}}, 7]'),
        ("Gemma 4", "<|tool_call>call:weather{city:Oslo}<tool_call|>"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_thinking_and_no_call_is_content_to_the_letter(name, reply):
    assert read_both_ways(reader(name), reply) == (None, reply, ())


def test_stray_text_among_parameters_is_not_lost():
    call = NESTED.format("Oslo", "and tomorrow\n")
    assert read_both_ways(reader("Qwen3.5"), "</think>" + call) == (None, call, ())


def test_a_malformed_call_spoils_no_other():
    reply = tagged('{"city": "Oslo}') + "\n" + tagged(BERN[1]) + "\nDone."
    assert read_both_ways(reader("Qwen3"), reply) == (None, tagged('{"city": "Oslo}') + "\nDone.", (BERN,))


@pytest.mark.parametrize("name", ["Qwen2.5", "Qwen3.5", "Mistral", "Magistral", "Gemma 4", "gpt-oss"])
def test_a_marker_within_an_argument_is_text(name):
    city = "}</tool_call><tool_call|>[TOOL_CALLS]<|end|>, a:é"
    _, _, calls = read_both_ways(reader(name), FAMILIES[name].reply.replace("Oslo", city))
    assert json.loads(calls[0][1]) == {"city": city, "days": 2}


def test_gemmas_keys_need_not_be_words():
    reply = '<|tool_call>call:weather{a-b:{c d:[1,None,<|"|>"x"\n<|"|>]},e:true}<tool_call|>'
    [(_, arguments)] = read_both_ways(reader("Gemma 4"), reply)[2]
    assert json.loads(arguments) == {"a-b": {"c d": [1, None, '"x"\n']}, "e": True}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "0.5", 0.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/Place"}, '{"x": 1}', {"x": 1}),
        ({"$ref": "#/$defs/Loop"}, "1", "1"),
        ({"$ref": "#/$defs/Missing"}, "1", "1"),
    ],
)
def test_a_nested_parameter_is_typed_by_the_tools_schema(schema, text, value):
    definitions = {"Place": {"type": "object"}, "Loop": {"$ref": "#/$defs/Loop"}}
    tool = {"name": "weather", "parameters": {"properties": {"city": schema}, "$defs": definitions}}
    [(_, arguments)] = summary(FAMILIES["Qwen3.5"].reader([tool])("</think>" + NESTED.format(text, "")))[2]
    assert arguments == json.dumps({"city": value})


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("Qwen3", "<think>\nHm.\n</think>\n\n"),
        ("gpt-oss", ANALYSIS + "<|channel|>final<|message|>"),
        ("its own response template", "<muse>Hm.</muse>"),
    ],
)
def test_markers_in_a_constrained_answer_are_content(name, before):
    answer = f"Said: {FAMILIES[name].reply}<|end|><|im_end|>!"
    assert read_both_ways(FAMILIES[name].reader(constrained=True), before + answer) == ("Hm.", answer, ())


def test_a_constrained_answer_that_looks_like_llamas_call_is_one_only_if_it_names_a_tool():
    family = FAMILIES["Llama"]
    read = family.reader(constrained=True)
    answer = family.reply.replace("weather", "Ada")
    assert read_both_ways(read, answer) == (None, answer, ())
    assert read_both_ways(read, family.reply) == (None, None, family.calls)


@pytest.mark.parametrize("ending", ["", "<|end|>", "<|end|><|start|>", "<|end|><|start|>assistant<|channel|>fin"])
def test_a_header_that_is_cut_off_is_no_content(ending):
    assert read_both_ways(reader("gpt-oss"), "<|channel|>analysis<|message|>Hm." + ending) == ("Hm.", "", ())


def test_text_is_streamed_as_it_comes():
    family = FAMILIES["Qwen3"]
    parser = ReplyParser(form_of(family.tokenizer()), family.prompt(), TOOLS)
    assert parser.feed("<think>\nHm").reasoning == "Hm"
    assert parser.feed("</think>\n\nWait <").content == "Wait"
    assert parser.feed("3").content == " <3"
    assert len(parser.feed(tagged(OSLO[1]) + "\n").tool_calls) == 1


def test_ids_repeat_are_new_to_the_chat_and_suit_mistral():
    def ids(family, prompt, reply):
        parsed = ReplyParser(form_of(family.tokenizer()), prompt, TOOLS).feed(reply, final=True)
        return [call["id"] for call in parsed.tool_calls]

    qwen = FAMILIES["Qwen2.5"]
    first = ids(qwen, "a", tagged("{}") * 2)
    assert first == ids(qwen, "a", tagged("{}") * 2)
    both_turns = first + ids(qwen, "ab", tagged("{}") * 2)
    assert len(set(both_turns)) == 4
    assert all(re.fullmatch(r"[A-Za-z0-9]{9}", call_id) for call_id in both_turns)

    mistral = FAMILIES["Mistral"]
    assert ids(mistral, "a", mistral.reply) == ["abc123XYZ"]
    assert ids(mistral, mistral.reply + "[/INST]", mistral.reply) != ["abc123XYZ"]


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("Qwen2.5", Start.PAST_THINKING),
        ("Qwen3", Start.BEFORE_THINKING),
        ("Qwen3, not thinking", Start.PAST_THINKING),
        ("Qwen3.5", Start.IN_THINKING),
        ("DeepSeek-R1", Start.IN_THINKING),
        ("Magistral", Start.BEFORE_THINKING),
        ("Gemma 4", Start.BEFORE_THINKING),
        ("gpt-oss", Start.IN_HEADER),
    ],
)
def test_the_prompt_says_where_the_reply_starts(name, start):
    family = FAMILIES[name]
    assert "<think>" in QUESTION[0]["content"]
    assert form_of(family.tokenizer()).start(family.prompt()) is start


def test_a_template_with_no_markers_has_no_form():
    assert form_of(Family(chatml("{{ m.content }}"), "").tokenizer()) is None
