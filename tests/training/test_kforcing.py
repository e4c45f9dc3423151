import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jspec
from jspec import bench
from jspec.benchmark import toy
from jspec.checkpoints.files import Checkpoint
from jspec.decoding.sampling import pick
from jspec.methods.kforcing import losses as kforcing
from jspec.methods.shared.anchors import Anchors
from jspec.testing import total_variation
from jspec.trainer.batches import Batch, pack, with_features
from jspec.trainer.trainer import Trainer
from jspec.training import held_back
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.run import train
from jspec.training.stages import remaining_stages
from tests.helpers import full_logits, random_model, write_model
from tests.students import random_student, window_alone
from tests.training.setups import documents, make_student

slow = pytest.mark.slow
ROWS = jax.tree.map(jnp.asarray, pack(documents(9, 14, 20, vocab=32), 24))
POSITIONS = np.array([[0, 2, 7, 9, 21], [0, 3, 4, 11, 18]])
ANCHORS = Anchors.at(ROWS, jnp.asarray(POSITIONS), 4, alone=True)
CONTEXTS = [ROWS.tokens[row, ROWS.first[row, t] : t + 1].tolist() for row in (0, 1) for t in POSITIONS[row]]
Z = np.random.default_rng(0).random((10, 4), np.float32)


def test_a_window_may_follow_the_prompts_last_token():
    assert ANCHORS.valid.sum(1).tolist() == [0, 4, 1, 0, 1, 0, 4, 4, 4, 1]


@slow
@pytest.mark.parametrize(
    ("architecture", "backbone"),
    [("causal", {"model_type": "mistral", "sliding_window": 5}), ("heads", {"model_type": "gpt2"})],
)
def test_packed_passes_equal_each_window_alone(architecture, backbone):
    target = random_model(**backbone)
    student, teacher = (random_student(target, k, k, architecture=architecture).network for k in (4, 2))

    @jax.jit
    def packed(student, teacher):
        labels = kforcing.self_forced(student, teacher, Batch(ROWS, None, None), ANCHORS, jnp.asarray(Z))
        own = student.window_logits(kforcing.windows(student, ROWS, ANCHORS)(labels[:, :0], Z))
        return labels, own, teacher.window_logits(kforcing.windows(teacher, ROWS, ANCHORS)(labels[:, :2], Z[:, 2:]))

    for context, z, labels, own, second in zip(CONTEXTS, Z, *map(np.asarray, packed(student, teacher)), strict=True):
        np.testing.assert_allclose(own, window_alone(student, context, z), atol=1e-4)
        first = window_alone(teacher, context, z[:2]).argmax(-1).tolist()
        np.testing.assert_allclose(second, window_alone(teacher, context + first, z[2:]), atol=1e-4)
        assert labels.tolist() == first + second.argmax(-1).tolist()


@slow
def test_the_first_stage_is_labelled_by_the_inverse_cdf_and_inversion_undoes_it():
    target = random_model()
    batch, student = with_features(target, ROWS, ()), random_student(target, 1, temperature=0.7).network
    labels = jax.jit(kforcing.self_forced)(student, target, batch, ANCHORS, Z[:, :1])
    for context, z, label in zip(CONTEXTS, Z, labels, strict=True):
        logits = full_logits(target, np.pad(context, (0, 24 - len(context))))[len(context) - 1]
        assert label == (np.cumsum(jax.nn.softmax(logits / 0.7)) > z[0]).argmax()
    z = jax.jit(kforcing.inverted)(target, batch, jnp.full(ROWS.tokens.shape, 0.5), 0.7)
    np.testing.assert_array_equal(pick(target.logits(batch.hidden) / 0.7, z)[:, :-1], ROWS.tokens[:, 1:])


def test_a_shallower_student_copies_the_targets_first_and_last_layers(tmp_path):
    folder = write_model(tmp_path, num_hidden_layers=3)
    student = make_student(Recipe("kforcing", layers=2), Checkpoint(folder), jspec.load_model(folder), pack([], 8))
    name, theirs = "layers.{}.mlp.up_proj.weight", load_file(folder / "model.safetensors")
    assert student.network.config.num_layers == 2
    np.testing.assert_array_equal(student.values[name.format(1)], theirs["model." + name.format(2)])


def test_stages_double_and_share_the_limits(tmp_path):
    stages = remaining_stages(tmp_path, Recipe("kforcing", minutes=30))
    assert [(s.out, s.recipe.draft_tokens, s.recipe.minutes, s.after) for s in stages] == [
        (tmp_path / "k1", 1, 10, None),
        (tmp_path / "k2", 2, 10, tmp_path / "k1"),
        (tmp_path, 4, 10, tmp_path / "k2"),
    ]
    assert sum(s.recipe.epochs for s in remaining_stages(tmp_path, Recipe("kforcing"))) == pytest.approx(5)
    with pytest.raises(ValueError, match="draft_tokens=3 is out of reach"):
        remaining_stages(tmp_path, Recipe("kforcing", draft_tokens=3))


@slow
def test_self_forcing_recovers_a_joint_law_that_marginals_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(held_back, "decode", lambda *_: {"tokens_per_round": 1, "acceptance_by_position": []})
    folder = toy.write_teacher(tmp_path / "teacher", prompts=256)
    teacher = jspec.load_model(folder)
    law = toy.exact_law(teacher)

    def sampled(objective, steps):
        out = toy.distil(folder, tmp_path / objective, objective=objective, steps=steps)
        return toy.sampled_law(teacher, jspec.load_drafter(out, teacher), 12_000)

    assert total_variation(law, sampled("self-forcing", 900)) < 0.2
    independent = np.einsum("a,b,c,d->abcd", *(np.einsum(f"abcd->{axis}", law) for axis in "abcd"))
    marginals = sampled("marginals", 100)
    assert total_variation(independent, marginals) < 0.2  # it has learned what it can
    assert total_variation(law, marginals) > 0.4


@slow
def test_from_text_to_a_judged_student_through_interruptions(tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(["cat", "dog", "bird"], 2000)))
    data, teacher = DataRecipe(text=str(tmp_path / "text.txt")), tmp_path / "teacher"
    size = {"length": 32, "batch_size": 4, "evaluations": 1, "held_back": 2}
    figures = train(None, teacher, Recipe("lm", width=64, layers=1, steps=80, learning_rate=1e-2, **size), data)
    assert 1.25 < figures["perplexity"] < 2  # the text's own is 3 ** (3 / 13)

    recipe, step, done = Recipe("kforcing", draft_tokens=2, steps=8, architecture="heads", **size), Trainer.step, []

    def interrupted(self, state, batches, number, rate):
        done.append((self.recipe.draft_tokens, number))
        if done[-1] in ((2, 0), (2, 2)) and done.count(done[-1]) == 1:
            raise KeyboardInterrupt
        return step(self, state, batches, number, rate)

    monkeypatch.setattr(Trainer, "step", interrupted)
    monkeypatch.setattr("jspec.training.run.SAVE_SECONDS", 0)
    monkeypatch.setattr("jspec.training.run.SAVE_SHARE", np.inf)
    for _ in ("between the stages", "within one"):
        with pytest.raises(KeyboardInterrupt):
            train(teacher, tmp_path / "first", recipe, data)
    out = (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="started with temperature=1"):
        train(teacher, out, recipe, DataRecipe(text=data.text, temperature=0.5))
    train(teacher, out, recipe, data)
    assert done == [(1, 0), (1, 1), (1, 2), (1, 3), (2, 0), (2, 0), (2, 1), (2, 2), (2, 2), (2, 3)]
    assert {"accuracy_2", "all_right"} <= json.loads((out / "log.jsonl").read_text().splitlines()[0]).keys()
    assert "lossy" in (out / "README.md").read_text()
    [further] = remaining_stages(tmp_path / "further", Recipe("kforcing", init=str(out)))
    grown = make_student(further.start, Checkpoint(teacher), jspec.load_model(teacher), pack([], 8))
    assert (grown.network.config.k, grown.teacher.config.k) == (4, 2)

    (tmp_path / "prompts.txt").write_text("cat d\n" * 8)
    arguments = "--model", teacher, "--drafter", out, "--verify", "none", "--prompts", tmp_path / "prompts.txt"
    bench.main([*map(str, arguments), "--judge", str(teacher), "--max-new-tokens", "20", "--seed", "0", "--json"])
    plain, alone = map(json.loads, capsys.readouterr().out.splitlines())
    assert (plain["tokens_per_pass"], alone["tokens_per_pass"], alone["lossy"]) == (1, 2, True)
    assert plain["distinct_pairs"] > 1 / 8, "the samples share no noise"
    assert plain["perplexity"] < 3 < alone["perplexity"]
