"""Whole runs: what they learn, what they write, and what they survive."""

import json
import shutil
import subprocess
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import jspec
from jspec.checkpoints.files import CALIBRATION
from jspec.trainer.trainer import Trainer
from jspec.training.corpus import Corpus
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.run import train
from tests.helpers import random_prompts, read_checkpoint, write_checkpoint, write_model
from tests.parity import make

slow = pytest.mark.slow
SMALL = {"length": 32, "held_back": 1, "evaluations": 1, "draft_tokens": 3}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    config, tensors = read_checkpoint(
        write_model(folder / "target", vocab_size=64, hidden_size=64, max_position_embeddings=32)
    )
    # As in a trained model, the greedy token should hold most of the mass. Otherwise soft labels barely single it out.
    write_checkpoint(folder / "target", config, tensors | {"model.norm.weight": 6 * tensors["model.norm.weight"]})
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, random_prompts(*[6] * 9, vocab=64))))
    return folder


def run(world, out, method="eagle3", target="target", **settings):
    data = DataRecipe(prompts=str(world / "prompts.jsonl"), data=str(world / "data.jsonl"), max_new_tokens=17)
    small = SMALL | ({"rank": 8} if method == "dspark" else {})
    return train(world / target, out, Recipe(method, **small | settings), data)


def logged(out):
    records = map(json.loads, (out / "log.jsonl").read_text().splitlines())
    return [(r["step"], r["learning_rate"], r["loss"]) for r in records if "loss" in r]


@slow
@pytest.mark.parametrize(
    ("method", "more"),
    [
        *((method, {}) for method in ("eagle1", "eagle3", "dflash", "dspark", "vanilla")),
        ("dflash2", {"rank": 8, "window": 8}),
        pytest.param("jetspec", {}, marks=pytest.mark.exhaustive),
    ],
)
def test_eight_sequences_are_learned_saved_and_drafted(method, more, world, tmp_path):
    # EAGLE-1 must reproduce whole features, closely enough to break a random target's near ties.
    size = {"steps": 1000, "layers": 2, "feature_noise": 0} if method == "eagle1" else {"steps": 400, "layers": 1}
    run(world, tmp_path, method, batch_size=4, learning_rate=5e-3, **size, **more)
    documents = Corpus.open(world / "data.jsonl").documents[1:]
    llm = jspec.LLM(world / "target", tmp_path, draft_tokens=3)
    results = llm.generate([document.tokens[:6] for document in documents], max_new_tokens=17)
    assert [result.tokens for result in results] == [document.tokens[6:].tolist() for document in documents]
    assert np.mean([accepted + 1 for result in results for accepted in result.stats.accepted[:4]]) >= 0.9 * 4

    extra = {CALIBRATION} if method == "dspark" else set()
    files = {"README.md", "checkpoints", "config.json", "log.jsonl", "log.png", "model.safetensors", "run.json"}
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == files | extra
    if extra:
        np.testing.assert_allclose(
            llm.drafter.temperatures, json.loads((tmp_path / CALIBRATION).read_text())["temperatures"]
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("method", "family", "more"),
    [
        ("mtp", "qwen3_5", {}),
        ("mtp", "qwen3_5-moe", {}),
        ("gemma4_assistant", "gemma4-side", {"width": 64, "layers": 2, "centroids": 8}),
        ("jetspec", "gemma4-unified", {"layers": 1}),
    ],
)
def test_a_drafter_of_a_recent_family_is_trained_and_then_accepted(method, family, more, tmp_path, record_property):
    config, tensors, _ = make.load(family)
    write_checkpoint(tmp_path / "target", config, tensors | {"lm_head.weight": 4 * tensors["lm_head.weight"]})
    (tmp_path / "target/generation_config.json").write_text('{"eos_token_id": []}')
    prompts = random_prompts(*[6] * 9, vocab=40)
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))

    def tokens_per_round(out, **settings):
        run(tmp_path, tmp_path / out, method, batch_size=4, **more, **settings)
        documents = Corpus.open(tmp_path / "data.jsonl").documents[1:]
        llm = jspec.LLM(tmp_path / "target", tmp_path / out, draft_tokens=3)
        results = llm.generate([document.tokens[:6] for document in documents], max_new_tokens=17)
        assert [result.tokens for result in results] == [document.tokens[6:].tolist() for document in documents]
        record_property(out, found := np.mean([x + 1 for result in results for x in result.stats.accepted[:4]]))
        return found

    assert tokens_per_round("untrained", steps=1, learning_rate=0) < 1.5
    assert tokens_per_round("trained", steps=400, learning_rate=5e-3) > 3


@pytest.fixture(scope="module")
def straight(world):
    run(world, world / "straight", steps=20, draft_vocab=40)
    return world / "straight"


def interrupted_at(monkeypatch, step, fault):
    real = Trainer.step
    monkeypatch.setattr("jspec.training.run.SAVE_SECONDS", 0)
    monkeypatch.setattr("jspec.training.run.SAVE_SHARE", np.inf)

    def faulty(self, state, batches, number, rate):
        return real(self, fault(state) if number >= step else state, batches, number, rate)

    monkeypatch.setattr(Trainer, "step", faulty)


def killed(state, monkeypatch):
    raise KeyboardInterrupt


def not_a_number(state, monkeypatch):
    return state._replace(gains={name: gain * np.nan for name, gain in state.gains.items()})


def full_disk(state, monkeypatch):
    async def save(*_, **__):
        raise ValueError("No space left on device")

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "async_save", save)
    return state


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (killed, KeyboardInterrupt, None),
        pytest.param(not_a_number, ValueError, "not finite at update 15", marks=slow),
        pytest.param(full_disk, OSError, "earlier ones are intact.*No space left", marks=slow),
    ],
)
def test_a_run_that_fails_half_way_resumes_to_the_same_weights(fault, error, message, world, straight, tmp_path):
    with pytest.MonkeyPatch.context() as monkeypatch:
        interrupted_at(monkeypatch, 10, lambda state: fault(state, monkeypatch))
        with pytest.raises(error, match=message):
            run(world, tmp_path, steps=20, draft_vocab=40)
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"9", "10"}
    (tmp_path / "checkpoints/12.orbax-checkpoint-tmp").mkdir()
    shutil.rmtree(shutil.copytree(tmp_path / "checkpoints/10", tmp_path / "checkpoints/11") / "default/ocdbt.process_0")

    run(world, tmp_path, steps=20, draft_vocab=40)
    assert logged(tmp_path) == logged(straight)
    assert (tmp_path / "model.safetensors").read_bytes() == (straight / "model.safetensors").read_bytes()


def test_the_host_waits_only_to_log_and_stops_at_the_fifth_failure_among_queued_updates(
    world, straight, tmp_path, monkeypatch
):
    real, started, waits = Trainer.step, [], set()

    class Figure:
        def __init__(self, value):
            self.value = value

        def __float__(self):
            waits.add(len(started))
            return float(self.value)

    def step(self, state, batches, number, rate):
        started.append(number)
        state, figures = real(self, not_a_number(state, None) if number == 12 else state, batches, number, rate)
        return state, {name: Figure(value) for name, value in figures.items()}

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr("jspec.training.run.LOG_SECONDS", np.inf)
    with pytest.raises(ValueError, match="not finite at update 17"):
        run(world, tmp_path, steps=20, draft_vocab=40)
    assert waits == {1, 2, 18}  # one compiles, and one gives the pace
    assert logged(tmp_path)[:12] == logged(straight)[:12]
    assert not list(tmp_path.glob("checkpoints/*"))


def test_another_run_is_refused_and_nothing_is_lost(world, straight, tmp_path):
    write_model(world / "other", seed=1, vocab_size=64, hidden_size=64, max_position_embeddings=32)
    before = {path: path.read_bytes() for path in world.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match="started with another target"):
        run(world, straight, target="other", draft_vocab=40)
    with pytest.raises(ValueError, match="started with draft_vocab=40"):
        run(world, straight)
    with pytest.raises(ValueError, match=r"data\.jsonl was made with another target"):
        run(world, tmp_path, target="other")
    with pytest.raises(FileExistsError, match="would overwrite"):
        run(world, world / "target")
    assert {path: path.read_bytes() for path in world.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("change", ["one number", "rope_theta", "nothing"])
def test_only_a_true_copy_of_the_target_resumes(change, world, straight, tmp_path, monkeypatch):
    config, tensors = read_checkpoint(world / "target")
    tensors["model.embed_tokens.weight"][-1, -1] += change == "one number"
    copy = write_checkpoint(tmp_path, config | ({change: 500.0} if change == "rope_theta" else {}), tensors)
    monkeypatch.setattr("jspec.training.run.Run.finish", lambda _: "resumed")
    if change == "nothing":
        assert run(world, straight, target=copy, draft_vocab=40) == "resumed"
        return
    for out in (straight, tmp_path / "sharing-its-data"):
        with pytest.raises(ValueError, match="with another target"):
            run(world, out, target=copy, draft_vocab=40)


def test_a_folder_has_one_run_at_a_time_and_a_killed_run_leaves_no_lock(world, tmp_path, monkeypatch):
    script = "import pathlib, sys\nfrom jspec.training.identity import alone_in\n"
    script += "with alone_in(pathlib.Path(sys.argv[1])): input('held\\n')"
    monkeypatch.setattr("jspec.training.run.Run.finish", lambda _: "ran")
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=-1, stdout=-1, text=True) as first:
        assert first.stdout.readline() == "held\n"
        with pytest.raises(OSError, match="another run is writing"):
            run(world, tmp_path)
        first.kill()
    assert run(world, tmp_path) == "ran"


def test_what_an_engine_cannot_run_is_said_before_the_data_is_made_and_on_the_card(world, straight, tmp_path, caplog):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("jspec.training.data._fill", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            train(world / "target", tmp_path, Recipe("dspark", head="gated"), DataRecipe(str(world / "prompts.jsonl")))
    assert "Do not expect vLLM to run this drafter" in caplog.text
    assert "Do not expect SGLang to run this drafter" in (straight / "README.md").read_text()


@slow
def test_a_run_resumes_on_another_mesh_and_at_a_lower_rate(world, tmp_path):
    data = DataRecipe(prompts=str(world / "prompts.jsonl"), max_new_tokens=17)
    train(world / "target", tmp_path, Recipe("eagle3", steps=1, **SMALL), data, mesh={"data": 2})
    with pytest.raises(ValueError, match="started with batch_size=2"):
        train(world / "target", tmp_path, Recipe("eagle3", steps=2, batch_size=1, **SMALL), data)
    train(world / "target", tmp_path, Recipe("eagle3", steps=2, learning_rate=0, **SMALL), data)
    assert [(step, rate > 0) for step, rate, _ in logged(tmp_path)] == [(1, True), (2, False)]


@slow
def test_a_warm_start_on_other_data_keeps_the_weights_and_the_vocabulary_map(world, straight, tmp_path):
    (tmp_path / "other.jsonl").write_text("[1, 2]\n[3, 4]\n[5]\n")
    recipe = Recipe("eagle3", init=str(straight), steps=1, learning_rate=0, **SMALL)
    train(world / "target", tmp_path / "out", recipe, DataRecipe(prompts=str(tmp_path / "other.jsonl")))
    np.testing.assert_equal(load_file(tmp_path / "out/model.safetensors"), load_file(straight / "model.safetensors"))
    with pytest.raises(ValueError, match="not a drafter that method='dflash' can start from"):
        run(world, tmp_path / "block", "dflash", init=str(straight))
