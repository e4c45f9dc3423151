"""`--template` and `--system`, which make prompts from records."""

import json
import math
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jspec import generate
from jspec.text.prompt_template import PromptTemplate
from tests.cli.echo import bulk, echo_llm, half_done, texts, write_prompts, written  # noqa: F401

FIELDS = {"q": "Why?", "first name": "A", "a.b": "dot", "0": "zero", "n": 3, "list": ["é", None], "braces": "{q} {{q}}"}


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        ("{q} {first name} {a.b} {0} { Q }", "Why? A dot zero Why?"),
        ("{n} {list}", '3 ["é", null]'),
        ("{braces}", "{q} {{q}}"),
        ('{q} as {"a": {"b": [{}]}}', 'Why? as {"a": {"b": [{}]}}'),
        ('{q} as {{"a": {{"b": 1}}}}', 'Why? as {"a": {"b": 1}}'),
        ('{"q": "{q}", "more": {"n": {n}}}', '{"q": "Why?", "more": {"n": 3}}'),
        ("{q} as {\n  label: x\n} or {'a': 1}", "Why? as {\n  label: x\n} or {'a': 1}"),
        (r"{q} \boxed{} \boxed{{answer}} {{{n}}} {...} }{", r"Why? \boxed{} \boxed{answer} {3} {...} }{"),
    ],
)
def test_fields_are_filled_in_and_other_braces_stay(source, prompt):
    assert PromptTemplate(source).fill(FIELDS, "here") == prompt


@pytest.mark.parametrize("name", ["q.__class__", "list[0]", "q!r", "n:03d"])
def test_a_name_is_only_ever_a_name(name):
    with pytest.raises(ValueError, match="here: the record has no field"):
        PromptTemplate("{" + name + "}").fill(FIELDS, "here")


@pytest.mark.parametrize("name", ["in.csv", "in.tsv", "table.txt", "in.jsonl", "in.json", "lines.txt", "in.parquet"])
def test_every_kind_of_file_gives_the_same_prompts(llm, name):
    records = [{"role": "poet", "Topic, short": "a, b"}, {"role": "cook", "Topic, short": "{role}"}]
    tabs = "role\tTopic, short\npoet\ta, b\ncook\t{role}\n"
    contents = {
        "in.csv": 'My data\n\nrole,"Topic, short"\npoet,"a, b"\ncook,{role}\n',
        "in.tsv": tabs,
        "table.txt": tabs,
        "in.json": json.dumps(records),
    }
    Path(name).write_text(contents.get(name, "\n".join(map(json.dumps, records))))
    if name == "in.parquet":
        pq.write_table(pa.Table.from_pylist(records), name)
    Path("template.txt").write_text("As a {role}:\r\n{Topic, short}\r\n", "utf-8-sig")
    assert bulk("--prompts", name, "--template", "template.txt") == 0
    assert llm.prompts == ["As a poet:\na, b", "As a cook:\n{role}"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"texts": "b"}, "no field 'text'.*did you mean texts"),
        ({"text": None}, "is null"),
        ({"text": math.nan}, "is null"),
    ],
)
def test_a_missing_or_null_field_is_named_before_any_work(llm, record, message):
    write_prompts({"text": "a"}, record)
    with pytest.raises(ValueError, match=f"in.jsonl, line 2: .*{message}"):
        bulk("--template", "Say {text}")
    assert (llm.loads, Path("out.jsonl").exists()) == (0, False)


@pytest.mark.parametrize("template", ["absent.txt", "Say {{text}}", "x" * 5000])
def test_a_template_without_a_field_is_refused(llm, template):
    with pytest.raises(ValueError, match="is no file, and names no field"):
        bulk("--template", template)


def test_other_fields_are_data_unless_they_are_named_as_options(llm, capsys):
    write_prompts({"q": "a", "choices": ["x"], "temperature": -40, "max_tokens": 3, "system": "Linux", "prompt": "p"})
    assert bulk("--template", "{q} {choices}") == 0
    assert llm.options['a ["x"]'] == {}
    assert written()[0]["temperature"] == -40
    assert "Fields taken as data: temperature, max_tokens, system." in capsys.readouterr().err

    assert bulk("--template", "{q}", "--option-fields", "max_tokens", "system", "--out", "other.jsonl") == 0
    assert llm.prompts[-1] == [{"role": "system", "content": "Linux"}, {"role": "user", "content": "a"}]
    assert llm.options[str(llm.prompts[-1])] == {"max_new_tokens": 3}


def test_an_empty_cell_is_empty_text_and_is_pointed_out(llm, capsys):
    Path("in.csv").write_text("task,input\na,b\nc,\nd,\n")
    assert bulk("--prompts", "in.csv", "--template", "{task}:{input}") == 0
    assert llm.prompts == ["a:b", "c:", "d:"]
    assert capsys.readouterr().err.count("The template's 'input' is empty, first in in.csv, line 3") == 1


def test_a_changed_template_is_refused_and_the_same_one_resumes(llm):
    Path("template.txt").write_text("{prompt}\n")
    before = half_done(llm, "--template", "template.txt")
    Path("template.txt").write_text("{prompt}!\n")
    for flags in (["--template", "template.txt"], []):
        with pytest.raises(ValueError, match="line 1: this is from another --template"):
            bulk(*flags)
    assert Path("out.jsonl").read_bytes() == before
    assert bulk("--template", "{prompt}") == 0
    assert texts() == llm.answered == ["a0", "b0", "c0", "d0"]


def test_the_system_flag_is_for_prompts_that_have_no_system_message(llm):
    tools = [{"type": "function", "function": {"name": "f"}}]
    write_prompts({"prompt": "a", "tools": tools}, {"prompt": "b", "system": "Mine"})
    assert bulk("--system", "Ours") == 0
    assert [prompt[0]["content"] for prompt in llm.prompts] == ["Ours", "Mine"]
    assert llm.prompts[0].tools == tools
    with pytest.raises(ValueError, match="other settings"):
        bulk("--system", "Another")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--template", "{a}"], "--template is for --prompts"),
        (["--prompts", "x", "--option-fields", "seed"], "is for --template"),
        (["--prompts", "x", "--template", "{a}", "--option-fields", "sede"], "takes names of options"),
        (["Hi", "--system", "a", "--raw"], "which --raw skips"),
    ],
)
def test_flags_that_conflict_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        generate.main(arguments)
