"""What the first release stored still opens whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jspec
from jspec.models.weights import to_tensors
from jspec.training import held_back
from tests.released import make


@pytest.mark.parametrize("method", [pytest.param("vanilla", marks=pytest.mark.smoke), "kforcing", "dspark"])
def test_a_killed_run_resumes_to_the_same_drafter(method, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("version-1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(held_back, "decode", lambda *_: {"tokens_per_round": 1, "acceptance_by_position": []})
    # Its seed would give the same run again, so only a run that starts from the checkpoint may pass.
    step, numbers = make.Trainer.step, []
    monkeypatch.setattr(make.Trainer, "step", lambda *x: numbers.append(x[3]) or step(*x))
    make.train(method, f"{method}-half")
    assert numbers == [2, 3]
    assert load_file(f"{method}-half/model.safetensors").keys() == load_file(f"{method}/model.safetensors").keys()

    target = jspec.load_model("target")
    resumed, expected = (
        to_tensors(jspec.load_drafter(folder, target).replace(**{"temperatures": None} if method == "dspark" else {}))
        for folder in (f"{method}-half", method)
    )
    for name, tensor in expected.items():
        np.testing.assert_allclose(resumed[name], tensor, atol=1e-4, err_msg=name)
