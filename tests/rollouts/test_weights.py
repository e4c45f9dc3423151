import gc
import weakref

import jax
import jax.numpy as jnp
import pytest

import jspec
from tests.helpers import assert_greedy, compilations, random_model, random_prompts, read_checkpoint, write_model

PROMPTS = random_prompts(70, 9)


def tokens_of(llm):
    return [result.tokens for result in llm.generate(PROMPTS, max_new_tokens=12)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_model(tmp_path_factory.mktemp("model"), seed) for seed in range(2)]


@pytest.mark.parametrize(
    "settings", [{}, {"dtype": "bfloat16", "quantize": "int8"}, {"mesh": {"tensor": 4}}], ids=["plain", "int8", "split"]
)
def test_new_weights_in_any_form_give_the_tokens_of_a_fresh_llm_and_compile_nothing(folders, settings):
    expected = [tokens_of(jspec.LLM(folder, "ngram", draft_tokens=2, **settings)) for folder in folders]
    assert expected[0] != expected[1]
    llm = jspec.LLM(folders[0], "ngram", draft_tokens=2, **settings)
    forms = [
        (1, jspec.load_model(folders[1])),
        (0, read_checkpoint(folders[0])[1]),
        (1, jspec.load_model(folders[1], mesh={"tensor": 4, "pipeline": 2})),
        (0, jax.tree.map(jnp.asarray, read_checkpoint(folders[0])[1])),
        (1, folders[1]),
    ]
    assert tokens_of(llm) == expected[0]
    with compilations() as compiled:
        for which, weights in forms:
            llm.update_weights(weights)
            assert tokens_of(llm) == expected[which]  # the prompts are the same, so a stale prefix would show
    assert not compiled


def test_the_old_weights_are_freed_and_the_new_may_be_donated():
    llm, new = jspec.LLM(random_model(0)), random_model(1)
    tokens_of(llm)
    old = weakref.ref(jax.tree.leaves(llm.target)[0])
    llm.update_weights(new)
    for array in jax.tree.leaves(new):
        array.delete()
    gc.collect()
    assert old() is None
    assert_greedy(random_model(1), PROMPTS[0], tokens_of(llm)[0])


def test_a_request_under_way_goes_on_with_the_new_weights():
    llm = jspec.LLM(random_model(0))
    [request] = llm.requests([PROMPTS[1]], {"max_new_tokens": 40})
    llm.engine.submit([request.job])
    llm.engine.wait(lambda: len(request.job.tokens) > 1)
    before = list(request.job.tokens)
    llm.update_weights(random_model(1))
    tokens = request.result().tokens
    assert tokens[: len(before)] == before != tokens
    assert_greedy(random_model(1), PROMPTS[1] + before, tokens[len(before) :])


def test_wrong_weights_are_refused_and_change_nothing(folders):
    llm, tensors = jspec.LLM(folders[0]), read_checkpoint(folders[1])[1]
    expected = tokens_of(llm)
    for weights, cause in [
        ({name: x for name, x in tensors.items() if "up_proj" not in name}, "lacks layers.0.mlp.up_proj.weight"),
        (tensors | {"model.norm.weight": jnp.ones(3)}, r"norm.weight .* has shape \(3,\)"),
        (random_model(rope_theta=5.0), "another model, whose rotary differs"),
        ({"params": tensors}, "a flat mapping"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.update_weights(weights)
    assert tokens_of(llm) == expected
