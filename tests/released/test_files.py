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


@pytest.mark.parametrize(
    ("method", "family"),
    [pytest.param("vanilla", "", marks=pytest.mark.smoke), ("kforcing", ""), ("dspark", ""), ("dspark", "-gemma")],
)
def test_a_killed_run_resumes_to_the_same_drafter(method, family, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(f"version-1{family}.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(held_back, "decode", lambda *_: {"tokens_per_round": 1, "acceptance_by_position": []})
    # Its seed would give the same run again, so only a run that starts from the checkpoint may pass.
    step, numbers = make.Trainer.step, []
    monkeypatch.setattr(make.Trainer, "step", lambda *x: numbers.append(x[3]) or step(*x))
    make.train(method, f"{method}-half")
    assert numbers == [2, 3]
    added = {"embed_tokens.weight"} if family else set()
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
