"""What a bulk run does with its files. A stand-in answers in the model's place, so nothing is compiled."""

import errno
import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from jspec import generate
from jspec.cli import model_files, output, results_file
from jspec.cli.bulk import Bulk
from jspec.cli.questions import Questioner
from jspec.cli.result_lines import Layout
from jspec.parallel import hosts
from tests.cli.echo import Killed, bulk, echo_llm, half_done, texts, write_prompts, written  # noqa: F401
from tests.cli.test_commands import run
from tests.helpers import read_checkpoint, write_checkpoint, write_tokenizer


def change_one_number():
    """In the middle of a tensor, and the file keeps its size and its date."""
    before = os.stat("model/model.safetensors")
    config, tensors = read_checkpoint("model")
    tensors["b"][150, 150] = 1e-6
    write_checkpoint(Path("model"), config, tensors)
    os.utime("model/model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))


def write_adapter(folder, weights="a"):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "adapter_config.json").write_text('{"peft_type": "LORA"}')
    Path(folder, "adapter_model.safetensors").write_text(weights)


CHANGES = {
    "one number": change_one_number,
    "config": lambda: Path("model/config.json").write_text('{"model_type": "llama", "rope_theta": 5}'),
    "tokenizer": lambda: write_tokenizer(Path("model"), reverse=True),
    "template": lambda: Path("model/chat_template.jinja").write_text("{{ messages }}"),
    "generation config": lambda: Path("model/generation_config.json").write_text('{"do_sample": true}'),
    "adapter": lambda: write_adapter("model"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_has_changed_at_the_same_path_is_refused(llm, change, monkeypatch):
    monkeypatch.setattr(model_files, "TICK_SECONDS", -1)  # so that the first digests are remembered
    before = half_done(llm) + b'{"jspec": {"ver'
    Path("out.jsonl").write_bytes(before)
    CHANGES[change]()
    with pytest.raises(ValueError, match="line 1: this is from another model than model is now"):
        bulk()
    assert (Path("out.jsonl").read_bytes(), llm.loads) == (before, 1)


@pytest.mark.parametrize("change", ["weights", "config", "template", "left out"])
def test_another_adapter_is_refused_and_a_moved_one_resumes(llm, change):
    write_adapter("lora")
    half_done(llm, "--adapter", "lora")
    shutil.copytree("lora", "moved")
    file = {"weights": "adapter_model.safetensors", "config": "adapter_config.json"}.get(change, "chat_template.jinja")
    Path("lora", file).write_text('{"peft_type": "LORA", "r": 2}')
    with pytest.raises(ValueError, match="another model"):
        bulk(*[] if change == "left out" else ["--adapter", "lora"])
    assert bulk("--adapter", "moved") == 0


def test_a_hub_model_is_known_by_what_its_revision_holds(llm, monkeypatch):
    snapshots = {None: shutil.copytree("model", "first"), "v1": "first"}
    change_one_number()
    snapshots["v2"] = "model"

    def snapshot(name, revision, *_):
        return Path(snapshots[revision]), set(os.listdir(snapshots[revision]))

    monkeypatch.setattr("jspec.checkpoints.hub.snapshot", snapshot)
    half_done(llm, "--model", "owner/name")
    snapshots[None] = snapshots["v2"]
    for revision in ([], ["--revision", "v2"]):
        with pytest.raises(ValueError, match="another model than owner/name is now"):
            bulk("--model", "owner/name", *revision)
    assert bulk("--model", "owner/name", "--revision", "v1") == 0


def test_a_copy_of_the_model_elsewhere_resumes(llm):
    half_done(llm)
    shutil.copytree("model", "moved")
    Path("moved/README.md").write_text("Notes")
    assert bulk("--model", "moved") == 0
    assert texts() == llm.answered == ["a0", "b0", "c0", "d0"]


def test_resuming_does_not_read_unchanged_weights_again(llm, monkeypatch):
    monkeypatch.setattr(model_files, "TICK_SECONDS", -1)
    half_done(llm)
    monkeypatch.delattr(model_files.hashlib, "file_digest")
    assert bulk() == 0


def test_a_file_from_the_hub_is_not_read_unless_it_was_written_to_since(llm, monkeypatch):
    Path("blobs").mkdir()
    blob = Path("blobs", hashlib.sha256(b"weights").hexdigest())
    blob.write_bytes(b"weights")
    link = Path("model.safetensors")
    link.symlink_to(blob)
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert model_files.file_digest(link) == blob.name
    link.write_bytes(b"changed")
    os.utime(blob, (time.time() + 1,) * 2)  # past the tick in which the link was made
    assert model_files.file_digest(link) == hashlib.sha256(b"changed").hexdigest()


def test_a_model_that_changes_while_it_loads_is_refused(llm, monkeypatch):
    monkeypatch.setattr("jspec.llm.LLM", lambda **_: change_one_number() or llm)
    with pytest.raises(ValueError, match="changed while it was loading"):
        bulk()


def test_a_drafter_counts_only_where_nothing_verifies_it(llm):
    shutil.copytree("model", "student")
    half_done(llm, "--drafter", "student", "--verify", "none")
    half_done(llm, "--drafter", "student", "--out", "verified.jsonl")
    write_checkpoint(Path("student"), {"model_type": "llama"}, {"a": np.ones(3)})
    assert bulk("--drafter", "student", "--out", "verified.jsonl") == 0
    with pytest.raises(ValueError, match="another model"):
        bulk("--drafter", "student", "--verify", "none")


def test_the_status_is_1_as_long_as_any_line_is_an_error(llm, capsys):
    arguments = "--model", "model", "--prompts", "in.jsonl", "--out", "out.jsonl"
    write_prompts("a", {"id": 1}, "c")
    for _ in range(2):
        status, _, err = run(generate, capsys, *arguments)
        assert status == 1
        assert "The first: in.jsonl, line 2: the record has only id" in err
    assert llm.loads == 1, "a record that cannot be read needs no model"
    write_prompts("a", {"id": 1, "prompt": "b"}, "c")
    assert run(generate, capsys, *arguments)[0] == 0
    assert (texts(), llm.answered) == (["a0", "b0", "c0"], ["a0", "c0", "b0"])


def test_a_file_of_errors_alone_lets_any_settings_try_again(llm):
    llm.outcomes = {f"{prompt}0": ValueError("lower max_new_tokens") for prompt in "abcd"}
    assert bulk("--max-new-tokens", 999) == 1
    llm.outcomes = {}
    assert bulk("--max-new-tokens", 9, "--n", 2) == 0
    assert texts() == [f"{prompt}{sample}" for prompt in "abcd" for sample in "01"]


@pytest.mark.parametrize("moment", ["answering", "writing the journal", "renaming", "removing the journal"])
def test_error_lines_are_tried_again_and_a_kill_loses_nothing(llm, moment, monkeypatch):
    bulk("--n", 2, "--out", "whole.jsonl")
    Path("real.jsonl").touch(0o600)
    Path("out.jsonl").symlink_to("real.jsonl")
    llm.outcomes = {text: ValueError("raise cache_tokens") for text in ("a1", "b0", "b1", "c0")} | {"d1": Killed()}
    with pytest.raises(Killed):
        bulk("--n", 2)
    assert texts() == ["a0", None, None, None, None, "c1", "d0"]

    def killed_at(method, suffix):
        def patched(path, *arguments, **options):
            if path.name.endswith(suffix):
                raise Killed
            return method(path, *arguments, **options)

        return patched

    llm.answered.clear()
    llm.outcomes = {}
    with monkeypatch.context() as patch:
        if moment == "renaming":
            patch.setattr(Path, "replace", killed_at(Path.replace, "partial"))
        elif moment == "removing the journal":
            patch.setattr(Path, "unlink", killed_at(Path.unlink, "journal"))
        else:
            llm.outcomes = {"c0": Killed()}
        with pytest.raises(Killed):
            bulk("--n", 2)
    if moment == "writing the journal":
        with open(".real.jsonl.journal", "ab") as journal:
            journal.write(b'{"version": 1, "sp')
    assert [line["jspec"]["sample"] for line in written()][:7] == [0, 1, 0, 1, 0, 1, 0]

    llm.outcomes = {}
    assert bulk("--n", 2) == 0
    assert Path("real.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert llm.answered == ["a1", "b0", "b1", "c0", "d1"], "each is answered once"
    assert (Path("out.jsonl").is_symlink(), os.stat("real.jsonl").st_mode & 0o777) == (True, 0o600)
    assert not [*Path().glob(".*.journal"), *Path().glob(".*.partial")]


def test_another_process_does_the_same_work_as_the_one_that_writes(llm, monkeypatch):
    write_prompts("a", {"id": 1}, "b", "c", "d")
    llm.outcomes = {"a1": ValueError("NaN"), "c1": Killed()}
    with pytest.raises(Killed):
        bulk("--n", 2)
    first, other = (Bulk("in.jsonl", None, "out.jsonl", Questioner({"n": 2})) for _ in range(2))
    first.resume(Layout(model_files.ModelFiles({"model": "model"}), Questioner({"n": 2})))
    sent = []
    monkeypatch.setattr(hosts, "agree", lambda value: sent.append(value) or value)
    first.share()

    def receive(value):
        assert value.shape == sent[0].shape
        return sent.pop(0)

    monkeypatch.setattr(hosts, "agree", receive)
    other.share()
    before = Path("out.jsonl").read_bytes()
    llm.outcomes, llm.answered = {}, []
    other.run(llm, "model", generate.Totals(llm), lambda: None)
    assert llm.answered == ["a1", "c1", "d0", "d1"]
    assert (str(other.counts), Path("out.jsonl").read_bytes()) == ("5 of 5 prompts done, error lines: 2", before)


@pytest.mark.parametrize("to_file", [True, False])
def test_the_cells_of_a_table_set_options_over_the_flags(llm, to_file, capsys):
    Path("in.csv").write_text('prompt,Max Tokens,choices,seed,n,raw\na,3,"[""x"", ""y""]",5.0,2,TRUE\nb,,,,,\n')
    out = ["--out", "out.jsonl"] if to_file else []
    assert generate.main(["--model", "model", "--prompts", "in.csv", "--max-new-tokens", "9", *out]) == 0
    assert llm.options["a"] == {"max_new_tokens": 3, "choices": ["x", "y"], "seed": [5], "n": 2, "raw": True}
    assert llm.options["b"] == {"max_new_tokens": 9}
    assert llm.answered == ["a0", "a1", "b0"]
    assert "Fields taken as options: Max Tokens, choices, seed, n, raw." in capsys.readouterr().err


def test_data_with_an_options_name_is_not_copied_out_as_if_applied(llm):
    write_prompts({"prompt": "a", "choices": {"label": ["A"]}, "seed": "a poem", "temperature": -40, "top_k": 5})
    assert bulk() == 1
    assert "temperature=-40 is out of range" in written()[0]["error"]
    assert "--data-fields temperature" in written()[0]["error"]
    assert bulk("--data-fields", "temperature") == 0
    assert llm.options["a"] == {"top_k": 5}
    assert list(written()[0])[1:6] == ["prompt", "input_choices", "input_seed", "input_temperature", "top_k"]
    with pytest.raises(ValueError, match="other settings"):
        bulk("--data-fields", "temperature", "top_k")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("x.CSV", "names CSV"),
        ("x.jsonl.gz", "names a gzip file.*write to x.jsonl"),
        ("x.xlsx", "names a spreadsheet"),
        ("-", "no regular file"),
        ("model", "no regular file"),
    ],
)
def test_an_out_that_is_not_json_lines_is_refused_as_what_it_is(llm, name, message):
    before = set(Path().iterdir())
    with pytest.raises(ValueError, match=message):
        bulk("--out", name)
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("out", [["--out", "out.jsonl"], ["--json"], []])
def test_answers_that_are_cut_short_are_counted_by_their_limit(llm, out, capsys):
    llm.outcomes = {"b0": 5, "c0": 90, "d0": 5}
    generate.main(["--model", "model", "--prompts", "in.jsonl", *out])
    assert capsys.readouterr().err.splitlines()[:2] == [
        "2 of 4 answers were cut short at the limit of new tokens, the first for in.jsonl, line 2: "
        "raise --max-new-tokens",
        "1 of 4 answers was cut short at the context's limit of 100 tokens, the first for in.jsonl, line 3: "
        "raise --max-length, or shorten the prompt",
    ]


def test_answers_that_end_by_themselves_get_no_note(llm, capsys):
    bulk()
    assert "cut short" not in capsys.readouterr().err


@pytest.mark.parametrize(("out", "line"), [(["--out", "o"], "0 of 1 prompts done"), ([], "0 of 1 answers done")])
def test_a_long_piped_run_prints_a_line_before_any_answer_ends(llm, out, line, capsys, monkeypatch):
    monkeypatch.setattr(output, "REPORT_SECONDS", 0.01)
    write_prompts("a")
    llm.seconds = 0.3
    generate.main(["--model", "model", "--prompts", "in.jsonl", *out])
    assert line in capsys.readouterr().err.splitlines()


def test_a_full_disk_names_the_file_and_the_run_resumes(llm, monkeypatch):
    class NearlyFull(results_file.FileIO):
        def write(self, content):
            if (room := 250 - self.tell()) <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content[:room])

    with monkeypatch.context() as patch:
        patch.setattr(results_file, "FileIO", NearlyFull)
        with pytest.raises(OSError, match=r"could not write to out.jsonl \(No space left on device\)"):
            bulk()
    assert bulk() == 0
    assert texts() == ["a0", "b0", "c0", "d0"]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
@pytest.mark.parametrize("flush", [True, False])
def test_a_full_disk_behind_stdout_is_one_line_that_names_it(flush):
    script = f"from jspec.cli import command; command.run(lambda: print('Hi', flush={flush}))"
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-c", script], stdout=full, stderr=subprocess.PIPE, text=True)
    [error] = done.stderr.splitlines()
    assert error.startswith("error: could not write to standard output, /dev/full (No space left on device)")
    assert done.returncode == 2
