"""Long rows go through the blocked attention, in the target's pass and in every drafter's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.layout import abstract
from jspec.methods.shared.student import Student, blank
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from jspec.parallel.mesh import Placement, make_mesh
from jspec.trainer.batches import Rows, pack, with_features
from jspec.trainer.trainer import State, Trainer
from jspec.training.recipe import Recipe
from pallas_kernels import span_attention
from tests.helpers import TINY, write_model
from tests.training.setups import assert_close, designed, documents, trainer_for

exhaustive = pytest.mark.exhaustive
LONG = 16384
MANY_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 2, "max_position_embeddings": LONG}
WINDOWED = {"model_type": "mistral", "sliding_window": 6}


def take_all_for_long(monkeypatch):
    """Returns a list that gains the number of keys of each pass that is traced by blocks."""
    traced = []
    blocked = span_attention.blocked

    def counted(queries, keys, *rest):
        traced.append(keys.shape[2])
        return blocked(queries, keys, *rest)

    monkeypatch.setattr(span_attention, "blocked", counted)
    monkeypatch.setattr(span_attention, "BLOCK", 8)
    monkeypatch.setattr(span_attention, "MOST_DENSE_SCORES", 0)
    return traced


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("eagle3", {"draft_tokens": 2}),  # a causal pass, and then a shared prefix
        pytest.param("dflash", {"window": 5}, marks=exhaustive),
        pytest.param("vanilla", {}, marks=exhaustive),
        pytest.param("kforcing", {"draft_tokens": 1}, marks=exhaustive),
    ],
)
def test_a_drafters_gradients_are_those_of_dense_attention(method, settings, monkeypatch):
    def gradients():
        trainer, batches, state = trainer_for(method, batch_size=2, **settings)
        return trainer.gradients(state, trainer.target, batches[0], np.int32(0), None)

    expected = gradients()
    traced = take_all_for_long(monkeypatch)
    assert_close(gradients(), expected)
    assert traced


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, pytest.param(2, marks=exhaustive)], ids=["cut by tokens", "cut by rows"])
def test_the_targets_features_are_those_of_dense_attention_with_a_window_on_a_mesh(rows, tmp_path, monkeypatch):
    folder = write_model(tmp_path, **WINDOWED)
    packed = jax.tree.map(lambda x: x[:rows], pack(documents(9, 14, 20, vocab=TINY["vocab_size"]), 24))
    expected = with_features(jspec.load_model(folder), packed, (1,))
    traced = take_all_for_long(monkeypatch)
    target = jspec.load_model(folder, mesh={"pipeline": 2, "context": 2})
    assert set(target.config.windows) == {6}
    assert_close(jax.jit(partial(with_features.__wrapped__, layers=(1,)))(target, packed), expected, 1e-5)
    assert traced


def temporary_bytes(method, length):
    """Of the target's pass, and of the drafter's gradient."""
    placement = Placement(make_mesh())
    target = abstract(Transformer(transformer_config(TINY | MANY_HEADS), jnp.float32, placement))
    recipe = Recipe(method, draft_tokens=2)
    network = blank(Transformer, target.config, target) if method == "vanilla" else designed(recipe, target)
    trainer = Trainer(Student(network, {}, 2), target, recipe)

    shaped = partial(jax.ShapeDtypeStruct, sharding=placement.sharding(()))
    rows = Rows(*(shaped((1, length), dtype) for dtype in ("int32", "bool", "int32")))
    features = with_features.lower(target, rows, trainer.student.feature_layers)
    batch = jax.tree.map(lambda x: shaped(x.shape, x.dtype), features.out_info)
    state = State({name: shaped(w.shape, "float32") for name, w in tensor_shapes(network).items()}, {}, {}, None)
    gradients = trainer.gradients.lower(state, target, batch, np.int32(0), None)
    return np.array([lowered.compile().memory_analysis().temp_size_in_bytes for lowered in (features, gradients)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["eagle3", *(pytest.param(name, marks=exhaustive) for name in ("eagle1", "dflash", "dspark", "vanilla"))]
)
def test_twice_the_length_takes_twice_the_memory(method, monkeypatch):
    """The heads and the blocks are narrow, so that even a mask of one byte for each pair of tokens would show."""
    monkeypatch.setattr(span_attention, "BLOCK", 128)
    half, whole = (temporary_bytes(method, length) for length in (LONG // 2, LONG))
    assert (whole < 2.05 * half).all()
