"""`drafter="auto"`. The hub is a stand-in that offers only the folders that a test gives it."""

import os
import re
import shutil
import tomllib

import pytest

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.methods.known import known_drafter
from jspec.methods.loading import DrafterSource
from jspec.runtime import shipped
from tests.fixtures import drafter_folder, expected_of, target_folder, target_of
from tests.helpers import random_model

DSPARK = "deepseek-ai/dspark_qwen3_4b_block7"


@pytest.fixture
def hub(monkeypatch):
    def checkpoint(name, revision=None):
        if os.path.isdir(name):
            return Checkpoint(name)
        pinned = f"{name}@{revision}" if revision else name
        if pinned not in offered:
            raise OSError(f"could not download {name} from the hub")
        return Checkpoint(offered[pinned])

    offered = {}
    monkeypatch.setattr("jspec.methods.loading.Checkpoint", checkpoint)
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
        ("google/gemma-4-12B-it", "google/gemma-4-12B-it-assistant"),
        ("nvidia/Gemma-4-31B-IT-NVFP4", "google/gemma-4-31B-it-assistant"),
        ("openai/gpt-oss-120b", "z-lab/gpt-oss-120b-DFlash"),
        ("nvidia/Qwen3.6-27B-NVFP4", "z-lab/Qwen3.6-27B-DFlash"),
        *((f"me/Qwen3-4B{suffix}", DSPARK) for suffix in ("-FP4", "-NVFP4A16", "-MXFP8", "_AWQ", "-W4AFP8", "-8bit")),
        ("/models/Qwen--Qwen3-4B", DSPARK),
        ("me/Qwen3-4B-Qatar", None),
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


@pytest.mark.slow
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
    if fault == "unfit":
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


@pytest.mark.parametrize("drafter", ["ngram", "auto", "mtp", "ngram+auto", "tests.helpers:Constant", "."])
def test_only_a_hub_id_has_a_revision(drafter):
    with pytest.raises(ValueError, match=f"'v2' pins a hub id, and drafter='{re.escape(drafter)}' is none"):
        DrafterSource(drafter, revision="v2")


def test_a_revision_pins_the_drafter_behind_a_lookup(hub):
    hub[DSPARK] = drafter_folder("dspark")
    hub[f"{DSPARK}@v2"] = drafter_folder("dflash")
    drafter = jspec.load_drafter(f"ngram+{DSPARK}", target_of("dflash"), revision="v2")
    assert type(drafter.inner).__name__ == "DFlash"


def test_an_unknown_model_gets_recycle(caplog):
    assert type(jspec.load_drafter("auto", random_model())).__name__ == "Recycle"
    assert "drafter='auto' chose recycle: the model has no head of its own" in caplog.text
