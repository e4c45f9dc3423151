"""`drafter="auto"`. The hub is a stand-in that offers only the folders that a test gives it."""

import re
import shutil
import tomllib

import pytest

import jspec
from jspec.methods.known import known_drafter
from jspec.methods.loading import DrafterSource
from jspec.runtime import shipped
from tests.fixtures import drafter_folder, expected_of, target_folder
from tests.helpers import random_model

DSPARK = "deepseek-ai/dspark_qwen3_4b_block7"


@pytest.fixture
def hub(monkeypatch):
    def snapshot(name, patterns):
        if name not in offered:
            raise OSError(f"could not download {name} from the hub")
        return offered[name]

    offered = {}
    monkeypatch.setattr("jspec.checkpoints.hub.snapshot", snapshot)
    monkeypatch.setattr("jspec.checkpoints.hub.fetch", lambda *_: None)
    return offered


@pytest.fixture
def qwen(tmp_path):
    return shutil.copytree(target_folder("dspark"), tmp_path / "models--Qwen--Qwen3-4B/snapshots/0a1b")


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("/cache/models--Qwen--Qwen3-4B/snapshots/0a1b", DSPARK),
        ("/home/me/qwen3-4b", DSPARK),
        ("Qwen/Qwen3-4B-FP8", DSPARK),
        ("RedHatAI/Qwen3-4B-quantized.w4a16", DSPARK),
        ("google/gemma-4-E2B-it", "google/gemma-4-E2B-it-assistant"),
        ("Qwen/Qwen3-4B-Base", None),
        ("Qwen/Qwen3-4B-Instruct-2507-FP8", None),
        ("google/gemma-4-E2B", None),
    ],
)
def test_a_model_is_known_by_its_name(model, drafter):
    assert (known_drafter(model) or [None])[0] == drafter


def test_every_row_of_the_table_can_be_found():
    for why, pairs in tomllib.loads((shipped.folder() / "drafters.toml").read_text()).items():
        for model, drafter in pairs.items():
            assert known_drafter(model) == (drafter, why)
            assert re.fullmatch(r"(ngram\+)?[\w-]+/[\w.-]+", drafter)


def test_the_tables_drafter_is_taken_and_accepted(hub, qwen, caplog):
    hub[DSPARK], expected = drafter_folder("dspark"), expected_of("dspark")
    [result] = jspec.LLM(qwen, "auto", draft_tokens=5).generate(expected["prompt"], max_new_tokens=34, ignore_eos=True)
    assert result.stats.accepted == expected["num_accepted"].tolist()
    [said] = caplog.messages
    assert said.startswith(f"drafter='auto' chose {DSPARK}: in its paper")
    assert type(jspec.load_drafter("ngram+auto", jspec.load_model(qwen)).inner).__name__ == "DSpark"
    assert type(jspec.LLM(qwen).drafter) is jspec.Drafter


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("absent", "could not download"), ("no weights", "has no weights"), ("unfit", "another target")],
)
def test_a_drafter_that_cannot_be_had_gives_way_to_the_lookup(fault, cause, hub, qwen, tmp_path, caplog):
    if fault != "absent":
        hub[DSPARK] = folder = shutil.copytree(drafter_folder("dspark"), tmp_path / "drafter")
        config = folder / "config.json"
        config.write_text(config.read_text().replace('"num_target_layers": 8', '"num_target_layers": 36'))
        if fault == "no weights":
            (folder / "model.safetensors").unlink()
    assert type(jspec.load_drafter("ngram+auto", jspec.load_model(qwen))).__name__ == "NGram"
    assert re.match(f"drafter='auto' cannot use {DSPARK}: .*{cause}", caplog.messages[0])
    assert caplog.messages[1].startswith("drafter='auto' chose ngram")


def test_a_plan_needs_no_weights(hub, qwen, tmp_path):
    hub[DSPARK] = shutil.copytree(drafter_folder("dspark"), tmp_path / "drafter")
    (hub[DSPARK] / "model.safetensors").unlink()
    assert DrafterSource("auto").load(jspec.load_model(qwen), weights=False).draft_tokens == 5


def test_an_unknown_model_gets_the_lookup(caplog):
    assert type(jspec.load_drafter("auto", random_model())).__name__ == "NGram"
    assert "drafter='auto' chose ngram: the model has no head of its own" in caplog.text
