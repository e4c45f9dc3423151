import pytest

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.methods import method_named
from jspec.result import acceptance
from jspec.trainer.batches import pack
from jspec.training.recipe import Recipe
from tests.helpers import compilations, random_model, random_prompts, write_model
from tests.training.setups import documents

ROWS = 8
PROMPTS = random_prompts(*[4] * 96)
TRAINING, HELD_OUT = PROMPTS[:64], PROMPTS[64:]
OPTIONS = {"max_new_tokens": 40}


def untrained(name, folder, out):
    method, base, rows = method_named(name), Checkpoint(folder), pack(documents(20, vocab=32), 24)
    student = method.student(Recipe(name, draft_tokens=2), base, jspec.load_model(folder), rows, 0.0)
    out.mkdir()
    method.write(out, student, student.values, base, {})
    return out


def tokens_per_round(results):
    return acceptance(results, 2)["tokens_per_round"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prefix", "settings"),
    [
        ("eagle3", "", {}),
        ("dspark", "ngram+", {"mesh": {"data": 2}}),
        ("vanilla", "", {"dtype": "bfloat16", "quantize": "int8", "drafter_quantize": "int8"}),
        pytest.param("eagle1", "", {}, marks=pytest.mark.exhaustive),
        pytest.param("dflash", "", {"mesh": {"tensor": 2}}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_drafter_follows_a_policy_that_has_moved_and_is_saved_as_it_is(name, prefix, settings, tmp_path):
    assert not any(prompt in TRAINING for prompt in HELD_OUT)
    settings = settings | {"draft_tokens": 2, "batch_size": ROWS}
    old, new = (write_model(tmp_path / f"policy{seed}", seed) for seed in range(2))
    llm = jspec.LLM(old, prefix + str(untrained(name, old, tmp_path / "drafter")), **settings)
    llm.update_weights(new)
    llm.warm_up(TRAINING, **OPTIONS)
    rollouts = llm.generate(TRAINING, **OPTIONS)
    before = llm.generate(HELD_OUT, **OPTIONS)
    first = llm.learn(rollouts, steps=3, learning_rate=5e-3)
    with compilations() as compiled:
        last = llm.learn(rollouts, steps=150, learning_rate=5e-3)
        after = llm.generate(HELD_OUT, **OPTIONS)
    assert not compiled
    assert (first.steps, last.steps) == (3, 150)
    assert last.loss < first.loss
    assert [result.tokens for result in after] == [result.tokens for result in before]
    assert tokens_per_round(after) > 1.15 * tokens_per_round(before)

    llm.save_drafter(tmp_path / "saved")
    loaded = jspec.LLM(new, prefix + str(tmp_path / "saved"), **settings).generate(HELD_OUT, **OPTIONS)
    assert tokens_per_round(loaded) == pytest.approx(tokens_per_round(after), abs=0.03 * ("quantize" in settings))
    assert llm.learn(rollouts, seconds=0).steps == 1


def test_what_cannot_learn_says_so(chat_model, tmp_path):
    llm = jspec.LLM(random_model(), "ngram", draft_tokens=2)
    with pytest.raises(ValueError, match="no network to train"):
        llm.learn([])
    with pytest.raises(ValueError, match="results of generate"):
        llm.learn(["text"])
    with pytest.raises(ValueError, match="leave out drafter_vocab"):
        jspec.LLM(chat_model, chat_model, drafter_vocab=64).save_drafter(tmp_path)
    with pytest.raises(ValueError, match="holds the target"):
        jspec.LLM(chat_model, chat_model).save_drafter(chat_model)
