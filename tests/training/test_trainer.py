import jax
import numpy as np
import pytest

from jspec.checkpoints.files import Checkpoint
from jspec.methods.dspark.calibration import fit_temperatures
from jspec.trainer.batches import pack
from jspec.trainer.trainer import learning_rate
from jspec.training.recipe import Recipe
from tests.fixtures import drafter_folder, target_folder
from tests.helpers import read_checkpoint, write_model
from tests.training.setups import assert_close, make_student, target_at, trainer_for

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"), vocab_size=37)


def gradients(*arguments, **settings):
    trainer, batches, state = trainer_for(*arguments, **settings)
    total = None
    for index in range(4 // batches.size):
        total = trainer.gradients(state, trainer.target, batches[index], np.int32(index), total)
    return jax.tree.map(lambda x: np.asarray(x / total[1]["weight"]), total)


@slow
@pytest.mark.parametrize(
    ("method", "settings", "mesh"),
    [
        ("dspark", {"draft_vocab": 21}, {"data": 2, "tensor": 4}),
        pytest.param("eagle3", {"draft_vocab": 21}, {"data": 2, "tensor": 2, "pipeline": 2, "context": 2}, marks=slow),
        pytest.param("vanilla", {}, {"data": 2, "tensor": 2}, marks=slow),
        *(pytest.param(m, {}, {"data": 2, "tensor": 2}, marks=pytest.mark.exhaustive) for m in ("eagle1", "dflash")),
        pytest.param("kforcing", {"draft_tokens": 1}, {"data": 2, "tensor": 2}, marks=slow),
    ],
)
def test_gradients_on_a_mesh_and_accumulated_are_those_of_one_batch_on_one_device(
    method, settings, mesh, folder, monkeypatch
):
    monkeypatch.setattr("jspec.checkpoints.layout.SMALLEST_SPLIT_LAYER_BYTES", 0)  # the drafter is split too
    expected = gradients(method, folder, batch_size=4, **settings)
    assert all(np.abs(gradient).max() > 1e-5 for gradient in expected[0].values())
    assert_close(gradients(method, folder, mesh, batch_size=2, **settings), expected, 1e-5)


def test_features_are_computed_once_for_each_row(folder, monkeypatch):
    _, batches, _ = trainer_for("eagle3", folder)
    first = {batches[n].rows.tokens.tobytes(): batches[n].features for n in range(batches.count)}
    assert len(first) == batches.count
    monkeypatch.delattr("jspec.trainer.batches.with_features")
    for n in range(batches.count, 2 * batches.count):
        np.testing.assert_array_equal(batches[n].features, first[batches[n].rows.tokens.tobytes()])


def test_the_learning_rate_warms_up_and_decays():
    recipe = Recipe("eagle3", learning_rate=2, warmup=0.2)
    rates = [learning_rate(recipe, step / 10, (step + 1) / 10) for step in (0, 1, 2, 6, 9)]
    assert rates == pytest.approx([1, 2, 2, 1, 1 + np.cos(np.pi * 7 / 8)])


def test_temperature_scaling_recovers_the_true_confidences():
    random = np.random.default_rng(0)
    logits = random.normal(1, 1.5, (20_000, 3))
    accepted = np.cumprod(random.random(logits.shape) < 1 / (1 + np.exp(-logits)), axis=1).sum(1)
    fit = fit_temperatures(1 / (1 + np.exp(-logits * [2, 0.5, 3])), accepted)
    assert fit["temperatures"] == pytest.approx([2, 0.5, 3], rel=0.15)
    assert max(fit["error_after"]) < 0.015 < min(fit["error_before"])


@pytest.mark.parametrize(("method", "init"), [("dspark", "dflash"), ("dflash", "dspark"), ("vanilla", None)])
def test_a_warm_start_keeps_the_weights_that_it_has_a_place_for(method, init, folder):
    model, start = (target_folder(init), drafter_folder(init)) if init else (folder, folder)
    target, stored = target_at(model), read_checkpoint(start)[1]
    student = make_student(Recipe(method, init=str(start)), Checkpoint(model), target, pack([], 8))
    name = "layers.1.mlp.up_proj.weight"
    np.testing.assert_array_equal(student.values[name], stored[name if init else f"model.{name}"])
    assert ("markov_head.markov_w1.weight" in student.values) == (method == "dspark")
    with pytest.raises(ValueError, match="leave out layers"):
        make_student(Recipe(method, init=str(start), layers=1), Checkpoint(model), target, pack([], 8))
    with pytest.raises(ValueError, match=f"not a drafter that method='{method}' can start from"):
        make_student(Recipe(method, init="ngram"), Checkpoint(model), target, pack([], 8))
