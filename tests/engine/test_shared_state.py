"""A drafter's shared state lasts, learns from every scored node, and keeps to its salt."""

import signal
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.benchmark.sweep import answers_to
from jspec.decoding.draft import Draft
from jspec.decoding.lessons import Expectations
from jspec.decoding.needs import ISOLATED, NO_SALT
from jspec.engine.inputs import prompts_of
from jspec.engine.sequence import Sequence
from jspec.engine.shared_states import SharedStates
from jspec.engine.sizes import Sizes
from jspec.methods.shared.saved_state import with_saved_state
from tests.engine.successors import Successors
from tests.helpers import assert_greedy, random_model

PROMPT = [1, 2, 3]


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def llm(model):
    return jspec.LLM(model, Successors(), draft_tokens=3)


def table_of(llm):
    with llm.engine.paused():
        return llm.runner.shared_state()


def accepted(llm, **options):
    [result] = llm.generate(PROMPT, max_new_tokens=24, **options)
    assert_greedy(llm.target, PROMPT, result.tokens)
    return result.stats.accepted


@pytest.mark.slow
def test_it_lasts_across_calls_and_new_weights_but_never_crosses_a_salt(llm, model):
    first = accepted(llm, cache_salt="a")
    llm.update_weights(model)
    assert sum(accepted(llm, cache_salt="a")) > sum(first)
    assert accepted(llm, cache_salt="b") == first
    assert accepted(llm) == first


@pytest.mark.slow
def test_it_learns_from_every_scored_node_and_is_told_each_token_once(llm):
    before = table_of(llm)
    [result] = llm.generate(list(range(30)) * 5, max_new_tokens=40)
    after, stats = table_of(llm), result.stats
    rounds = len(stats.accepted)
    assert sum(stats.verified) > sum(stats.accepted) > 0
    assert after.nodes - before.nodes == rounds + sum(stats.verified)
    assert after.accepted - before.accepted == rounds + sum(stats.accepted)
    assert after.tokens - before.tokens == 150 + 40


@pytest.mark.slow
def test_ctrl_c_keeps_it_and_an_error_starts_it_afresh(llm, monkeypatch):
    accepted(llm)
    taught = table_of(llm).nodes
    run = jax.stages.Compiled.__call__

    def after_a_step(mishap):
        def call(program, *arguments):
            results = run(program, *arguments)
            if len(arguments) > 1:
                mishap()
            return results

        return call

    with monkeypatch.context() as patch:
        patch.setattr(jax.stages.Compiled, "__call__", after_a_step(lambda: signal.raise_signal(signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            accepted(llm)
    assert table_of(llm).nodes >= taught > 0

    with monkeypatch.context() as patch:
        patch.setattr(jax.stages.Compiled, "__call__", after_a_step(lambda: 1 / 0))
        with pytest.raises(ZeroDivisionError):
            accepted(llm)
    accepted(llm)
    assert 0 < table_of(llm).nodes < taught


@pytest.mark.slow
def test_a_benchmark_does_not_draft_a_prompt_from_its_own_earlier_answer(llm, monkeypatch):
    monkeypatch.setattr(llm.runner.capacity, "batch_size", 1)
    _, second, third = answers_to(llm, [PROMPT] * 3, {"max_new_tokens": 24})
    assert second.stats.accepted == third.stats.accepted == accepted(llm, cache_salt="new")


@pytest.mark.slow
def test_a_seeded_call_starts_afresh_where_a_pass_rounds_by_its_size(llm, monkeypatch):
    monkeypatch.setattr("jspec.llm.rounds_by_size", lambda _: True)
    accepted(llm)
    taught = table_of(llm).nodes
    assert accepted(llm, seed=1) == accepted(llm, seed=1) != accepted(llm)
    assert table_of(llm).nodes > taught


@pytest.mark.slow
def test_a_saved_table_drafts_at_once_in_decode(llm, model, tmp_path):
    empty = accepted(llm, cache_salt="c")
    llm.save_drafter(tmp_path)
    assert not with_saved_state(Successors(), tmp_path, model).saved.salts.any()
    accepted(llm)
    llm.save_drafter(tmp_path)
    drafter = with_saved_state(Successors(), tmp_path, model)
    decoded = jspec.decode(model, drafter, np.array([PROMPT]), np.array([3]), jax.random.key(0), max_new_tokens=24)
    assert_greedy(model, PROMPT, decoded.tokens[0].tolist())
    assert decoded.rounds[0] < len(empty)


def digests(states, *sequences):
    states.restart()
    states.admit(sequences)
    return [sequence.salt_digest for sequence in sequences]


def test_a_salts_digest_is_secret_unless_the_call_must_repeat():
    def salted(**settings):
        return [Sequence([1], 9, salt=salt, **settings) for salt in (b"", b"a", b"b", b"a")]

    one, another = SharedStates(list), SharedStates(list)
    none, a, b, a_again = digests(one, *salted())
    assert none == NO_SALT
    assert a == a_again != b
    assert digests(another, *salted())[1] != a
    assert digests(one, *salted(starts_afresh=True)) == digests(another, *salted(starts_afresh=True))
    assert digests(one, *salted(whole_drafts=True)) == [ISOLATED] * 4


def test_private_salts_differ_within_a_seeded_call_and_repeat_in_the_next():
    def call(*numbers):
        return [Sequence([1], 9, salt=number.to_bytes(8), private=True, starts_afresh=True) for number in numbers]

    states = SharedStates(list)
    first = digests(states, *call(0, 1))
    assert len({*first, NO_SALT}) == 3
    assert digests(states, *call(2, 3)) == first


def test_salts_with_one_checksum_are_no_group():
    salts = [b"plumless", b"buckeroo", b"plumless"]
    assert len(set(map(zlib.crc32, salts))) == 1
    sequences = [Sequence([1, 2], 9, salt=salt) for salt in salts]
    group = prompts_of(Sizes(3, 16, 1, recalls=4), sequences).context.group
    assert np.argwhere(group.siblings()).tolist() == [[0, 2], [2, 0]]


def test_a_nodes_ending_runs_through_its_ancestors_into_the_text():
    context = prompts_of(Sizes(1, 8, 1), [Sequence([7, 8], 8)]).context
    draft = Draft.tree(jnp.array([8]), jnp.array([[1, 2, 3]]), jnp.array([[0, 0, 2]]), depth=2)
    expected = Expectations(context, draft, np.zeros(4, int), np.arange(4), *[None] * 5)
    endings = jax.jit(Expectations.endings, static_argnums=1)(expected, 4)
    assert endings.tolist() == [[-1, -1, 7, 8], [-1, 7, 8, 1], [-1, 7, 8, 2], [7, 8, 2, 3]]
