"""Rows are refilled, and memory follows the batch and not the prompts."""

import gc

import pytest

import jspec
from jspec.runtime import host_memory
from jspec.serving.jobs import Job
from tests.helpers import assert_greedy, compilations, random_model, random_prompts

PROMPTS = random_prompts(*[3, 40, 9] * 10)


@pytest.fixture(scope="module")
def target():
    return random_model(max_position_embeddings=1 << 20)


def test_refilling_keeps_the_order_compiles_nothing_and_forgets_finished_prompts(target):
    llm, limits = jspec.LLM(target, batch_size=2), [20, 2, 7] * 10
    llm.generate(PROMPTS[:2], max_new_tokens=2)
    with compilations() as events:
        results = llm.results(PROMPTS, max_new_tokens=limits)
        first = [next(results) for _ in range(15)]
        assert sum(isinstance(x, Job) and bool(x.tokens) for x in gc.get_objects()) <= 3
        everything = first + list(results)
    assert events == []
    assert [len(result.tokens) for result in everything] == limits
    for prompt, result in zip(PROMPTS, everything, strict=True):
        assert_greedy(target, prompt, result.tokens)


def test_the_default_batch_follows_the_free_memory(target, monkeypatch):
    llm, rows = jspec.LLM(target), []
    monkeypatch.setattr(llm.engine, "compile", lambda shape: rows.append(shape.rows))
    for megabytes in (4096, 16, 8):
        monkeypatch.setattr(host_memory, "free_bytes", lambda megabytes=megabytes: megabytes << 20)
        llm.warm_up(PROMPTS, max_new_tokens=4000)  # 1.1 MB a row
    assert rows == [16, 8, 4]


@pytest.mark.parametrize(
    ("batch_size", "tokens", "message"),
    [
        (
            30,
            4000,
            r"30 rows .* 4040 tokens takes 35\.\d MB .* 16\.8 MB is free: lower batch_size to 13, or max_",
        ),
        (None, 500_000, r"1 row of up to 500040 tokens takes 286\.\d MB .* lower max_new_tokens"),
    ],
)
def test_what_cannot_fit_is_refused_before_anything_is_compiled(target, batch_size, tokens, message, monkeypatch):
    llm = jspec.LLM(target, batch_size=batch_size)
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 16 << 20)
    with compilations() as events, pytest.raises(ValueError, match=message):
        llm.results(PROMPTS, max_new_tokens=tokens)
    assert events == []
