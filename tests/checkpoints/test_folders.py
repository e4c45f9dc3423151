import errno
import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import jspec
from jspec.checkpoints.files import Checkpoint, write_whole
from jspec.checkpoints.tensors import open_tensors
from tests.helpers import write_model


def test_an_index_that_names_the_whole_file_is_followed(tmp_path):
    write_model(tmp_path)
    save_file({"mtp.fc.weight": np.ones(2, np.float32)}, tmp_path / "model_mtp.safetensors")
    places = {"lm_head.weight": "model.safetensors", "mtp.fc.weight": "model_mtp.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert {"mtp.fc.weight", "lm_head.weight"} <= open_tensors(Checkpoint(tmp_path)).keys()
    (tmp_path / "model_mtp.safetensors").unlink()
    with pytest.raises(OSError, match=r"lacks model_mtp\.safetensors"):
        jspec.load_model(tmp_path)


def test_a_config_may_name_its_weights(tmp_path):
    write_model(tmp_path, transformers_weights="tuned.safetensors")
    (tmp_path / "tuned.safetensors").touch()
    assert [path.name for path in Checkpoint(tmp_path).weight_files()] == ["tuned.safetensors"]


@pytest.mark.parametrize(
    ("file", "kind"), [("x.Q4_K_M.gguf", "GGUF"), ("model.onnx", "ONNX"), ("consolidated.00.pth", "Meta's")]
)
def test_another_format_is_refused_as_what_it_is(tmp_path, file, kind):
    with pytest.raises(OSError, match=f"is in {kind}"):
        jspec.load_model(file)
    configured = write_model(tmp_path / "configured")
    (configured / "model.safetensors").rename(configured / file)
    (tmp_path / file).touch()
    for source in (tmp_path / file, tmp_path, configured):
        with pytest.raises(OSError, match=f"is in {kind}"):
            jspec.load_model(source)


def test_options_that_could_have_no_effect_are_refused(tmp_path):
    write_model(tmp_path)
    with pytest.raises(ValueError, match="a folder, which has no revision 'v1'"):
        jspec.load_model(tmp_path, revision="v1")
    with pytest.raises(ValueError, match="drafter_revision='v1' needs a hub id"):
        jspec.LLM(tmp_path, drafter_revision="v1")
    with pytest.raises(ValueError, match=r"tree_nodes .* name one, or give drafter='none'"):
        jspec.LLM(tmp_path, tree_nodes=8)
    assert jspec.LLM(tmp_path, "none", tree_nodes=8).drafter.draft_tokens == 0


def test_a_full_disk_names_the_file_and_leaves_the_old_one(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "model.safetensors"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left") as raised:
        write_whole(path, b"new")
    assert raised.value.filename == str(path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {path.name: b"old"}


def test_two_writers_leave_one_whole_file(tmp_path, monkeypatch):
    def interrupt(_):
        monkeypatch.undo()
        write_whole(path, b"the second writer's")

    path = tmp_path / "run.json"
    monkeypatch.setattr(os, "fsync", interrupt)
    write_whole(path, b"first")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {path.name: b"first"}
