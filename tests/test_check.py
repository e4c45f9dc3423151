"""A toy drafter that has learned its prompts, sound and with one fault planted in its files."""

import numpy as np
import pytest

from jspec import check
from jspec.diagnosis import diagnose
from jspec.training import held_back
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.run import train
from tests.cli.test_commands import run
from tests.helpers import read_checkpoint, write_chat_model, write_checkpoint

pytestmark = pytest.mark.slow
PROMPTS = [f"{letter * 3}{number}" for number, letter in enumerate("abcdefgh")]
TRAINED_WITH = {"max_new_tokens": 21, "chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    write_chat_model(folder / "target", num_hidden_layers=4, rope_theta=10.0, max_position_embeddings=48)
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    shape = {"draft_tokens": 3, "layers": 1, "feature_layers": [2], "draft_vocab": 160}
    recipe = Recipe(
        "dflash", **shape, length=48, held_back=1, evaluations=1, steps=500, batch_size=4, learning_rate=1e-2
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(held_back, "decode", lambda *_: {"tokens_per_round": 1, "acceptance_by_position": []})
        train(folder / "target", folder / "sound", recipe, DataRecipe(str(folder / "prompts.txt"), **TRAINED_WITH))
    return folder


def planted(world, folder, config=None, layers=None, **tensors):
    sound, weights = read_checkpoint(world / "sound")
    sound["transformer_layer_config"] |= layers or {}
    del weights["t2d"]
    return write_checkpoint(folder, sound | (config or {}), weights | tensors)


def test_a_sound_drafter_has_no_fault_even_if_all_are_tried(world):
    report = diagnose(world / "target", world / "sound", PROMPTS, **TRAINED_WITH, thorough=True)
    assert report.fault is None
    assert report.as_given.agreement > 0.7  # one prompt was held back
    assert len({finding.suspect for finding in report.tried}) == 5
    assert str(report).endswith("No fault was found.")


@pytest.mark.parametrize(
    ("suspect", "change", "fault"),
    [
        ("feature layers", "lower", {"config": {"aux_hidden_state_layer_ids": [3]}}),
        ("anchor slot", "sample_from_anchor to false", {"config": {"sample_from_anchor": True}}),
        ("RoPE base", "the target's", {"layers": {"rope_theta": 1e4}}),
        ("vocabulary map", "not the map", {"d2t": np.zeros(160, np.int64)}),
    ],
)
def test_a_planted_fault_is_named(suspect, change, fault, world, tmp_path):
    report = diagnose(world / "target", planted(world, tmp_path, **fault), PROMPTS, **TRAINED_WITH)
    assert report.fault is not None, report
    assert (report.fault.suspect, change in report.fault.change) == (suspect, True), report


def test_the_command_names_the_thinking_mode_and_fails(world, capsys):
    files = "--model", world / "target", "--drafter", world / "sound", "--prompts", world / "prompts.txt"
    status, out, _ = run(check, capsys, *files, "--max-new-tokens", 21)
    assert status == 1
    assert "Accepted by position" in out
    assert "The fault is the chat template: set the thinking mode" in out
