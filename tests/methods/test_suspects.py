"""What `check` tries and how it reports that, without decoding."""

import dataclasses
import inspect
from types import SimpleNamespace

import pytest

import jspec
from jspec.diagnosis import Diagnosis, Finding
from jspec.diagnosis.suspects import Trial, suspects
from tests.checkpoints.test_drafter import eagle3_speculators
from tests.fixtures import drafter_folder, drafter_of, target_of
from tests.helpers import read_checkpoint, write_checkpoint
from tests.methods.test_assistant import DENSE, pair

GIVEN = Finding("the drafter", "as given", 1.5, [0.4, 0.1], 0.35)
NO_BETTER = Finding("RoPE base", "set rope_theta to 10000, unscaled", 1.25, [0.2, 0.05], 0.2)
REPAIR = Finding("anchor slot", "set sample_from_anchor to true", 2.7, [0.9, 0.8], 0.9)


@pytest.fixture
def trials_of(monkeypatch):
    """Without the suspects that need a text."""
    module = inspect.getmodule(suspects)
    monkeypatch.setattr(module, "_templates", lambda *_: ())
    monkeypatch.setattr(module, "_vocabulary_maps", lambda *_: ())

    def trials(drafter, target):
        given = Trial("the drafter", "as given", drafter, {})
        return list(suspects(given, SimpleNamespace(target=target), [], []))

    return trials


def test_changes_that_did_not_help_are_labelled_as_tried():
    assert str(Diagnosis(GIVEN, [NO_BETTER], None)).splitlines()[3:6] == [
        "These changes were tried, one at a time. None helped enough to count as a repair:",
        "  agreement  tokens per round  what was tried",
        "        20%              1.25  RoPE base: set rope_theta to 10000, unscaled",
    ]


def test_only_the_repair_is_marked():
    lines = str(Diagnosis(GIVEN, [NO_BETTER, REPAIR], REPAIR)).splitlines()
    assert [line.endswith("(the repair)") for line in lines[5:7]] == [False, True]
    assert lines[-1] == "The fault is the anchor slot: set sample_from_anchor to true."


def test_an_assistant_is_tried_at_the_other_position_which_its_config_can_name(trials_of, tmp_path):
    target, drafter = pair(DENSE, tmp_path)
    trials = trials_of(drafter, target)
    assert {trial.suspect for trial in trials} == {"position", "RoPE base"}
    assert trials[0].change == "set jspec_position_offset to -1"
    config, tensors = read_checkpoint(tmp_path / "own")
    changed = jspec.load_drafter(write_checkpoint(tmp_path, config | {"jspec_position_offset": -1}, tensors), target)
    assert changed.network.config == trials[0].drafter.network.config
    assert trials_of(changed, target)[0].drafter.network.config == drafter.network.config


def test_the_last_stream_is_tried_on_the_other_side_of_the_final_norm(trials_of, tmp_path):
    files = eagle3_speculators(*read_checkpoint(drafter_folder("eagle3")), eagle_aux_hidden_state_layer_ids=[2, 4, 8])
    drafter = jspec.load_drafter(write_checkpoint(tmp_path, *files), target_of("eagle3"))
    trials = [trial for trial in trials_of(drafter, target_of("eagle3")) if trial.suspect != "RoPE base"]
    assert {trial.change: trial.drafter.feature_layers for trial in trials} == {
        "lower each layer id by one": (1, 3, 7),
        'set jspec_last_feature to "after_norm"': (2, 4, 8),
    }


def test_nothing_is_tried_that_no_config_can_say(trials_of):
    target = target_of("eagle1")
    partial = dataclasses.replace(target.config.rotary, channels=0.25)
    target = target.replace(config=dataclasses.replace(target.config, rotary=partial))
    trials = trials_of(drafter_of("eagle1"), target)
    assert {trial.suspect for trial in trials} == {"RoPE base"}
    assert {trial.drafter.network.config.rotary.channels for trial in trials} == {1}
