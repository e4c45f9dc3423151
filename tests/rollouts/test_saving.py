"""`save_drafter` loses nothing: no model that was there, no bit of a weight, no file or key of the drafter's."""

import errno
import json
import shutil
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.checkpoints.files import CALIBRATION, Checkpoint
from jspec.methods import method_named
from jspec.methods.vanilla import Vanilla
from jspec.models.weights import to_tensors
from jspec.result import Result, Stats
from jspec.trainer import learner
from jspec.trainer.batches import pack
from jspec.trainer.trainer import Trainer
from jspec.training.recipe import Recipe
from tests.fixtures import drafter_folder, target_folder
from tests.helpers import read_checkpoint, write_checkpoint, write_model
from tests.parity import make

ROUNDING = {"dtype": "bfloat16", "drafter_quantize": "int8"}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def result_of(prompt, tokens):
    return Result("", list(tokens), "length", None, Stats([], len(prompt), 0, 0, 0), prompt_token_ids=list(prompt))


RESULT = result_of([1, 2], [3, 4, 5])


@pytest.fixture
def doubling(monkeypatch):
    """In place of an update, which is slow to compile, each weight is doubled. That is exact in any type."""

    def step(self, state, batches, number, rate):
        return state._replace(weights={name: 2 * x for name, x in state.weights.items()}), {"loss": 1.0}

    monkeypatch.setattr(Trainer, "step", step)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"))


@pytest.fixture
def small(tmp_path):
    return write_model(tmp_path / "small", seed=1)


@pytest.mark.parametrize(
    "name", ["config.json", "model-00001-of-00002.safetensors", "x.gguf", "tokenizer.json", "run.json"]
)
def test_a_folder_that_holds_another_model_is_refused_with_nothing_changed(name, target, small, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="name a new folder"):
        jspec.LLM(target, small).save_drafter(tmp_path / "other")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_only_its_own_earlier_save_is_replaced(target, small, tmp_path, doubling):
    llm, out = jspec.LLM(target, small), tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    llm.save_drafter(out)
    llm.save_drafter(small)  # which holds just this drafter
    llm.learn(RESULT, steps=1)
    llm.save_drafter(out)
    np.testing.assert_equal(read_checkpoint(out)[1], {name: 2 * x for name, x in read_checkpoint(small)[1].items()})
    assert (out / "notes.txt").read_text() == "mine"

    write_model(out, seed=2)
    before = contents(tmp_path)
    for folder in (out, small, tmp_path / "models--owner--name/snapshots/0a"):
        with pytest.raises(FileExistsError, match="name a new folder"):
            llm.save_drafter(folder)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_drafter_that_was_saved_may_be_loaded_taught_and_saved_in_place(tmp_path, doubling):
    model = target_folder("eagle1")
    jspec.LLM(model, drafter_folder("eagle1")).save_drafter(tmp_path)
    before = read_checkpoint(tmp_path)[1]
    llm = jspec.LLM(model, tmp_path)
    for factor in (2, 4):
        llm.learn(RESULT, steps=1)
        llm.save_drafter(tmp_path)
        np.testing.assert_array_equal(read_checkpoint(tmp_path)[1]["fc.weight"], factor * before["fc.weight"])


def test_a_full_disk_names_the_file_and_leaves_the_earlier_save(target, small, tmp_path, doubling):
    llm = jspec.LLM(target, small)
    llm.save_drafter(tmp_path / "out")
    llm.learn(RESULT, steps=1)
    before = contents(tmp_path)
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.fsync", side_effect=[None, full]), pytest.raises(OSError, match=r"No space.*out/config\.json"):
        llm.save_drafter(tmp_path / "out")
    assert contents(tmp_path) == before
    llm.save_drafter(tmp_path / "out")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_saving_and_learning_start_from_the_stored_precision(dtype, target, small, tmp_path, doubling):
    config, tensors = read_checkpoint(small)
    stored = {name: x.astype(dtype) for name, x in tensors.items()}
    llm = jspec.LLM(target, write_checkpoint(small, config, stored), **ROUNDING)
    llm.save_drafter(tmp_path / "out")
    saved = read_checkpoint(tmp_path / "out")[1]
    assert {name: x.tobytes() for name, x in saved.items()} == {name: x.tobytes() for name, x in stored.items()}
    llm.learn(RESULT, steps=1)
    llm.save_drafter(tmp_path / "out")
    for name, tensor in read_checkpoint(tmp_path / "out")[1].items():
        np.testing.assert_array_equal(tensor.astype(np.float32), 2 * stored[name].astype(np.float32))


def test_a_callers_own_drafter_learns_from_the_weights_that_it_was_given(target, small):
    model = jspec.load_model(small, dtype="bfloat16")
    llm = jspec.LLM(target, Vanilla(model), **ROUNDING)
    np.testing.assert_equal(llm._own_learner()._values(), to_tensors(model))


def test_rounded_weights_are_not_saved_when_their_files_have_been_replaced(target, small, tmp_path):
    llm = jspec.LLM(target, small, **ROUNDING)
    write_model(small, seed=2)
    with pytest.raises(OSError, match="no longer holds what it was rounded from"):
        llm.save_drafter(tmp_path / "out")


@pytest.mark.slow
def test_the_copy_of_a_quantised_targets_head_is_not_rounded(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/version-3.zip", tmp_path)
    jspec.LLM(tmp_path / "target", tmp_path / "dspark", quantize="int8", **ROUNDING).save_drafter(tmp_path / "out")
    np.testing.assert_equal(read_checkpoint(tmp_path / "out"), read_checkpoint(tmp_path / "dspark"))
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"config.json", "model.safetensors", CALIBRATION}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dspark", "dflash", "eagle3", "eagle1"])
def test_side_files_keys_and_depth_are_kept(name, tmp_path):
    config, tensors = read_checkpoint(drafter_folder(name))
    source = write_checkpoint(tmp_path / "in", config | {"trained_on": "recipes"}, tensors)
    (source / "LICENSE").write_text("MIT")
    if name == "dspark":
        (source / CALIBRATION).write_text('{"version": 1, "temperatures": [2, 0.5]}')
    llm = jspec.LLM(target_folder(name), source, draft_tokens=2)
    llm.save_drafter(tmp_path / "out")

    for path in source.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()
    assert json.loads((tmp_path / "out/config.json").read_text())["trained_on"] == "recipes"
    old, new = (jspec.load_drafter(folder, llm.target) for folder in (source, tmp_path / "out"))
    assert new.draft_tokens == old.draft_tokens > 2
    np.testing.assert_equal(to_tensors(new.network), to_tensors(old.network))


def test_the_calibration_of_a_drafter_that_was_given_as_an_object_is_kept(tmp_path):
    model = jspec.load_model(target_folder("dspark"))
    drafter = jspec.load_drafter(drafter_folder("dspark"), model).replace(temperatures=np.float32([2, 0.3, 1, 3, 4]))
    jspec.LLM(model, drafter).save_drafter(tmp_path)
    np.testing.assert_array_equal(jspec.load_drafter(tmp_path, model).temperatures, drafter.temperatures)


def test_a_smaller_model_keeps_its_tokenizer(chat_model, tmp_path):
    jspec.LLM(chat_model, shutil.copytree(chat_model, tmp_path / "in")).save_drafter(tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (chat_model / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(("prompt", "generated"), [(3, 5), (3, 2045), (3, 2046), (10, 7000), (5000, 10), (1900, 1900)])
def test_every_generated_token_is_learned_from_once(prompt, generated):
    result = result_of(range(prompt), range(prompt, prompt + generated))
    documents = learner.windows(result)
    assert sorted(token for x in documents for token in x.tokens[x.supervised]) == result.tokens
    for document in documents:
        assert len(document.tokens) <= learner.LONGEST_ROW
        assert document.answers[0][0] >= min(prompt, learner.CONTEXT)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [("mtp", "qwen3_5"), ("gemma4_assistant", "gemma4-side")])
def test_a_head_or_an_assistant_is_saved_as_it_was_stored(name, family, tmp_path):
    config, tensors, _ = make.load(family)
    model = write_checkpoint(tmp_path / "target", config, tensors)
    method, base = method_named(name), Checkpoint(model)
    student = method.student(Recipe(name), base, jspec.load_model(model), pack([], 8), 0.0)
    source = tmp_path / "in"
    source.mkdir()
    method.write(source, student, student.values, base, {})
    stored = read_checkpoint(source)[1]
    if name == "mtp":  # inside the target, whose other files are not the drafter's
        source = "mtp"
        write_checkpoint(model, config, tensors | stored)
        (model / "LICENSE").write_text("the target's")
    jspec.LLM(model, source, **ROUNDING).save_drafter(tmp_path / "out")
    np.testing.assert_equal(read_checkpoint(tmp_path / "out")[1], stored)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"config.json", "model.safetensors"}
