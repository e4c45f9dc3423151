"""Rows are refilled, and memory follows the batch and not the prompts."""

import gc

import pytest

import jspec
from jspec.engine.sequence import Sequence, demand_of
from jspec.runtime import host_memory
from pallas_kernels.native import library
from tests.helpers import assert_greedy, compilations, random_model, random_prompts

PROMPTS = random_prompts(*[3, 40, 9] * 10)


@pytest.fixture(scope="module")
def target():
    return random_model(max_position_embeddings=1 << 20)


def answers_held():
    return sum(isinstance(x, Sequence) and x.answer_length > 0 for x in gc.get_objects())


@pytest.mark.slow
def test_refilling_keeps_the_order_compiles_nothing_and_forgets_finished_prompts(target):
    llm, limits = jspec.LLM(target, batch_size=2), [20, 2, 7] * 10
    llm.generate(PROMPTS[:2], max_new_tokens=2)
    gc.collect()
    before = answers_held()
    with compilations() as events:
        results = llm.results(PROMPTS, max_new_tokens=limits)
        first = [next(results) for _ in range(15)]
        assert answers_held() - before <= 3
        everything = first + list(results)
    assert events == []
    assert [len(result.tokens) for result in everything] == limits
    for prompt, result in zip(PROMPTS, everything, strict=True):
        assert_greedy(target, prompt, result.tokens)


def test_a_short_call_does_not_wait_for_all_of_a_long_one(target):
    llm = jspec.LLM(target, batch_size=2)
    next(many := llm.results(PROMPTS, max_new_tokens=7))
    assert_greedy(target, [1], llm.generate([1], max_new_tokens=7)[0].tokens)
    assert (llm.engine.admission.sizes.rows, len(llm.engine.sequences) > 20) == (2, True)
    assert len(list(many)) == 29


def test_the_default_batch_and_pool_follow_the_memory(monkeypatch):
    target, chosen = random_model(vocab_size=3 << 13, max_position_embeddings=8192), []  # 0.4 MB a row, 256 B a token
    for megabytes in (4096, 12, 6):
        for name in ("free_bytes", "total_bytes"):
            monkeypatch.setattr(host_memory, name, lambda megabytes=megabytes: megabytes << 20)
        llm = jspec.LLM(target)
        sizes = llm.runner.sizes_for(demand_of(llm._sequences(PROMPTS, {})), len(PROMPTS))
        chosen.append((sizes.rows, (sizes.paging.pages[0] - 2) * sizes.paging.page))
    assert chosen == [(16, 16 * 8192 if library.installed() else 8192), (8, 4096), (4, 512)]


@pytest.mark.parametrize(
    ("settings", "tokens", "message"),
    [
        ({"batch_size": 600}, 4000, r"600 rows takes 2\d\.\d MB .* 15\.7 MB is free: lower batch_size to 4\d\d"),
        ({}, 500_000, r"500040 tokens takes 128\.\d MB .* lower max_new_tokens"),
        ({"cache_tokens": 100_000}, 9, r"100000 tokens takes 25\.\d MB .* lower cache_tokens"),
        ({"cache_tokens": 100}, 61, "may take 101 tokens, over cache_tokens=100"),
    ],
)
def test_what_cannot_fit_is_refused_before_anything_is_compiled(target, settings, tokens, message, monkeypatch):
    llm = jspec.LLM(target, **settings)
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 16 << 20)
    with compilations() as events, pytest.raises(ValueError, match=message):
        llm.results(PROMPTS * 20, max_new_tokens=tokens)
    assert events == []
