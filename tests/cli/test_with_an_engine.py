"""Batch files, choices and the terminal's chat, on one toy model that all these tests share."""

import io
import json
import math
import signal
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

import jspec
from jspec import generate
from jspec.cli import terminal_chat

pytestmark = pytest.mark.slow
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(chat_model):
    return jspec.LLM(chat_model, batch_size=4, max_length=128)


@pytest.fixture
def command(llm, chat_model, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jspec.llm.LLM", lambda **_: llm)
    return lambda *arguments: generate.main(["--model", str(chat_model), *map(str, arguments)])


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def read_lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def request(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", "max_tokens": 5, **body}}


def test_a_batch_file_gets_openais_output_and_resumes(command, llm, monkeypatch):
    requests = [
        request("chat", messages=HELLO),
        request("bad", messages=HELLO, temperature=-1),
        request("samples", "/v1/completions", prompt=["a", "b"], n=2, temperature=1, seed=3),
        request("long", messages=HELLO, max_tokens=999),
        request("stream", messages=HELLO, stream=True),
        request("url", "/v1/embeddings", input="a"),
    ]
    write_lines("in.jsonl", requests)
    submitted = []
    submit = llm.engine.submit
    monkeypatch.setattr(llm.engine, "submit", lambda new, **how: submitted.append(len(new)) or submit(new, **how))
    assert command("--prompts", "in.jsonl", "--out", "out.jsonl") == 1
    assert max(submitted) == 5, "requests with different options go to the engine together"
    monkeypatch.setattr(llm.engine, "submit", submit)

    lines = read_lines("out.jsonl")
    assert [line["custom_id"] for line in lines] == [line["custom_id"] for line in requests]
    assert [line["response"]["status_code"] for line in lines] == [200, 400, 200, 400, 400, 400]
    assert [line["error"] is None for line in lines] == [True, False, True, False, False, False]
    assert len({line["id"] for line in lines}) == 6
    bodies = [line["response"]["body"] for line in lines]
    assert (bodies[1]["error"]["param"], lines[3]["error"]["code"]) == ("temperature", "context_length_exceeded")
    [expected] = llm.generate(HELLO, max_new_tokens=5)
    assert ChatCompletion.model_validate(bodies[0]).choices[0].message.content == expected.text
    samples = llm.generate(["a", "b"], raw=True, n=2, temperature=1, seed=3, max_new_tokens=5)
    assert [choice.text for choice in Completion.model_validate(bodies[2]).choices] == [x.text for x in samples]

    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes()[:-9])
    requests[1] = request("bad", messages=HELLO)
    write_lines("in.jsonl", requests)
    assert command("--prompts", "in.jsonl", "--out", "out.jsonl") == 1
    resumed = read_lines("out.jsonl")
    assert resumed[1]["response"]["body"]["choices"] == bodies[0]["choices"]
    assert [resumed[0], *resumed[2:]] == [lines[0], *lines[2:]]


def test_each_choice_has_its_probability_in_every_output(command, llm, capsys):
    write_lines("in.jsonl", [{"prompt": "Hi"}, {"prompt": "Hi", "max_new_tokens": 1}])
    flags = "--prompts", "in.jsonl", "--choices", "yes", "no", "--top-logprobs", 2, "--prompt-logprobs", 1
    [expected] = llm.choice_probabilities(["Hi"], ["yes", "no"])
    assert math.isclose(sum(expected.values()), 1)
    command(*flags, "--json")
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert command(*flags, "--out", "out.jsonl") == command(*flags, "--out", "out.parquet") == 0
    rows = pq.read_table("out.parquet").to_pylist()
    lines = read_lines("out.jsonl")
    for result in (*printed, *lines, *rows):
        assert dict(result["choice_probabilities"]) == pytest.approx(expected)
        assert result["message"]["content"] == result["text"]
    assert {str(token): logprob for token, logprob in rows[0]["top_logprobs"][0]} == lines[0]["top_logprobs"][0]
    assert rows[0]["prompt_logprobs"] == lines[0]["prompt_logprobs"]


def test_a_schema_may_be_a_file_only_in_the_flag(command):
    Path("schema.json").write_text('{"const": "from the file"}')
    write_lines("in.jsonl", [{"prompt": "Hi"}, {"prompt": "Hi", "json_schema": "schema.json"}])
    flags = "--prompts", "in.jsonl", "--out", "out.jsonl", "--json-schema", "schema.json", "--max-new-tokens", 30
    assert command(*flags) == 1
    from_flag, from_record = read_lines("out.jsonl")
    assert from_flag["text"] == '"from the file"'
    assert "json_schema" in from_record["error"]
    Path("schema.json").write_text('{"const": "changed"}')
    with pytest.raises(ValueError, match="other settings"):
        command(*flags)


@pytest.fixture
def turns(llm, monkeypatch):
    """The messages and the request of each turn that the model took."""
    turns = []
    submit = llm.submit

    def noting(messages, **options):
        turns.append((messages, submit(messages, **options)))
        return turns[-1][1]

    monkeypatch.setattr(llm, "submit", noting)
    return turns


def letters(llm):
    """Flags under which the toy writes text that becomes the same tokens again."""
    return "--logit-bias", json.dumps({llm.tokenizer.convert_tokens_to_ids(letter): 50 for letter in "abc"})


def test_a_piped_chat_keeps_its_history_in_the_cache_and_outlives_a_full_context(
    command, llm, turns, monkeypatch, capsys
):
    lines = ["One", "Two\\", "lines", "x" * 80, "/new", "Three"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO("\n".join(lines).encode()))))
    assert command("--chat", "--system", "Be", "--max-new-tokens", 8, *letters(llm)) == 1
    first, second, third = (request.result() for _, request in turns)
    out, err = capsys.readouterr()
    assert out.splitlines() == [first.text, second.text, third.text]
    assert [message["content"] for message in turns[1][0]] == ["Be", "One", first.text, "Two\nlines"]
    assert second.stats.cached_tokens > first.stats.prompt_tokens
    assert "over the limit of 128: shorten it. /new starts afresh" in err
    assert [message["content"] for message in turns[2][0]] == ["Be", "Three"]


def test_ctrl_c_stops_an_answer_and_keeps_the_chat(command, llm, turns, monkeypatch, capsys):
    class Keyboard(io.StringIO):
        def isatty(self):
            return True

    show = terminal_chat.Screen.show
    step = llm.engine.step

    def interrupted(screen, reasoning, content):
        show(screen, reasoning, content)
        if len(turns) == 1 and content:
            signal.raise_signal(signal.SIGINT)

    def waiting_for_ctrl_c(*arguments, **options):
        """A toy would finish before anyone could press a key."""
        sequence = turns[0][1].sequence if turns else None
        if sequence is None or sequence.cancelled or not sequence.answer_length:
            step(*arguments, **options)

    monkeypatch.setattr(sys, "stdin", Keyboard("One\nTwo\n"))
    monkeypatch.setattr(terminal_chat.Screen, "show", interrupted)
    monkeypatch.setattr(llm.engine, "step", waiting_for_ctrl_c)
    assert command("--chat", *letters(llm)) == 0
    first, second = (request.result() for _, request in turns)
    assert (first.finish_reason, second.finish_reason) == ("cancelled", "length")
    assert [message["content"] for message in turns[1][0]] == ["One", first.text, "Two"]
    err = capsys.readouterr().err
    assert "Stopped" in err
    assert "The context of 128 tokens is full: /new starts afresh" in err
