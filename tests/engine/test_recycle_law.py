"""`recycle` changes no token and no law, whatever its table has learned, and its table is updated in place."""

import re

import jax
import numpy as np
import pytest

import jspec
from jspec import Sampling, testing
from jspec.benchmark.hlo import Program
from jspec.result import acceptance
from tests.engine.test_structured import REGEX, constrained_law
from tests.helpers import assert_greedy

pytestmark = pytest.mark.slow
PROMPT = [5, 6]


@pytest.fixture(scope="module")
def llm(chat_model):
    return jspec.LLM(chat_model, "recycle", draft_tokens=3, tree_nodes=6, batch_size=64)


def test_greedy_and_seeded_tokens_do_not_follow_the_table(llm):
    for result in llm.generate([PROMPT] * 65, max_new_tokens=30, ignore_eos=True)[
        ::64
    ]:  # the last comes after the rest
        assert_greedy(llm.target, PROMPT, result.tokens)
    options = {"max_new_tokens": 30, "ignore_eos": True, "temperature": 1.0, "top_k": 3, "seed": 7}
    first, again = (llm.generate(PROMPT, n=9, cache_salt="own", **options) for _ in range(2))
    assert [result.tokens for result in first] == [result.tokens for result in again]
    assert acceptance(again, 3)["tokens_per_round"] > acceptance(first, 3)["tokens_per_round"]


def test_samples_follow_the_targets_law(llm):
    results = llm.generate(PROMPT, n=1500, max_new_tokens=4, ignore_eos=True, temperature=1.0, top_k=3)
    law = testing.next_token_law(llm.target, PROMPT, Sampling(temperature=1.0, top_k=3), 4)
    testing.check_law(np.array([result.tokens for result in results]), law)
    assert acceptance(results, 3)["tokens_per_round"] > 1


@pytest.mark.exhaustive
def test_constrained_samples_follow_the_masked_law(llm):
    results = llm.generate(PROMPT, n=1000, temperature=1.0, regex=REGEX)
    assert all(re.fullmatch(REGEX, result.text) for result in results)
    testing.check_law(np.array([(result.tokens + [1] * 5)[:5] for result in results]), constrained_law(llm, PROMPT))
    assert acceptance(results, 3)["tokens_per_round"] > 1


@pytest.mark.exhaustive
def test_the_law_holds_in_decode_and_when_a_scheduler_cuts_the_tree():
    target = testing.tiny_model()
    drafter = jspec.load_drafter("recycle", target, tree_nodes=6, draft_tokens=3)
    report = testing.check_lossless(drafter, target, samples=4000)
    assert min(report.greedy_tokens_per_round, report.sampled_tokens_per_round) > 1


@pytest.mark.parametrize("scheduled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_no_program_copies_the_table(llm, scheduled):
    if scheduled:
        llm = jspec.LLM(llm.target, "recycle")
    llm.warm_up([PROMPT] * 9, max_new_tokens=2)
    compiler = llm.runner.compiler
    state = jax.eval_shape(llm.drafter.start_shared, llm.target)
    shapes = {shape for leaf in jax.tree.leaves(state) for shape in (leaf.shape, (1, *leaf.shape))}
    sizes = compiler.ready()[-1]
    for program in compiler.start(sizes).result():
        instructions = Program(program.as_text())._instructions()
        copies = [x for x in instructions if x.opcode == "copy" and x.shapes[0][1] in shapes]
        assert copies == []
