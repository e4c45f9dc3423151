"""A student with more layers than its model."""

import numpy as np
import pytest

from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.writing import write_model
from jspec.methods.shared.student import blank
from jspec.models.transformer import Transformer
from jspec.models.weights import map_tensors, to_tensors
from jspec.trainer.batches import pack
from jspec.training.recipe import Recipe
from tests.helpers import TINY, full_logits, random_model
from tests.training.setups import make_student

exhaustive = pytest.mark.exhaustive


def stored_model(folder, **changes):
    """A model of two layers in which no weight is zero, not even a bias, and its checkpoint."""
    model = random_model(**changes)
    random = np.random.default_rng(0)
    values = {name: x + 0.1 * random.standard_normal(x.shape, np.float32) for name, x in to_tensors(model).items()}
    write_model(folder, TINY | changes, model.config, values, np.float32)
    return map_tensors(lambda name, _: values[name], model), Checkpoint(folder)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"attention_bias": True, "mlp_bias": True}, id="biases"),
        pytest.param({"model_type": "gemma3_text"}, id="output norms"),
        pytest.param({"model_type": "gpt2", "num_key_value_heads": 4}, id="gpt2", marks=exhaustive),
        pytest.param({"model_type": "mixtral"}, id="experts", marks=exhaustive),
    ],
)
def test_further_layers_go_on_top_and_leave_the_logits_as_they_were(changes, tmp_path):
    model, checkpoint = stored_model(tmp_path, **changes)
    student = make_student(Recipe("kforcing", layers=5), checkpoint, model, pack([], 8))
    assert student.network.config.num_layers == 5

    backbone = map_tensors(lambda name, _: student.values[name], blank(Transformer, student.network.config, model))
    tokens = np.arange(12)
    np.testing.assert_allclose(full_logits(backbone, tokens), full_logits(model, tokens), atol=1e-5)

    original = to_tensors(model)
    for name, value in original.items():
        np.testing.assert_array_equal(student.values[name], value)
    for layer in (2, 3, 4):  # all zeros would give the same logits too, but never a gradient
        copied = original[f"layers.{layer % 2}.self_attn.v_proj.weight"]
        np.testing.assert_array_equal(student.values[f"layers.{layer}.self_attn.v_proj.weight"], copied)


def test_too_many_layers_are_refused(tmp_path):
    model, checkpoint = stored_model(tmp_path)
    with pytest.raises(ValueError, match=r"layers=33 is more than 16 times the 2 .* at most 32"):
        make_student(Recipe("kforcing", layers=33), checkpoint, model, pack([], 8))
