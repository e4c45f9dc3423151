"""`prompt_logprobs`, `choice_probabilities` and `submit_all`, against passes that have no cache."""

import dataclasses
import threading
from functools import partial

import jax
import numpy as np
import pytest

import jspec
from jspec.decoding.endings import branches_of, ending_runs, logprob_of, tree_nodes
from jspec.decoding.scoring import ScoringRun
from jspec.text.prompts import PromptError
from tests.helpers import compilations, full_logits, perturbed, random_model, random_prompts
from tests.hybrids import hybrid

CONTEXT = 256
END = 1  # the chat model's end-of-text token
# More tokens than one tree holds, one choice that begins another, and one with no token.
CHOICES = ["yes", "yes, but", "no", "", "é", "it is hard to say", "perhaps not"]


@pytest.fixture(scope="module")
def llm(chat_model):
    return jspec.LLM(chat_model)


def log_softmax_after(model, tokens):
    """Row i is the distribution after token i."""
    logits = full_logits(model, np.pad(tokens, (0, CONTEXT - len(tokens))))
    return np.asarray(jax.nn.log_softmax(logits))[: len(tokens)]


def assert_scored(model, result, top):
    prompt = result.prompt_token_ids
    assert result.prompt_logprobs[0] is None
    assert result.prompt_top_logprobs[0] is None
    rows = log_softmax_after(model, prompt)[:-1]
    scored = zip(prompt[1:], rows, result.prompt_logprobs[1:], result.prompt_top_logprobs[1:], strict=True)
    for token, expected, logprob, likeliest in scored:
        assert logprob == pytest.approx(expected[token], abs=1e-4)
        np.testing.assert_allclose(list(likeliest.values()), -np.sort(-expected)[:top], atol=1e-4)
        np.testing.assert_allclose(list(likeliest.values()), expected[list(likeliest)], atol=1e-4)


def ending_logprob(model, text, ending, stop_tokens):
    rows = log_softmax_after(model, [*text, *ending])[len(text) - 1 :]
    return rows[np.arange(len(ending)), np.array(ending, int)].sum() + np.logaddexp.reduce(rows[-1, stop_tokens])


def assert_weighed(llm, text, found):
    endings = [llm.tokenizer.encode(choice, add_special_tokens=False) for choice in CHOICES]
    logprobs = np.array([ending_logprob(llm.target, text, ending, [END]) for ending in endings])
    assert list(found) == CHOICES
    assert sum(found.values()) == pytest.approx(1)
    np.testing.assert_allclose(np.log(list(found.values())), logprobs - np.logaddexp.reduce(logprobs), atol=2e-4)


def test_prompts_of_any_length_share_one_program_and_need_no_prefill(llm):
    llm.generate([5, 6], max_new_tokens=0, prompt_logprobs=1)
    prefilled = llm.usage.prefilled
    prompts = random_prompts(1, 2, 32, 33, 100, CONTEXT, vocab=258)
    with compilations() as compiled:
        results = llm.generate(prompts, max_new_tokens=0, prompt_logprobs=5, n=2, temperature=1)
    assert not compiled
    assert llm.usage.prefilled == prefilled
    assert [result.prompt_token_ids for result in results] == [prompt for prompt in prompts for _ in range(2)]
    for result in results:
        assert (result.tokens, result.finish_reason) == ([], "length")
        assert_scored(llm.target, result, 5)


def test_a_value_is_the_largest_exactly_where_its_token_is_the_greedy_one(llm):
    prompt = [7]
    for place in range(40):
        order = np.argsort(-log_softmax_after(llm.target, prompt)[-1])
        prompt.append(int(order[place % 2]))
    [result] = llm.generate(prompt, max_new_tokens=0, prompt_logprobs=1)
    pairs = zip(result.prompt_logprobs[1:], result.prompt_top_logprobs[1:], strict=True)
    assert [logprob == max(likeliest.values()) for logprob, likeliest in pairs] == [True, False] * 20


def test_new_weights_are_used_at_once(chat_model):
    llm = jspec.LLM(chat_model)
    new = perturbed(llm.target)
    llm.generate("Hi", max_new_tokens=0, prompt_logprobs=2)
    llm.update_weights(new)
    assert_scored(new, llm.generate("Hi", max_new_tokens=0, prompt_logprobs=2)[0], 2)


def test_submit_all_starts_all_or_none(llm):
    with pytest.raises(PromptError, match="prompt 1"):
        llm.submit_all([[1, 2], [999]])
    assert not llm.engine.busy
    requests = llm.submit_all([[1, 2], [3]], n=2, temperature=1, max_new_tokens=0)
    assert [request.result().prompt_token_ids for request in requests] == [[1, 2], [1, 2], [3], [3]]
    assert requests[0].result().prompt_logprobs is None


@pytest.mark.slow
def test_a_cached_prompt_is_scored_whole_and_a_stream_goes_on_between_prompts(llm, monkeypatch):
    [prompt] = random_prompts(150, vocab=258)
    options = {"max_new_tokens": 100, "ignore_eos": True}
    [alone] = llm.generate(prompt, **options)
    [result] = llm.generate(prompt, max_new_tokens=1, prompt_logprobs=1)
    assert result.stats.cached_tokens > 0
    assert result.tokens == alone.tokens[:1]
    assert_scored(llm.target, result, 1)

    [running] = llm.requests([prompt], options)
    lengths = []
    run_results = ScoringRun.results

    def watched(run, model):
        assert llm.engine._turns._owner == threading.get_ident(), "no step may run meanwhile"
        lengths.append(running.sequence.answer_length)
        return run_results(run, model)

    monkeypatch.setattr(ScoringRun, "results", watched)
    llm.engine.submit([running.sequence])
    scored = llm.submit_all(random_prompts(5, 6, 7, vocab=258), max_new_tokens=1, prompt_logprobs=1)
    assert lengths[0] < lengths[1] < lengths[2]
    assert running.result().tokens == alone.tokens
    for request in scored:
        assert_scored(llm.target, request.result(), 1)


def test_a_choice_is_weighed_with_its_end(llm):
    prompts = ["Well?", [9], random_prompts(70, vocab=258)[0]]
    texts = [result.prompt_token_ids for result in llm.generate(prompts, max_new_tokens=0)]
    for text, found in zip(texts, llm.choice_probabilities(prompts, [*CHOICES, "no"]), strict=True):
        assert_weighed(llm, text, found)


def test_a_result_is_weighed_after_its_thinking(llm):
    [empty] = llm.generate("Well?", max_new_tokens=0)
    thinking = llm.tokenizer.encode("<think>no, ü</think>\n", add_special_tokens=False)
    for answer in ("é", "yes, but", ""):
        tokens = [*thinking, *llm.tokenizer.encode(answer, add_special_tokens=False), END]
        result = dataclasses.replace(empty, tokens=tokens, finish_reason="stop")
        assert_weighed(llm, empty.prompt_token_ids + thinking, *llm.choice_probabilities(result, CHOICES))
    with pytest.raises(PromptError, match=r"prompt 1: .* enough max_new_tokens"):
        llm.choice_probabilities([result, dataclasses.replace(result, finish_reason="length")], CHOICES)


@pytest.mark.parametrize(
    ("prompt", "choices", "message"),
    [
        ("Hi", [], "one or more strings"),
        ("Hi", "yes", "one or more strings"),
        ("Hi", ["a" * 256], "256 tokens, over the limit of 255"),
        ([5] * 255, ["a", "no"], "'no' it has 257 tokens, over the limit of 256"),
    ],
)
def test_choices_that_cannot_be_weighed_are_refused(llm, prompt, choices, message):
    with pytest.raises(ValueError, match=message):
        llm.choice_probabilities(prompt, choices)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        (random_model, {"data": 2, "context": 2}),
        exhaustive(lambda: random_model(kernels="xla"), {"pipeline": 2, "tensor": 2}),
        exhaustive(hybrid, None),
        exhaustive(lambda: random_model(model_type="mistral", sliding_window=8), None),
    ],
    ids=["data-context", "pipeline-tensor", "recurrent", "window"],
)
def test_meshes_and_other_layers_give_the_same(model, mesh):
    model = model()
    llm = jspec.LLM(model, mesh=mesh)
    some = partial(random_prompts, vocab=model.config.vocab)
    texts = some(70, 1, 4)
    for result in llm.generate(texts, max_new_tokens=0, prompt_logprobs=3):
        assert_scored(model, result, 3)

    endings = [some(2, 20, 0, 15), some(3), some(1, 31)]
    found = {}
    for run in ending_runs(llm.target, texts, endings, [2, 3], None):
        found |= run.results(llm.target)
    for index, text in enumerate(texts):
        logprobs = [logprob_of(branch, found[index]) for branch in branches_of(endings[index], tree_nodes(endings))]
        expected = [ending_logprob(model, text, ending, [2, 3]) for ending in endings[index]]
        np.testing.assert_allclose(logprobs, expected, atol=5e-4)
