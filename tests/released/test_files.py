"""What each release stored still opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jspec
from jspec.models.weights import to_tensors
from jspec.trainer.trainer import Trainer
from jspec.training import held_back
from tests.released import make


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "archive"),
    [
        pytest.param("vanilla", "version-1", marks=pytest.mark.smoke),
        ("kforcing", "version-1"),
        ("dspark", "version-1"),
        ("dspark", "version-1-gemma"),
        pytest.param("dspark", "version-2", marks=pytest.mark.slow),
        ("dspark", "version-3"),
    ],
)
def test_a_killed_run_resumes_to_the_same_drafter(method, archive, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(f"{archive}.zip"), tmp_path)
    version = json.loads((tmp_path / f"{method}-half/run.json").read_text())["version"]
    assert archive.startswith(f"version-{version}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(held_back, "decode", lambda *_: {"tokens_per_round": 1, "acceptance_by_position": []})
    # Its seed would give the same run again, so only a run that starts from the checkpoint may pass.
    step, numbers = Trainer.step, []
    monkeypatch.setattr(Trainer, "step", lambda *x: numbers.append(x[3]) or step(*x))
    make.train(method, f"{method}-half")
    assert numbers == [2, 3]
    added = {"embed_tokens.weight"} if archive.endswith("gemma") else set()
    assert (
        load_file(f"{method}-half/model.safetensors").keys() - added == load_file(f"{method}/model.safetensors").keys()
    )

    target = jspec.load_model("target")
    new, old = (jspec.load_drafter(folder, target) for folder in (f"{method}-half", method))
    resumed, expected = (
        to_tensors(x.replace(**{"temperatures": None} if method == "dspark" else {})) for x in (new, old)
    )
    for name, tensor in expected.items():
        np.testing.assert_allclose(resumed[name], tensor, atol=1e-4, err_msg=name)
    for drafter in (new, old) if method == "dspark" else ():  # both were trained on the rows as the target scales them
        np.testing.assert_allclose(drafter.network.embed(target, np.arange(9)), target.embed(np.arange(9)), rtol=1e-6)


def test_an_export_of_version_2_opens_with_its_calibration(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version-3.zip"), tmp_path)
    assert json.loads((tmp_path / "dspark/config.json").read_text())["jspec_export"] == 2
    drafter = jspec.load_drafter(tmp_path / "dspark", jspec.load_model(tmp_path / "target"))
    calibration = json.loads((tmp_path / "dspark/jspec_calibration.json").read_text())
    np.testing.assert_array_equal(drafter.temperatures, np.float32(calibration["temperatures"]))
    stored = load_file(tmp_path / "dspark/model.safetensors")
    for name, tensor in to_tensors(drafter.network).items():
        np.testing.assert_array_equal(tensor, stored[name], err_msg=name)
