"""What an update keeps in memory, and when the host waits for it."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.layout import abstract
from jspec.methods.shared.student import Student, blank
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from jspec.parallel.mesh import Placement, make_mesh
from jspec.trainer import batches as batching
from jspec.trainer.batches import Batch, Rows
from jspec.trainer.trainer import State, Trainer
from jspec.training.recipe import Recipe
from pallas_kernels.backend import REFERENCE, XLA
from tests.helpers import TINY
from tests.training.setups import assert_close, trainer_for


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["dflash", *(pytest.param(m, marks=pytest.mark.exhaustive) for m in ("vanilla", "eagle3"))]
)
def test_computing_layers_again_gives_the_same_gradient(method, monkeypatch):
    def gradients():
        trainer, batches, state = trainer_for(method)
        traced = trainer.gradients.trace(state, trainer.target, batches[0], np.int32(0), None)
        lowered = traced.lower()
        result = lowered.compile()(state, trainer.target, batches[0], np.int32(0), None)
        return result, "rematted_computation" in lowered.as_text(debug_info=True)

    expected, on_a_cpu = gradients()
    monkeypatch.setattr(Placement, "rematerialises", property(lambda self: self.backend.name == "reference"))
    actual, elsewhere = gradients()
    assert (on_a_cpu, elsewhere) == (False, True)
    assert_close(actual, expected, 1e-5)


def temporary_bytes(placement, raw, rows, length):
    target = abstract(Transformer(transformer_config(raw), jnp.bfloat16, placement))
    network = blank(Transformer, target.config, target)
    trainer = Trainer(Student(network, {}, 1), target, Recipe("lm"))
    shaped = partial(jax.ShapeDtypeStruct, sharding=placement.sharding(()))
    state = State({name: shaped(w.shape, "float32") for name, w in tensor_shapes(network).items()}, {}, {}, None)
    batch = Batch(Rows(*(shaped((rows, length), dtype) for dtype in ("int32", "bool", "int32"))), None, None)
    program = trainer.gradients.lower(state, target, batch, np.int32(0), None).compile()
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_computing_layers_again_saves_most_of_an_updates_memory(monkeypatch):
    settings = Placement(make_mesh()), TINY | {"num_hidden_layers": 12}, 2, 256
    kept = temporary_bytes(*settings)
    monkeypatch.setattr(Placement, "rematerialises", True)
    assert temporary_bytes(*settings) < kept / 3


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_accelerator_computes_layers_again_in_training_alone(platform):
    mesh = SimpleNamespace(devices=np.array([SimpleNamespace(platform=platform)]))
    assert [Placement(mesh, backend).rematerialises for backend in (REFERENCE, XLA)] == [True, False]


def test_an_update_starts_on_the_next_batch_and_reads_nothing_of_its_own(monkeypatch):
    trainer, batches, state = trainer_for("eagle3")
    made, read, make, get = [], [], batching.with_features, jax.device_get
    monkeypatch.setattr(batching, "with_features", lambda *x: made.append(make(*x)) or made[-1])
    monkeypatch.setattr(jax, "device_get", lambda x: read.append(x) or get(x))
    monkeypatch.setattr(trainer, "gradients", lambda state, target, batch, *_: batch)
    monkeypatch.setattr(trainer, "update", lambda state, batch, rate: (state, batch))
    assert trainer.step(state, batches, 0, 0.1)[1] is made[0]
    assert (len(made), read) == (2, [])
    assert trainer.step(state, batches, 1, 0.1)[1] is made[1]
    assert (len(made), [x.features is made[0].features for x in read]) == (3, [True])
