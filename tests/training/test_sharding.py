"""The devices of the data axis share out the weights in training, their gradients and the optimiser's state."""

import re

import jax
import numpy as np
import optax
import pytest

import jspec
from jspec.result import Result, Stats
from jspec.trainer.trainer import Trainer
from jspec.training import checkpoints
from jspec.training.checkpoints import Position
from tests.helpers import write_model
from tests.parallel.test_hosts import two_processes
from tests.training.setups import assert_close, trainer_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No mesh divides its vocabulary."""
    return write_model(tmp_path_factory.mktemp("target"), vocab_size=37)


def moments_of(state):
    return [optax.tree.get(state.optimiser, name) for name in ("mu", "nu")]


def share_held(tree):
    """The most bytes on any one device, over those of the whole."""
    held = dict.fromkeys(jax.devices(), 0)
    for array in jax.tree.leaves(tree):
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return max(held.values()) / sum(array.nbytes for array in jax.tree.leaves(tree))


@pytest.mark.parametrize("devices", [1, 4])
def test_a_device_holds_its_share_of_the_moments_and_the_weights(devices, folder):
    trainer, _, state = trainer_for("vanilla", folder, {"data": devices})
    assert share_held(moments_of(state)) == share_held(state.weights) == 1 / devices
    assert_close(trainer.values(state), trainer.student.values, 1e-6)


def test_a_tensor_stays_whole_only_if_no_dimension_divides(folder):
    _, _, state = trainer_for("vanilla", folder, {"data": 3})
    for name, weight in state.weights.items():
        divides = any(size % 3 == 0 for size in weight.shape)
        assert share_held(weight) == (1 / 3 if divides else 1), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "mesh"),
    [("vanilla", {"data": 2, "tensor": 4}), pytest.param("eagle3", {"data": 4}, marks=pytest.mark.exhaustive)],
)
def test_updates_are_one_devices_and_a_run_resumes_on_another_mesh(method, mesh, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("jspec.checkpoints.layout.SMALLEST_SPLIT_LAYER_BYTES", 0)  # the drafter is split too
    alone, batches_alone, expected = trainer_for(method, folder, batch_size=4)
    sharded, batches, state = trainer_for(method, folder, mesh, batch_size=4)
    share = share_held(moments_of(state))
    assert share <= 1 / mesh["data"]

    expected, _ = alone.step(expected, batches_alone, 0, 1e-3)
    state, _ = sharded.step(state, batches, 0, 1e-3)
    assert share_held(moments_of(state)) == share_held(state.weights) == share
    assert_close(moments_of(state), moments_of(expected), 1e-6)
    assert_close(state.weights, expected.weights, 1e-5)

    checkpoints.save(tmp_path / "sharded", state, Position(1))
    checkpoints.save(tmp_path / "alone", expected, Position(1))
    on_one, _ = checkpoints.restore(tmp_path / "sharded", alone.start({}))
    on_many, _ = checkpoints.restore(tmp_path / "alone", sharded.start({}))
    assert share_held(moments_of(on_many)) == share
    expected, _ = alone.step(expected, batches_alone, 1, 1e-3)
    assert_close(alone.step(on_one, batches_alone, 1, 1e-3)[0], expected, 1e-5)
    assert_close(sharded.step(on_many, batches, 1, 1e-3)[0], expected, 1e-5)

    traced = sharded.gradients.trace(sharded.start({}), sharded.target, batches[0], np.int32(0), None)
    scatters = re.findall(r"reduce_scatter\[[^\]]*axis_name=\('data',\)", str(traced.jaxpr))
    assert len(scatters) == len(jax.tree.leaves(sharded.placed)) - len(state.frozen)


def test_learning_shares_out_its_state_too(folder, monkeypatch):
    shares = []

    def step(self, state, *_):
        shares.append(share_held(moments_of(state)))
        return state, {"loss": 1}

    monkeypatch.setattr(Trainer, "step", step)
    llm = jspec.LLM(folder, folder, mesh={"data": 2})
    llm.learn(Result("", [3, 4], "length", None, Stats([], 2, 0, 0, 0), prompt_token_ids=[1, 2]), steps=1)
    assert shares == [1 / 2]


# Each process has one device, and so can address only half of every array.
PROGRAM = """
import sys, jax, numpy as np
from pathlib import Path
from jspec.parallel import hosts
folder = Path(sys.argv[1])
hosts.connect(sys.argv[3], 2, int(sys.argv[-1]))
from jspec.training import checkpoints
from tests.training.setups import trainer_for
trainer, batches, state = trainer_for("vanilla", folder / "target", {"data": 2}, batch_size=4)
assert not any(x.is_fully_addressable or x.is_fully_replicated for x in state.weights.values())
state, position = checkpoints.restore(folder / "run", state)
state, _ = trainer.step(state, batches, position.step, 1e-3)
checkpoints.save(folder / "run", state, checkpoints.Position(2))
np.savez(folder / f"values-{jax.process_index()}.npz", **hosts.to_host(trainer.values(state)))
"""


@pytest.mark.exhaustive
def test_two_processes_resume_one_devices_run_and_hand_it_back(tmp_path):
    trainer, batches, state = trainer_for("vanilla", write_model(tmp_path / "target"), batch_size=4)
    state, _ = trainer.step(state, batches, 0, 1e-3)
    checkpoints.save(tmp_path / "run", state, Position(1))
    expected, _ = trainer.step(state, batches, 1, 1e-3)
    with two_processes(tmp_path, program=("-c", PROGRAM)) as both:
        outputs = [process.communicate() for process in both]
    assert [process.returncode for process in both] == [0, 0], outputs
    resumed, position = checkpoints.restore(tmp_path / "run", trainer.start({}))
    assert position.step == 2
    assert_close(resumed, expected, 1e-5)
    assert_close(dict(np.load(tmp_path / "values-1.npz")), expected.weights, 1e-5)
