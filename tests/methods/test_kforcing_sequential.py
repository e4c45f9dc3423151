"""K-Forcing's sequential student: decoding, files and training."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec import Sampling
from jspec.benchmark import toy
from jspec.checkpoints.files import Checkpoint
from jspec.methods.kforcing import KForcing, PushForwardConfig, SequentialStudent
from jspec.models.block import Block
from jspec.models.weights import initialise, to_tensors
from jspec.testing import check_lossless, total_variation
from jspec.trainer.batches import pack
from jspec.training import held_back
from jspec.training.recipe import Recipe
from jspec.training.stages import remaining_stages
from tests.helpers import TINY, full_logits, random_model, random_prompts, write_model
from tests.methods.test_kforcing import ragged, save
from tests.scheduling import fixed
from tests.students import random_student
from tests.training.setups import assert_close, make_student, trainer_for

slow = pytest.mark.slow
exhaustive = pytest.mark.exhaustive


def sequential_student(target, k=4, seed=1, **settings):
    """With the target's own seed, its backbone is a copy of the target."""
    config = PushForwardConfig(**vars(target.config), k=k, architecture="sequential", **settings)
    network = SequentialStudent(config, target.dtype, target.placement)
    return KForcing(initialise(network, jax.random.key(seed)), draft_tokens=k)


@jax.jit
def slot_logits(network, text, length, chosen):
    """As training computes them: with no cache, and told the window's tokens."""
    hidden = network(text[None], Block.causal(jnp.zeros(1, jnp.int32), len(text))).hidden
    return network.logits(network.slots(hidden[:, length - 1], chosen[None]))[0]


def inverse_cdf(logits, z):
    mass = np.exp(np.float64(logits) - logits.max())
    return int((np.cumsum(mass / mass.sum()) > z).argmax())


def shaped(logits, generated, sampling):
    penalties = sampling.frequency_penalty * np.bincount(generated, minlength=len(logits))
    return (np.asarray(logits) - penalties) / sampling.temperature


def window_after(student, prompt, generated, tape, sampling):
    text = prompt + generated
    padded = np.pad(text, (0, 64 - len(text)))
    window = np.zeros(student.draft_tokens, int)
    for slot in range(len(window)):
        logits = np.asarray(slot_logits(student.network, padded, len(text), window[:-1]))[slot]
        window[slot] = inverse_cdf(shaped(logits, [*generated, *window[:slot]], sampling), tape[len(text) + slot])
    return window.tolist()


@slow
def test_alone_each_slot_samples_after_the_tokens_chosen_before_it():
    target = random_model()
    student = sequential_student(target, temperature=0.7)
    for penalty in (0.0, 0.5):
        sampling = Sampling(temperature=0.7, frequency_penalty=penalty)
        for prompt, tape, tokens, accepted in ragged(target, student, sampling, "none"):
            expected = []
            while len(expected) < len(tokens):
                expected += window_after(student, prompt, expected, tape, sampling)
            assert tokens == expected[:22]
            assert accepted == [3] * 6


@slow
def test_checked_it_gives_the_targets_inverse_cdf_and_a_copys_first_slot_is_always_accepted():
    target = random_model(vocab_size=3)
    student = sequential_student(target, k=3, seed=0)
    sampling = Sampling(temperature=0.8, frequency_penalty=0.3)
    seen = set()
    for prompt, tape, tokens, accepted in ragged(target, student, sampling, "auto"):
        logits = np.asarray(full_logits(target, np.pad(prompt + tokens, (0, 42 - len(prompt)))))
        for done, position in enumerate(range(len(prompt), len(prompt + tokens))):
            assert tokens[done] == inverse_cdf(shaped(logits[position - 1], tokens[:done], sampling), tape[position])
        done = 1
        for count in accepted[:-1]:
            draft = window_after(student, prompt, tokens[:done], tape, sampling)
            assert count == np.cumprod([a == b for a, b in zip(draft, tokens[done:], strict=False)]).sum()
            done += count + 1
            seen.add(count)
    assert seen == {1, 2, 3}


@slow
@exhaustive
def test_an_untrained_student_leaves_the_law_exact():
    target = random_model(vocab_size=6, num_hidden_layers=1)
    sampling = Sampling(temperature=0.8, top_k=4, frequency_penalty=0.3)
    report = check_lossless(sequential_student(target), target, sampling=sampling, samples=10_000)
    assert report.sampled_tokens_per_round > 1.05


@slow
@exhaustive
@pytest.mark.parametrize("verify", ["auto", "none"])
def test_a_mesh_gives_the_text_of_one_device(verify, monkeypatch):
    monkeypatch.setattr("jspec.checkpoints.layout.SMALLEST_SPLIT_LAYER_BYTES", 0)
    target = random_model(vocab_size=5)
    student = sequential_student(target, k=2)

    def generate(mesh):
        llm = fixed(target, student, verify=verify, mesh=mesh)
        results = llm.generate(random_prompts(3, 9, 70, vocab=5), max_new_tokens=12, temperature=1, seed=0)
        return [(result.tokens, result.stats.accepted) for result in results]

    assert generate({"data": 2, "tensor": 2, "context": 2}) == generate(None)


@slow
@exhaustive
def test_a_mesh_gives_the_gradients_of_one_device(monkeypatch):
    monkeypatch.setattr("jspec.checkpoints.layout.SMALLEST_SPLIT_LAYER_BYTES", 0)

    def gradients(mesh):
        trainer, batches, state = trainer_for("kforcing", mesh=mesh, architecture="sequential", batch_size=2)
        return jax.device_get(trainer.gradients(state, trainer.target, batches[0], np.int32(0), None))

    assert_close(gradients({"data": 2, "tensor": 2}), gradients(None), 1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "mixtral"])
def test_it_is_saved_as_version_2_and_opens(family, tmp_path):
    raw = TINY | {"model_type": family, "num_key_value_heads": 4}
    target = random_model(**raw)
    student = sequential_student(target, k=3)
    save(tmp_path, raw, student)
    assert json.loads((tmp_path / "config.json").read_text())["jspec_kforcing"]["version"] == 2
    loaded = jspec.load_drafter(tmp_path, target)
    assert loaded.network.config == student.network.config
    jax.tree.map(np.testing.assert_array_equal, to_tensors(loaded.network), to_tensors(student.network))


def test_the_papers_student_stays_at_version_1_and_lends_its_backbone(tmp_path):
    model = write_model(tmp_path / "model")
    target = jspec.load_model(model)
    causal = random_student(target, k=2)
    folder = save(tmp_path / "causal", TINY, causal)
    assert json.loads((folder / "config.json").read_text())["jspec_kforcing"]["version"] == 1

    recipe = Recipe("kforcing", architecture="sequential", init=str(folder), draft_tokens=3)
    [stage] = remaining_stages(tmp_path / "out", recipe)
    student = make_student(stage.start, Checkpoint(model), target, pack([], 8))
    assert student.teacher is None
    np.testing.assert_array_equal(student.values["lm_head.weight"], to_tensors(causal.network)["lm_head.weight"])


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no use for objective='inversion'"):
        remaining_stages(tmp_path, Recipe("kforcing", architecture="sequential", objective="inversion"))
    folder = save(tmp_path / "student", TINY, sequential_student(random_model(), k=2))
    with pytest.raises(ValueError, match="train it with architecture='sequential'"):
        remaining_stages(tmp_path, Recipe("kforcing", init=str(folder)))


@slow
def test_one_short_stage_recovers_a_joint_law(tmp_path, monkeypatch):
    monkeypatch.setattr(held_back, "decode", lambda *_: {"tokens_per_round": 1, "acceptance_by_position": []})
    folder = toy.write_teacher(tmp_path / "teacher", prompts=256)
    teacher = jspec.load_model(folder)
    out = toy.distil(folder, tmp_path / "student", architecture="sequential", steps=100)
    sampled = toy.sampled_law(teacher, jspec.load_drafter(out, teacher), 12_000)
    assert total_variation(toy.exact_law(teacher), sampled) < 0.1  # independent slots stay above 0.4
