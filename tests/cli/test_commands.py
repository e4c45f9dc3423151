import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import jspec
from jspec import bench, generate, train
from jspec.benchmark import report, sweep
from jspec.cli import command, presets
from jspec.text.colours import printable
from tests.stderr import messages


def run(module, capsys, *arguments):
    try:
        command.run(lambda: module.main([str(argument) for argument in arguments]))
    except SystemExit as stop:
        return stop.code, *capsys.readouterr()
    return 0, *capsys.readouterr()


@pytest.mark.slow
@pytest.mark.smoke
def test_generate_streams_the_answer_and_one_line_of_figures(chat_model, capsys):
    status, out, err = run(generate, capsys, "Hi", "--model", chat_model, "--max-new-tokens", 9)
    assert (status, out) == (0, jspec.LLM(chat_model).generate("Hi", max_new_tokens=9)[0].text + "\n")
    cut, figures = err.splitlines()
    assert cut == "The answer was cut short at the limit of new tokens: raise --max-new-tokens"
    assert figures.startswith("9 tokens")
    assert "1.00 tokens per round" in figures, "--model alone is plain decoding"


@pytest.mark.slow
def test_flags_override_a_preset_and_results_come_as_json_lines(chat_model, tmp_path, capsys):
    (tmp_path / "p.yaml").write_text(f"model: {chat_model}\nmax_new_tokens: 3\nbatch-size: 1\nlogprobs: true\n")
    (tmp_path / "p.jsonl").write_text('{"prompt": "Hi"}\n{"tokens": [5, 6]}\n')
    arguments = "--config", tmp_path / "p.yaml", "--prompts", tmp_path / "p.jsonl", "--json", "--max-new-tokens", 5
    status, out, _ = run(generate, capsys, *arguments)
    records = [json.loads(line) for line in out.splitlines()]
    assert status == 0
    assert [(len(r["tokens"]), len(r["logprobs"]), r["stats"]["prompt_tokens"]) for r in records] == [
        (5, 5, 21),
        (5, 5, 2),
    ]

    (tmp_path / "p.jsonl").write_text('{"prompt": "Hi"}\n\n{"tokens": [999]}\n')
    status, out, err = run(generate, capsys, *arguments)
    assert (status, out) == (2, "")
    assert "p.jsonl, line 3: it holds the token id 999" in err


@pytest.mark.slow
def test_every_sample_of_every_prompt_is_printed(chat_model, tmp_path, capsys):
    samples = jspec.LLM(chat_model).generate(["Hi", "Ho"], n=2, max_new_tokens=4, temperature=1, seed=0)
    expected = [sample.text for sample in samples]
    assert len(set(expected)) == 4
    (tmp_path / "p.txt").write_text("Hi\nHo\n")
    arguments = "--model", chat_model, "--max-new-tokens", 4, "--n", 2, "--temperature", 1, "--seed", 0
    _, out, _ = run(generate, capsys, *arguments, "--prompts", tmp_path / "p.txt", "--json")
    assert [json.loads(line)["text"] for line in out.splitlines()] == expected
    _, out, err = run(generate, capsys, "Hi", *arguments)
    assert out == f"{expected[0]}\n{expected[1]}\n"
    assert err.splitlines()[:2] == ["--- prompt 1, sample 1 of 2", "--- prompt 1, sample 2 of 2"]
    assert "(2 samples," in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either a prompt"),
        ([""], "the prompt is empty"),
        (["Why", "not"], "in quotes"),
        (["Hi", "--temprature", "1"], "did you mean --temperature?"),
        (["Hi", "--top-p", "1.5"], "top_p=1.5 is out of range"),
        (["Hi", "--top-k", "many"], "--top-k"),
        (["Hi", "--mesh", "data"], "data=2,tensor=4"),
        (["Hi", "--config", "defualt"], "did you mean default?"),
        (["Hi", "--model", "./absent"], "there is no folder ./absent"),
        (["--prompts", "absent.txt"], "there is no file absent.txt"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(capsys, arguments, message):
    status, out, err = run(generate, capsys, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_the_default_preset_applies_only_without_a_model():
    assert generate.parser().values(["Hi"])["drafter"] == "ngram+HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "drafter" not in generate.parser().values(["Hi", "--model", "m"])


@pytest.mark.parametrize("path", sorted(presets.folder().glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_presets_open(path):
    for module in (train,) if path.stem.startswith("train") else (generate, bench):
        values = module.parser().values(["--config", path.stem])
        assert values.get("method") in ("lm", "kforcing") or "/" in values["model"]  # those two are for your own model


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly(chat_model):
    arguments = [sys.executable, "-m", "jspec.generate", "Hi", "--model", chat_model]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert messages(process.stderr.read().decode()) == []


def test_control_characters_never_reach_a_terminal():
    assert printable("a\x1b[2J\x9b\r\n\tb") == "a\ufffd[2J\ufffd\n\tb"


@pytest.mark.slow
def test_bench_reports_each_case_against_plain(chat_model, capsys, tmp_path, monkeypatch):
    arguments = (
        "--model",
        chat_model,
        "--drafter",
        chat_model,
        "--draft-tokens",
        2,
        "--limit",
        1,
        "--max-new-tokens",
        10,
    )
    monkeypatch.setattr("jspec.benchmark.profile.PROBE_BYTES", 1 << 20)
    status, out, _ = run(bench, capsys, *arguments, "--ignore-eos", "--json", "--plot", tmp_path / "sweep.svg")
    plain, drafted = map(json.loads, out.splitlines())
    assert (status, plain["drafter"], plain["speedup"], plain["tokens_per_round"]) == (0, "none", 1, 1)
    assert (drafted["tokens_per_round"], drafted["acceptance_by_position"]) == (3, [1, 1])
    assert drafted["speedup"] == pytest.approx(drafted["tokens_per_second"] / plain["tokens_per_second"])
    assert (drafted["verified"], drafted["wasted"], plain["wasted"], plain["drafting_share"]) == (6, 0, None, 0)
    assert plain["drafter_bytes"] == 0 < drafted["drafter_bytes"] < drafted["peak_bytes"] / 2
    assert "Speed over plain decoding" in (tmp_path / "sweep.svg").read_text()
    report.print_sweep([plain, drafted])
    assert "100 100" in capsys.readouterr().out
    assert "in a folder that exists" in run(bench, capsys, *arguments, "--plot", tmp_path / "absent" / "a.png")[2]


@pytest.mark.slow
def test_bench_reads_a_prompt_as_generation_does_even_if_no_two_cases_fit(chat_model, monkeypatch):
    monkeypatch.setattr("jspec.benchmark.profile.PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(sweep, "capacity", SimpleNamespace(free_bytes=lambda _: 0))
    target = jspec.load_model(chat_model)
    cases = sweep.build_cases(target, ["ngram"], [2])
    rows = sweep.measure(target, cases, ["Hi"], 30, {"max_new_tokens": 9}, lambda results: {"result": results[0]})
    [expected] = jspec.LLM(chat_model).generate("Hi", max_new_tokens=9)
    assert [(x["result"].tokens, x["result"].stats.prompt_tokens) for x in rows] == [(expected.tokens, 21)] * 2
    assert rows[1]["speedup"] == pytest.approx(rows[1]["tokens_per_second"] / rows[0]["tokens_per_second"])


def test_bench_refuses_a_depth_of_zero(chat_model, capsys):
    status, _, err = run(bench, capsys, "--model", chat_model, "--drafter", "ngram", "--draft-tokens", 0)
    assert status == 2
    assert "draft_tokens=0" in err


def test_a_character_that_the_locale_lacks_is_escaped():
    script = "from jspec.cli import command; command.run(lambda: print(chr(233)))"
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).strip() == rb"\xe9"
