"""A run overwrites only its own files, resumes only on its own target, and accounts for all of its data."""

import errno
import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from jspec.benchmark import toy
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.folders import staged
from jspec.trainer.batches import Document
from jspec.training import identity, lengths, published
from jspec.training.card import write_card
from jspec.training.corpus import Corpus
from jspec.training.journal import Journal
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.run import Run, train
from tests.helpers import read_checkpoint, write_checkpoint, write_model
from tests.released import make
from tests.rollouts.test_saving import contents


@pytest.fixture
def begun(tmp_path, monkeypatch):
    """A run with a checkpoint. The function that is returned resumes it, up to its first update."""
    shutil.unpack_archive(Path(make.__file__).with_name("version-3.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Run, "finish", lambda _: {})
    return lambda: make.train("dspark", "dspark-half")


@pytest.mark.parametrize("name", ["log.png", "tokenizer.json", "jspec_calibration.json", "pytorch_model.bin"])
def test_a_new_run_refuses_a_folder_with_a_file_that_it_would_replace_or_be_mixed_with(name, begun):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(FileExistsError, match=name):
        make.train("dspark", "out")
    assert contents(Path("out")) == {Path(name): b"mine"}


def test_a_finished_run_whose_checkpoints_were_deleted_is_not_begun_again_over_its_drafter(begun):
    with pytest.raises(FileExistsError, match="no checkpoint to resume from"):
        make.train("dspark", "dspark")


def test_the_data_cannot_be_kept_in_the_log(begun):
    with pytest.raises(ValueError, match="one of the files that the run writes"):
        train("target", "out", Recipe("dspark"), DataRecipe(prompts="prompts.jsonl", data="out/log.jsonl"))


@pytest.mark.parametrize("name", ["README.md", "model.safetensors"])
def test_a_file_that_was_edited_since_the_run_wrote_it_is_not_overwritten(name, begun):
    out = Path("dspark-half")
    for text in ("first", "second"):
        with published.publishing(out) as staging:
            (staging / name).write_text(text)
        begun()
    (out / name).write_text("mine")
    with pytest.raises(FileExistsError, match=f"{name} has changed since the run wrote it"):
        begun()
    (out / name).rename("kept")
    begun()


@pytest.mark.parametrize("config", ["old", "new"])
def test_a_kill_at_any_moment_leaves_no_mix_of_old_and_new_files(config, tmp_path):
    old = dict.fromkeys(["config.json", "model.safetensors", "README.md", "stale.json"], "old")
    new = {"config.json": config, "model.safetensors": "new", "README.md": "new"}
    seen = []

    def watched(change):
        def watch(*arguments, **options):
            change(*arguments, **options)
            seen.append({path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()})

        return watch

    for name, text in old.items():
        (tmp_path / name).write_text(text)
    with mock.patch.multiple(Path, replace=watched(Path.replace), unlink=watched(Path.unlink)):  # noqa: SIM117
        with staged(tmp_path, old) as staging:
            for name, text in new.items():
                (staging / name).write_text(text)
    assert seen[-1] == new
    for state in seen:
        assert state.items() <= old.items() or state.items() <= new.items()
        assert config == "new" or {"config.json", "model.safetensors"} <= state.keys()


def test_the_toy_teacher_replaces_no_other_model(tmp_path):
    for _ in range(2):
        toy.write_teacher(tmp_path / "toy", prompts=2)
    before = contents(write_model(tmp_path / "other"))
    with pytest.raises(FileExistsError, match="would be overwritten"):
        toy.write_teacher(tmp_path / "other")
    assert contents(tmp_path / "other") == before


def test_a_full_disk_names_the_data_and_the_log(tmp_path):
    journal = Journal(tmp_path, 0)
    with mock.patch.object(Path, "open", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        with pytest.raises(OSError, match=r"No space.*data\.jsonl"):
            Corpus.create(tmp_path / "data.jsonl", {})
        with pytest.raises(OSError, match=r"No space.*log\.jsonl"):
            journal.add({"step": 1})


def test_a_run_resumes_only_with_the_settings_of_its_target(begun):
    begun()
    config, tensors = read_checkpoint("target")
    write_checkpoint(Path("target"), config | {"transformers_version": "9.0"}, tensors)
    begun()
    write_checkpoint(Path("target"), config | {"max_position_embeddings": 64}, tensors)
    with pytest.raises(ValueError, match="another target, whose max_positions differs"):
        begun()


def test_an_adapter_in_the_targets_folder_changes_both_fingerprints(tmp_path):
    found = [identity.fingerprints(Checkpoint(write_model(tmp_path)))]
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    for alpha, value in ((1, 1), (2, 1), (2, 2)):
        lora = {
            f"{module}.lora_A.weight": np.ones((1, 32), "f"),
            f"{module}.lora_B.weight": np.full((32, 1), value, "f"),
        }
        save_file(lora, tmp_path / "adapter_model.safetensors")
        settings = {"peft_type": "LORA", "r": 1, "lora_alpha": alpha, "target_modules": ["q_proj"]}
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
        found.append(identity.fingerprints(Checkpoint(tmp_path)))
    for one, other in itertools.combinations(found, 2):
        assert not set(one.values()) & set(other.values())


def test_what_does_not_fit_is_counted():
    spans = [[(2, 8)], [(2, 30)], [(2, 8), (20, 30)], [(15, 30)], [(20, 30)], [(4, 5)]]
    documents = [Document(np.zeros(answers[-1][1], int), answers) for answers in spans]
    assert lengths.Overflow.of(documents, 16, unanswered=3) == (16, 9, 5, 2, 1)


@pytest.mark.parametrize(("fitting", "refused"), [(2, True), (3, False)])
def test_a_run_reports_what_does_not_fit_and_refuses_if_it_is_most(fitting, refused, chat_model, tmp_path, caplog):
    def chat(question, answer):
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}

    records = [chat("q" * 60, "late"), chat("q", "cut" * 30), {"prompt": "q" * 60}]
    records += [chat("q", f"fits {number}") for number in range(fitting)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    arguments = chat_model, tmp_path / "out", Recipe("vanilla", length=40), DataRecipe(str(tmp_path / "in.jsonl"))
    counts = f"2 of {len(records)} sequences are left out, since the answer begins past length=40. 1 of"
    with mock.patch.object(Run, "finish", lambda run: run.overflow):
        if refused:
            with pytest.raises(ValueError, match=f"most of the data does not fit. {counts}.*Raise --length"):
                train(*arguments)
            assert not (tmp_path / "out/data.jsonl").exists()
            return
        for _ in ("making the data", "finding it made"):
            caplog.clear()
            assert counts in train(*arguments)
            assert counts in caplog.text


def test_a_card_says_only_what_was_measured_and_used(chat_model, tmp_path):
    record = {"step": 3, "seconds": 6.0, "tokens_per_round": 1.01, "acceptance_by_position": [0.01]}
    facts = {
        "depth": 1,
        "temperature": 0,
        "new_tokens": 9,
        "held_back": 2,
        "tokens": 50,
        "obstacles": "",
        "overflow": "",
    }
    write_card(tmp_path, Checkpoint(chat_model), Recipe("eagle1"), record, **facts)
    card = (tmp_path / "README.md").read_text()
    assert "1.01 tokens per round" in card
    assert "speed was not measured" in card
    assert "feature_noise: 0.1" in card
    for claim in ("faster", "head:", "rank:", "architecture:", "objective:", "loss_decay:"):
        assert claim not in card
