"""What is written reads back as the same network."""

import dataclasses
import json

import numpy as np
import pytest

import jspec
from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import CALIBRATION, Checkpoint
from jspec.checkpoints.keys import rotary_config
from jspec.checkpoints.writing import with_layers, write_model
from jspec.methods.loading import DrafterSource
from jspec.methods.shared.formats import _scaling
from jspec.methods.shared.student import Student
from jspec.models.weights import to_tensors
from tests.fixtures import FIXTURES, drafter_folder, drafter_of, expected_of, target_folder, target_of
from tests.helpers import Spy, read_checkpoint, write_checkpoint
from tests.parity import make
from tests.scheduling import fixed


def values_of(network):
    return to_tensors(network)


def export(name, folder, network, values, depth, **figures):
    method = DrafterSource(drafter_folder(name)).method(target_of(name))
    method.write(folder, Student(network, {}, depth), values, Checkpoint(target_folder(name)), figures)


def rewritten(name, folder, **more):
    drafter = drafter_of(name)
    network, values = drafter.network, values_of(drafter.network)
    own = {"own_embedding": "embed_tokens.weight" in values, "own_head": "lm_head.weight" in values}
    network = network.replace(config=dataclasses.replace(network.config, **own))
    export(name, folder, network, values, drafter.draft_tokens, **more)
    return jspec.load_drafter(folder, target_of(name))


@pytest.mark.parametrize("name", FIXTURES)
def test_a_drafter_reads_back(name, tmp_path):
    old, new = drafter_of(name), rewritten(name, tmp_path)
    assert (type(new), new.draft_tokens, new.network.config) == (
        type(old),
        old.draft_tokens,
        dataclasses.replace(
            old.network.config, own_embedding=new.network.config.own_embedding, own_head=new.network.config.own_head
        ),
    )
    np.testing.assert_equal(values_of(new.network), values_of(old.network))


@pytest.mark.slow
def test_saved_temperatures_scale_the_confidences(tmp_path):
    temperatures, expected = [2, 0.5, 1, 3, 4], expected_of("dspark")
    spy = Spy.on(rewritten("dspark", tmp_path, temperatures=temperatures))
    fixed(target_of("dspark"), spy).generate(expected["prompt"], max_new_tokens=2)
    scaled = 1 / (1 + np.exp(-expected["confidence_logits"][0] / temperatures))
    np.testing.assert_allclose(Spy.seen[0][1].confidences[0, 1:], scaled, atol=1e-4)
    (tmp_path / CALIBRATION).write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="has version 2"):
        jspec.load_drafter(tmp_path, target_of("dspark"))


@pytest.mark.parametrize("name", make.CASES)
def test_a_model_is_written_as_transformers_wrote_it(name, tmp_path):
    config, tensors, _ = make.load(name)
    model = jspec.load_model(write_checkpoint(tmp_path / "in", config, tensors))
    write_model(tmp_path, config, model.config, values_of(model), model.dtype)
    np.testing.assert_equal(values_of(jspec.load_model(tmp_path)), values_of(model))
    if not any("gate_up_proj" in tensor for tensor in tensors):  # experts are written one by one, as on the hub
        np.testing.assert_equal(read_checkpoint(tmp_path)[1], tensors)

    last = model.config.num_layers - 1
    assert transformer_config(with_layers(config, [last])) == dataclasses.replace(
        model.config, windows=model.config.windows[-1:]
    )
    if rotary := model.config.rotary:
        raw = {"rope_theta": rotary.base, "rope_scaling": _scaling(rotary), "max_position_embeddings": 1}
        assert rotary_config(raw) == rotary
