import json
import subprocess
import sys
import time
import tracemalloc

import pytest

import jspec
from jspec import generate
from jspec.text import json_records, prompt_files
from jspec.text.prompt_files import read_prompts, read_records
from tests.parallel.test_hosts import two_processes


@pytest.fixture
def flags(chat_model, tmp_path):
    def flags(prompts, out, *more):
        files = "--prompts", tmp_path / prompts, "--out", tmp_path / out
        settings = "--max-new-tokens", 9, "--temperature", 1, "--seed", 0, "--n", 2, "--batch-size", 4
        return list(map(str, ["--model", chat_model, "--drafter", "suffix", *files, *settings, *more]))

    return flags


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_run_that_is_killed_three_times_equals_an_unbroken_one(flags, chat_model, tmp_path):
    prompts = [f"Question {number}" for number in range(400)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"id": x, "prompt": x}) + "\n" for x in prompts))
    generate.main(flags("in.jsonl", "whole.jsonl"))
    whole, out = (tmp_path / "whole.jsonl").read_bytes(), tmp_path / "out.jsonl"
    out.touch()
    for _ in range(3):
        size = out.stat().st_size
        with subprocess.Popen([sys.executable, "-m", "jspec.generate", *flags("in.jsonl", "out.jsonl")]) as process:
            while out.stat().st_size < size + 3000 and process.poll() is None:
                time.sleep(0.002)
            process.kill()
        assert size < out.stat().st_size < len(whole)
    generate.main(flags("in.jsonl", "out.jsonl"))
    assert out.read_bytes() == whole
    results = jspec.LLM(chat_model, batch_size=4).generate(prompts[:5], max_new_tokens=9, temperature=1, seed=0, n=2)
    assert [(x["id"], x["tokens"]) for x in lines_of(out)[:10]] == [
        (prompts[number // 2], result.tokens) for number, result in enumerate(results)
    ]


@pytest.mark.slow
def test_bad_records_get_error_lines_and_a_run_resumes_from_any_byte(flags, tmp_path, capsys):
    records = [b'{"prompt": "a", "text": "mine"}', b'{"prompt": "cut', b'{"id": 7}', b'{"prompt": "caf\xe9"}']
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([*records, b'{"prompt": "' + b"x" * 300 + b'"}', b"[5, 6]"]))
    generate.main(arguments := flags("in.jsonl", "out.jsonl", "--logprobs", "sampled"))
    assert capsys.readouterr().err.endswith("6 of 6 prompts done, error lines: 8\n")
    lines, whole = lines_of(out := tmp_path / "out.jsonl")[::2], out.read_bytes()
    causes = "line 2: this is not valid JSON", "line 3: the record has only id", "not UTF-8", "line 5: it has 3"
    assert all(cause in line["error"] for cause, line in zip(causes, lines[1:5], strict=True))
    assert (lines[0]["input_text"], lines[2]["id"], lines[5]["prompt_token_ids"]) == ("mine", 7, [5, 6])
    for size in (3, whole.index(b"\n") + 1, whole.index(b"only id"), len(whole) - 1, len(whole)):
        out.write_bytes(whole[:size])
        generate.main(arguments)
        assert out.read_bytes() == whole

    with pytest.raises(ValueError, match="line 1: this is from another model or other settings"):
        generate.main([*arguments, "--seed", "1"])
    with pytest.raises(ValueError, match="would overwrite the prompts"):
        generate.main(flags("in.jsonl", "in.jsonl"))
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="no result of jspec's"):
        generate.main(flags("in.jsonl", "notes"))
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(records[::-1]))
    with pytest.raises(ValueError, match="one of the files has changed"):
        generate.main(arguments)
    assert (out.read_bytes(), (tmp_path / "notes").read_text()) == (whole, "mine")


@pytest.mark.slow
def test_a_prompt_that_did_not_fit_the_cache_is_answered_by_a_run_with_a_larger_one(flags, tmp_path):
    (tmp_path / "in.txt").write_text("Hi\n" + "x" * 80 + "\nHo\n")
    with pytest.raises(ValueError, match="over cache_tokens=8"):
        generate.main(flags("in.txt", "out.jsonl", "--cache-tokens", 8))
    assert generate.main(flags("in.txt", "out.jsonl", "--cache-tokens", 64)) == 1
    assert ["error" in line for line in lines_of(tmp_path / "out.jsonl")[::2]] == [False, True, False]
    assert generate.main(flags("in.txt", "out.jsonl")) == generate.main(flags("in.txt", "whole.jsonl")) == 0
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


@pytest.mark.slow
def test_two_processes_try_an_error_line_again_and_go_on(flags, tmp_path):
    (tmp_path / "in.jsonl").write_text('"Hi"\n{"id": 1}\n"Ho"\n{"id": 3}\n')
    assert generate.main(flags("in.jsonl", "out.jsonl")) == 1
    (tmp_path / "in.jsonl").write_text('"Hi"\n"Ha"\n"Ho"\n{"id": 3}\n"Hu"\n')
    with two_processes(*flags("in.jsonl", "out.jsonl", "--mesh", "data=2"), JSPEC_CACHE=str(tmp_path)) as both:
        outputs = [process.communicate() for process in both]
    assert [process.returncode for process in both] == [1, 1], outputs
    generate.main(flags("in.jsonl", "whole.jsonl"))
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_table_keeps_its_columns_and_goes_on_past_a_bad_row(tmp_path):
    (tmp_path / "a.csv").write_text('ID,Prompt\n1,"a\nb"\n2,"never closed\n3,\n4,c,d\n5,e\n', "utf-16")
    records = list(read_records(str(tmp_path / "a.csv")))
    assert [record.prompt for record in records] == ["a\nb", None, None, None, "e"]
    assert [record.fields.get("ID") for record in records] == ["1", None, "3", None, "5"]
    assert [record.where[-1] for record in records] == list("24567")


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "indented.json", "array.txt", "a.csv", "a.txt"])
def test_every_kind_of_file_is_read_a_piece_at_a_time(name, tmp_path, monkeypatch):
    records = [{"prompt": f"Question {number} " + "x" * 200} for number in range(5000)]
    lines = "".join(record["prompt"] + "\n" for record in records)
    texts = {"a.jsonl": "\n".join(map(json.dumps, records)), "a.csv": "prompt\n" + lines, "a.txt": lines}
    (path := tmp_path / name).write_text(texts.get(name) or json.dumps(records, indent=2 if name[0] == "i" else None))
    monkeypatch.setattr(prompt_files, "HEAD", 5000)
    monkeypatch.setattr(json_records, "BLOCK", 777)
    expected = read_prompts(str(path))
    assert [entry.prompt for entry in expected] == [record["prompt"] for record in records]
    tracemalloc.start()
    assert all(entry == (x.where, x.prompt) for entry, x in zip(expected, read_records(str(path)), strict=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3
