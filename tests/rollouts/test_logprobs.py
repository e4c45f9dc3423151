import jax
import numpy as np
import pytest

import jspec
from jspec.methods.vanilla import Vanilla
from tests.helpers import full_logits, perturbed, random_model, random_prompts

PROMPTS = random_prompts(3, 9, 5)


def logits_of(model, result):
    tokens = np.array([*result.prompt_token_ids, *result.tokens])
    return np.array(full_logits(model, np.pad(tokens, (0, 64 - len(tokens)))))[-len(result.tokens) + len(tokens) - 1 :]


def log_softmax(x):
    return x - np.logaddexp.reduce(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "settings"),
    [("auto", {"draft_tokens": 3, "verify": "block"}), ("auto", {}), ("xla", {"draft_tokens": 2, "tree_nodes": 6})],
    ids=["rejection", "scheduled", "tree"],
)
def test_logprobs_are_of_the_distribution_that_was_sampled_or_of_the_plain_one(kernels, settings):
    model = random_model(kernels=kernels)
    llm = jspec.LLM(model, Vanilla(perturbed(model)), **settings)
    options = {"max_new_tokens": 20, "temperature": 0.7, "top_k": 3, "presence_penalty": 0.5, "top_logprobs": 4}
    requests = [llm.submit(p, logprobs=kind, seed=0, **options) for p in PROMPTS for kind in ("sampled", True)]
    for number, result in enumerate(request.result() for request in requests):
        assert result.prompt_token_ids == PROMPTS[number // 2]
        for step, (token, logits) in enumerate(zip(result.tokens, logits_of(model, result), strict=False)):
            if number % 2 == 0:
                logits[list(set(result.tokens[:step]))] -= 0.5
                logits = np.where(logits >= np.sort(logits)[-3], logits / 0.7, -np.inf)
            expected, top = log_softmax(logits), result.top_logprobs[step]
            assert result.logprobs[step] == pytest.approx(expected[token], abs=1e-4)
            assert list(top) == np.argsort(-expected)[: 4 if number % 2 else 3].tolist()
            assert list(top.values()) == pytest.approx(expected[list(top)], abs=1e-4)


@pytest.mark.slow
def test_scores_match_sampling_and_the_pass_that_a_trainer_differentiates():
    llm = jspec.LLM(model := random_model())
    results = llm.generate(PROMPTS, max_new_tokens=[4, 40, 9], temperature=0.8, logprobs="sampled")
    scores = llm.score(PROMPTS, [result.tokens for result in results], temperature=0.8)
    for prompt, result, own in zip(PROMPTS, results, scores, strict=True):
        tokens = np.array([(prompt + result.tokens + [0] * 50)[:50]])
        trainers = jspec.token_logprobs(model, tokens, 0.8)[0, len(prompt) - 1 :][: len(own)]
        np.testing.assert_allclose(own, result.logprobs, atol=1e-4)
        np.testing.assert_allclose(trainers, result.logprobs, atol=1e-4)
    total = lambda model: jspec.token_logprobs(model, tokens).sum()  # noqa: E731
    better = jax.tree.map(lambda w, g: w + 1e-3 * g, model, jax.grad(total)(model))
    assert total(better) > total(model)


def test_score_takes_text_and_names_a_mistake(chat_model):
    llm = jspec.LLM(chat_model)
    yes, nothing, ids = llm.score("Hi", ["yes", "", llm.tokenizer.encode("yes", add_special_tokens=False)])
    assert (len(yes), nothing, ids) == (3, [], yes)
    with pytest.raises(ValueError, match="2 prompts for 3 completions"):
        llm.score(["a", "b"], ["a", "b", "c"])
    with pytest.raises(ValueError, match="prompt 1: a completion's token=258"):
        llm.score("a", [[1], [258]])
    with pytest.raises(ValueError, match="over the limit of 256"):
        llm.score("a", "b" * 300)
