"""The scheduler changes what is verified, and never what is said."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from jax.extend.core import jaxprs_in_params

import jspec
from jspec import Draft, Drafter, Sampling
from jspec.decoding import planning
from jspec.decoding.decode import decode_and_report
from jspec.decoding.ladder import Ladder
from jspec.decoding.scheduler import Costs, Scheduler
from jspec.methods.lookup_first import LookupFirst
from jspec.methods.ngram import NGram
from jspec.methods.vanilla import Vanilla
from jspec.models.weights import map_weights
from jspec.testing import check_law
from tests.fixtures import drafter_of, expected_of, target_of
from tests.helpers import Spy, assert_greedy, compilations, full_logits, perturbed, random_model, random_prompts
from tests.scheduling import curve, fixed, priced, verified
from tests.students import random_student
from tests.toy import DRAFT, TARGET, markov_law, markov_model

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
PROMPTS = random_prompts(1, 17, 40, 5, 9, 3, 22, 2, 6)


def many_runs(target, drafter, scheduler, verify, rows, runs, tokens=4):
    def run(key):
        arguments = np.zeros((rows, 1), int), np.ones(rows, int), key, Sampling(temperature=1.0), tokens, (), verify
        return decode_and_report(target, drafter, *arguments, scheduler=scheduler)[0]

    out = jax.lax.map(run, jax.random.split(jax.random.key(0), runs))
    return jax.tree.map(lambda x: np.concatenate(np.asarray(x)), out)


@slow
@pytest.mark.parametrize(
    ("verify", "lookup", "elastic"),
    [
        ("block", False, False),
        pytest.param("token", False, False, marks=exhaustive),
        pytest.param("block", True, True, marks=slow),
    ],
)
def test_the_law_holds_when_rows_compete_for_a_small_pass(verify, lookup, elastic, monkeypatch):
    monkeypatch.setattr("jspec.methods.lookup_first.GOOD_MATCH", 1)
    target, drafter = markov_model(TARGET), Vanilla(markov_model(DRAFT), draft_tokens=3)
    ladder = Ladder(4, (4, 9, 16), elastic)
    scheduler = Scheduler.start(ladder, Costs([1, 1.01, 9], [0, 0.01, 0.2, 0.4]))
    scheduler = scheduler.replace(profits=np.float32([0, 9, 0]))
    out = many_runs(target, LookupFirst.around(drafter) if lookup else drafter, scheduler, verify, 4, 10_000)
    check_law(out.tokens, markov_law(TARGET))
    first_rounds = out.accepted[:, 0].reshape(-1, 4)
    assert first_rounds.sum(1).max() == 5, "four rows share five places"
    assert first_rounds.max() >= 2


class Hindsight(Drafter):
    """Appendix A of the DSpark paper: the second proposal looks good only after the first symbol."""

    draft_tokens: int = struct.field(default=2, kw_only=True, pytree_node=False)

    def propose(self, target, memory, context, depth):
        tokens, logits = context.draw(jnp.zeros((1, 2, 2)), jnp.arange(2))
        confidences = jnp.stack([jnp.full(1, 0.8), jnp.where(tokens[:, 0] == 0, 0.9, 0)], axis=1)
        return Draft.chain(context.root, tokens, logits=logits, confidences=confidences), memory


def share_of_the_first_symbol(drafter, profits):
    scheduler = Scheduler.start(Ladder(1, (1, 2, 3), elastic=True), Costs(1 / np.array([1, 0.5, 0.45]), [0, 0, 0]))
    levels = scheduler.levels._replace(sums=np.float32([[1, 1], [0, 0], [0, 0]]))
    scheduler = scheduler.replace(levels=levels, profits=np.float32(profits))
    out = many_runs(markov_model(np.tile([0.7, 0.3], (2, 1))), drafter, scheduler, "token", 1, 10_000, tokens=2)
    return (out.tokens[:, 1] == 0).mean()


@slow
def test_the_papers_counterexample(monkeypatch):
    for profits in np.eye(3):
        assert share_of_the_first_symbol(Hindsight(), profits) == pytest.approx(0.7, abs=0.02)
    # A size chosen from the draft at hand gives the paper's biased figure.
    monkeypatch.setattr(planning, "faces_rejection", lambda *_: jnp.zeros(1, bool))
    traced_again = type("Unguarded", (Hindsight,), {})()
    assert share_of_the_first_symbol(traced_again, [1, 0, 0]) == pytest.approx(0.85, abs=0.02)


@slow
@pytest.mark.parametrize(
    ("sizing", "kernels", "rows"),
    [
        ({}, "auto", 8),
        *(pytest.param({"tree_nodes": 9, "tree_width": 3}, *x, marks=slow) for x in [("xla", 3), ("auto", 1)]),
    ],
    ids=["chain", "tree-rigid", "tree"],
)
def test_a_seed_gives_the_same_text_and_logprobs_whatever_the_schedule_and_the_batch(sizing, kernels, rows):
    target = random_model(model_type="mistral", sliding_window=8, kernels=kernels)
    options = {"max_new_tokens": [30, 2, 25, 30, 12, 30, 9, 4, 50], "temperature": [0, 0.7, 1.3] * 3, "seed": 3}
    options |= {"frequency_penalty": 0.2, "top_p": 0.9, "logprobs": True}
    plain = jspec.LLM(target).generate(PROMPTS, **options)
    schedules = set()
    llm = jspec.LLM(target, Vanilla(perturbed(target)), verify="coupled", batch_size=rows, **sizing)
    for token in (0.0, 0.1, 0.3, 9.0):
        results = priced(llm, token=token).generate(PROMPTS, **options)
        schedules.add(int(verified(results).sum()))
        for result, expected in zip(results, plain, strict=True):
            assert result.tokens == expected.tokens
            np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-4)
            assert all(np.less_equal(result.stats.accepted, result.stats.verified))
    assert len(schedules) >= 4


@slow
def test_faults_under_the_scheduler_at_batch_32():
    """A drafter with a shorter context and a wider table, rows that reach the context limit, and then NaN."""
    target, small = random_model(), random_model(1, vocab_size=48, max_position_embeddings=16)
    prompts = random_prompts(*[180] * 30, 252, 256)
    llm = priced(jspec.LLM(target, Vanilla(small), batch_size=32), token=0.5, level=0.1)
    results = llm.generate(prompts, max_new_tokens=99)
    assert [len(result.tokens) for result in results] == [76] * 30 + [4, 0]
    assert verified(results).mean() < 0.1
    with compilations() as events:
        llm.generate(prompts, max_new_tokens=3, temperature=0.7, top_p=0.9, seed=5)
    assert events == []

    broken = Vanilla(map_weights(lambda _, w: w[...] * jnp.nan, small))
    with pytest.warns(RuntimeWarning, match="drafter returned NaN"):
        again = priced(jspec.LLM(target, broken, batch_size=32)).generate(prompts, max_new_tokens=99)
    for prompt, result, other in zip(prompts, results, again, strict=True):
        assert_greedy(target, prompt, result.tokens)
        assert other.tokens == result.tokens


@slow
def test_rows_on_two_data_shards_each_follow_their_own_temperature():
    llm = jspec.LLM(markov_model(TARGET), Vanilla(markov_model(DRAFT), draft_tokens=2), mesh={"data": 2})
    scheduler = Scheduler.start(Ladder(600, (600, 1200)), Costs([1, 1], [0, 0, 0])).pin(2, 1)
    sampling = Sampling(temperature=np.tile([0, 0.7, 1.3], 400))
    run = partial(decode_and_report, llm.target, llm.drafter, np.zeros((1200, 1), int), np.ones(1200, int))
    tokens = np.concatenate(
        [run(jax.random.key(i), sampling, 4, (), "auto", None, scheduler)[0].tokens for i in range(30)]
    )
    assert (tokens[::3] == [1, 2, 1, 2]).all()
    for row, temperature in ((1, 0.7), (2, 1.3)):
        tempered = TARGET ** (1 / temperature)
        check_law(tokens[row::3], markov_law(tempered / tempered.sum(1, keepdims=True)))


@slow
def test_each_rigid_size_is_a_pass_over_that_many_tokens():
    def products(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                yield equation.outvars[0].aval.shape
            for inner in jaxprs_in_params(equation.params):
                yield from products(inner)

    target = random_model(kernels="xla")
    ladder = Ladder.of(8, 4, target.placement)
    scheduler = Scheduler.start(ladder, curve(ladder, 3))
    arguments = np.zeros((8, 5), int), np.full(8, 5), jax.random.key(0), Sampling(), 4, (), "auto"
    jaxpr = jax.make_jaxpr(partial(decode_and_report, target, NGram(), *arguments, scheduler=scheduler))().jaxpr
    assert ladder.sizes == (4, 8, 12, 20, 32)
    assert {shape[0] for shape in products(jaxpr) if shape[1:] == (48,)} == {*ladder.sizes, 8 * 5}


class Oracle(Drafter):
    """Knows each row's text, which its first token names. It is wrong before a position, and gives no confidences."""

    texts: jax.Array
    right_from: jax.Array

    def propose(self, target, memory, context, depth):
        which, positions = context.tokens[:, :1], context.lengths[:, None] + jnp.arange(self.draft_tokens)
        tokens = (self.texts[which, positions] + (positions < self.right_from[which])) % target.config.vocab
        return Draft.chain(context.root, tokens), memory


@pytest.fixture(scope="module", params=["auto", "xla"])
def oracle(request):
    target = random_model(kernels=request.param)
    texts = [[row, *r.tokens] for row, r in enumerate(jspec.LLM(target).generate([[0], [1], [2], [3]]))]

    def run(right_from, waiting=0, **prices):
        drafter = Oracle(jnp.array(texts), jnp.array(right_from), draft_tokens=3)
        llm = priced(jspec.LLM(target, drafter, batch_size=4), **prices)
        results = llm.generate([[0], [1], [2], [3]] + [[0]] * waiting, max_new_tokens=240)[:4]
        assert [result.tokens for result in results] == [text[1:241] for text in texts]
        return results, llm.runner.schedules.curve(llm.engine.admission.sizes, None).drafting

    return run


@slow
def test_a_useless_drafter_is_switched_off(oracle):
    results, drafting = oracle([999] * 4, token=0.3, level=0.1)
    assert verified(results).mean() < 0.1
    assert not any(result.stats.corrected[-1] for result in results)
    assert 0 < drafting < 0.02 * 240


@slow
def test_it_notices_when_drafting_pays_again(oracle):
    results, _ = oracle([80] * 4, token=0.3, level=0.1)
    assert sum(results[0].stats.verified[20:78]) == 0
    assert np.mean(results[0].stats.accepted[-10:]) > 2.5


@slow
def test_the_places_go_to_the_rows_that_use_them(oracle):
    results, _ = oracle([0, 999, 0, 999], waiting=1, token=0.6)
    good, bad = (np.mean(results[row].stats.verified[10:50]) for row in (0, 1))
    assert good > 1.5
    assert bad < 0.5


@slow
def test_the_last_batch_does_not_pay_for_rows_that_are_ahead(oracle):
    results, _ = oracle([0, 999, 0, 999], token=0.6)
    assert sum(results[0].stats.verified) < 15


@slow
def test_a_draft_model_stops_when_unsure_and_catches_up_after_sitting_out():
    target, prompt = random_model(), PROMPTS[1]
    small = perturbed(target, 0.5)
    llm = priced(jspec.LLM(target, Spy.on(Vanilla(small))), token=0.5, level=0.2)
    [result] = llm.generate(prompt, max_new_tokens=200)
    assert_greedy(target, prompt, result.tokens)
    assert np.diff([length for (length,), _ in Spy.seen]).max() > 16
    assert min(draft.valid.sum() for _, draft in Spy.seen) == 2
    for (length,), draft in Spy.seen:
        expected = full_logits(small, np.pad((prompt + result.tokens)[:length], (0, 256 - length)))[length - 1]
        np.testing.assert_allclose(draft.logits[0, 0], expected, atol=1e-4)


@slow
@pytest.mark.parametrize("name", ["eagle3", "dspark", "kforcing"])
def test_a_drafter_that_sat_out_proposes_what_it_would_have(name):
    if name == "kforcing":
        target, prompt = random_model(), PROMPTS[1]
        drafter = random_student(target)
    else:
        target, prompt, drafter = target_of(name), expected_of(name)["prompt"], drafter_of(name, draft_tokens=3)
    options = {"max_new_tokens": 90, "ignore_eos": True, "seed": 0}

    def first_proposals(**prices):
        llm = priced(jspec.LLM(target, Spy.on(drafter)), **prices)
        llm.generate(prompt, **options)
        return {length: (draft.tokens[0, 1], draft.confidences[0, 1]) for (length,), draft in Spy.seen}

    always, seldom = first_proposals(token=99, level=0), first_proposals(token=99, level=0.2)
    assert len(always) == 89
    assert 2 <= len(seldom) < 20
    np.testing.assert_allclose([always[length] for length in seldom], list(seldom.values()), atol=1e-4)


@slow
def test_a_seed_repeats_its_text_under_rejection_sampling():
    target = random_model()
    drafter, options = Vanilla(perturbed(target)), {"max_new_tokens": 20, "temperature": 1.0, "seed": 0}
    expected = fixed(target, drafter, verify="block").generate(PROMPTS[:2], **options)
    results = priced(jspec.LLM(target, drafter, verify="block"), token=9).generate(PROMPTS[:2], **options)
    assert [result.tokens for result in results] == [result.tokens for result in expected]
