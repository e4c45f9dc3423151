"""The options that a record of a prompt file holds."""

import json
import math

import pytest

import jspec
from jspec import generate
from jspec.cli.questions import Questioner
from jspec.text.prompt_files import Record


def question(fields, flags=None, data_fields=()):
    return Questioner(flags or {}, data_fields).question(0, Record("in, line 1", {"prompt": "Hi", **fields}, "Hi"))


@pytest.mark.parametrize(
    ("name", "cell", "value"),
    [
        ("max_new_tokens", " 12", 12),
        ("seed", str(2**64 - 1), 2**64 - 1),
        ("seed", "1e3", 1000),
        ("top_p", "0.5", 0.5),
        ("stop", "\n", "\n"),
        ("stop", "7", "7"),
        ("stop", '["a", "b"]', ["a", "b"]),
        ("stop_token_ids", "[5, 6]", [5, 6]),
        ("stop_token_ids", "5", 5),
        ("ignore_eos", "False", False),
        ("logprobs", "sampled", "sampled"),
        ("logprobs", "1", True),
        ("logit_bias", '{"4": -1}', {"4": -1}),
        ("regex", "[0-9]+", "[0-9]+"),
        ("thinking_budget", "64", 64),
        ("tool_choice", "required", "required"),
        ("tool_choice", '{"function": {"name": "f"}}', {"function": {"name": "f"}}),
        ("json_schema", '{"type": "null"}', '{"type": "null"}'),
        ("chat_template_kwargs", '{"enable_thinking": false}', {"enable_thinking": False}),
    ],
)
def test_a_cell_means_what_the_value_in_json_does(name, cell, value):
    assert question({name: cell}).options == question({name: value}).options == {name: value}


@pytest.mark.parametrize("missing", [None, "", math.nan])
def test_a_missing_value_leaves_the_flag(missing):
    asked = question({"max_new_tokens": missing, "choices": missing}, {"max_new_tokens": 9})
    assert (asked.options, asked.error) == ({"max_new_tokens": 9}, None)


def test_a_constraint_replaces_that_of_the_flags_and_a_mapping_adds_to_theirs():
    flags = {"regex": "a+", "chat_template_kwargs": {"a": 1, "b": 1}}
    fields = {"json_schema": {"type": "null"}, "chat_template_kwargs": {"b": 2}}
    assert question(fields, flags).options == fields | {"chat_template_kwargs": {"a": 1, "b": 2}}


def test_a_tool_choice_of_auto_replaces_that_of_the_flags():
    assert question({"tool_choice": "auto"}, {"tool_choice": "required"}).options == {"tool_choice": "auto"}


def test_the_choices_of_a_data_set_do_not_displace_those_of_the_flags():
    fields, flags = {"choices": ["Paris", "Rome"]}, {"choices": ["A", "B"]}
    assert "--data-fields choices" in question(fields, flags).error
    assert question(fields, flags, ["choices"]).options == flags


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_new_tokens": "many"}, "max_new_tokens='many' is out of range"),
        ({"max_new_tokens": 2.5}, "max_new_tokens=2.5 is out of range"),
        ({"temperature": [1]}, "temperature=[1] is out of range"),
        ({"thinking_budget": [1]}, "a record takes one"),
        ({"n": 10**6}, "n=1000000 is out of range"),
        ({"ignore_eos": "no"}, "must be true or false"),
        ({"choices": "a|b"}, "choices must be a list"),
        ({"logit_bias": "x"}, "logit_bias: 'x' is not a JSON object"),
        ({"regex": "a", "choices": ["a"]}, "both regex and choices"),
        ({"max_tokens": 1, "max_new_tokens": 2}, "both max_tokens and max_new_tokens"),
        ({"response_format": {"type": "json_object"}}, "write json_schema"),
    ],
)
def test_an_option_that_cannot_be_applied_is_an_error(fields, message):
    error = question(fields).error
    assert error.startswith("in, line 1: ")
    assert message in error


def test_a_misspelt_data_field_is_refused():
    with pytest.raises(ValueError, match="did you mean choices"):
        Questioner({}, ["choises"])


@pytest.mark.slow
def test_each_record_gets_the_answer_that_generate_gives_with_its_options(chat_model, tmp_path, capsys):
    own = [{"max_new_tokens": 2}, {"choices": ["yes"]}, {"json_schema": {"type": "null"}}]
    own += [{"temperature": 1, "seed": 3, "n": 2}, {}]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"prompt": "Hi", **options}) for options in own))
    arguments = ["--model", str(chat_model), "--prompts", str(tmp_path / "in.jsonl"), "--max-new-tokens", "9"]
    assert generate.main([*arguments, "--out", str(tmp_path / "out.jsonl")]) == 0
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert (len(lines[0]["tokens"]), lines[1]["text"], lines[2]["text"]) == (2, "yes", "null")

    llm = jspec.LLM(chat_model)
    expected = [result.tokens for options in own for result in llm.generate("Hi", **{"max_new_tokens": 9} | options)]
    assert [line["tokens"] for line in lines] == expected
    generate.main([*arguments, "--json"])
    assert [json.loads(line)["tokens"] for line in capsys.readouterr().out.splitlines()] == expected
