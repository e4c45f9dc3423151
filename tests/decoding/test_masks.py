"""A GPU's round has masks where others branch. Here that round runs on the CPU, and says what theirs says."""

import jax
import numpy as np
import pytest

import jspec
from jspec import Sampling, decode
from jspec.decoding.drafter import CATCH_UP_WIDTH
from jspec.decoding.needs import GREEDY, Needs
from jspec.engine.programs import Programs
from jspec.methods.lookup_first import LookupFirst
from jspec.methods.vanilla import Vanilla
from jspec.parallel.mesh import Placement
from jspec.testing import check_law
from tests.fixtures import drafter_of, expected_of, target_of
from tests.helpers import Spy, assert_greedy, full_logits, perturbed, random_model, random_prompts
from tests.scheduling import fixed, priced, verified
from tests.students import random_student
from tests.toy import DRAFT, TARGET, markov_law, markov_model

PROMPTS = random_prompts(1, 17, 40, 5)
MIXED = {"temperature": [0, 0.7, 1.3, 1], "top_k": 9, "top_p": 0.9, "frequency_penalty": 0.2, "seed": 3}


class Masked(Placement):
    branching = False


def masked(model):
    return model.replace(placement=Masked(**vars(model.placement)))


def pair(name):
    if name in ("eagle3", "dspark"):
        return target_of(name), drafter_of(name, draft_tokens=3), [expected_of(name)["prompt"], [1, 2, 3]] * 2
    target = random_model()
    if name == "kforcing":
        return target, random_student(target), PROMPTS
    return target, Vanilla(perturbed(target)).resized(tree_nodes=9 if name == "tree" else None, draft_tokens=4), PROMPTS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("chain", {}),
        ("tree", MIXED),
        ("dspark", {}),
        ("kforcing", {"frequency_penalty": 0.2, "temperature": 1.0, "seed": 3}),
        *(pytest.param(name, MIXED, marks=pytest.mark.exhaustive) for name in ("chain", "eagle3", "dspark")),
    ],
)
def test_the_same_tokens_are_drafted_and_accepted(name, options):
    target, drafter, prompts = pair(name)
    options = options | {"max_new_tokens": [24, 2, 9, 24], "ignore_eos": True}
    expected, results = (fixed(model, drafter).generate(prompts, **options) for model in (target, masked(target)))
    assert [(r.tokens, r.stats.accepted) for r in results] == [(r.tokens, r.stats.accepted) for r in expected]
    assert any(any(r.stats.accepted) for r in results)


@pytest.mark.slow
def test_a_program_holds_only_what_its_rows_need_and_grows_for_a_newcomer():
    target = random_model()
    llm = priced(jspec.LLM(masked(target), LookupFirst.around(Vanilla(perturbed(target)))), token=0.02)
    [greedy] = llm.requests([PROMPTS[1]], {"max_new_tokens": 200})
    llm.engine.submit([greedy.sequence])
    while not greedy.sequence.accepted:
        llm.engine.step()
    assert llm.engine.admission.sizes.needs == GREEDY
    assert Programs(llm.runner.compiler.blueprint, llm.engine.admission.sizes).outline[0].draft.logits is None
    assert not greedy.done()
    results = llm.generate(PROMPTS, max_new_tokens=20, **MIXED)
    assert llm.engine.admission.sizes.needs == Needs(rejection=False)
    assert [r.tokens for r in results] == [
        r.tokens for r in jspec.LLM(target).generate(PROMPTS, max_new_tokens=20, **MIXED)
    ]
    assert verified(results).mean() > 1
    assert_greedy(target, PROMPTS[1], greedy.result().tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chain", "kforcing"])
def test_a_drafter_that_sits_out_never_falls_further_behind_than_one_pass_reads(name):
    target, drafter, _ = pair(name)

    def first_proposals(model, **prices):
        priced(jspec.LLM(model, Spy.on(drafter)), **prices).generate(PROMPTS[1], max_new_tokens=120, seed=0)
        return {length: (draft.tokens[0, 1], draft.confidences[0, 1]) for (length,), draft in Spy.seen}

    always, seldom = first_proposals(target, token=99, level=0), first_proposals(masked(target), token=99, level=0.9)
    assert np.diff(list(seldom)).max() in (CATCH_UP_WIDTH - 1, CATCH_UP_WIDTH)
    np.testing.assert_allclose([always[length] for length in seldom], list(seldom.values()), atol=1e-4)


@pytest.mark.slow
def test_a_drafters_nan_is_noticed_without_its_logits():
    target = masked(random_model())
    broken = jax.tree.map(lambda x: x * np.nan, target)
    with pytest.warns(RuntimeWarning, match="the drafter returned NaN"):
        [result] = fixed(target, Vanilla(broken)).generate(PROMPTS[1], max_new_tokens=8)
    assert result.tokens == full_logits(target, np.array(PROMPTS[1] + result.tokens)).argmax(-1)[16:-1].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("verify", "accepted"), [("auto", 1.13), ("coupled", 439 / 442)])
def test_the_law_holds_beside_greedy_rows(verify, accepted):
    rows, drafter = 40_000, Vanilla(masked(markov_model(DRAFT)), draft_tokens=2)
    given = np.zeros((rows, 1), int), np.ones(rows, int), jax.random.key(0), Sampling(np.sign(np.arange(rows) % 8))
    out = jax.tree.map(
        np.asarray, decode(masked(markov_model(TARGET)), drafter, *given, max_new_tokens=4, verify=verify)
    )
    sampled = np.arange(rows) % 8 > 0
    assert (out.tokens[~sampled] == [1, 2, 1, 2]).all()
    check_law(out.tokens[sampled], markov_law(TARGET))
    assert out.accepted[sampled & (out.tokens[:, 0] == 0), 0].mean() == pytest.approx(accepted, abs=0.03)
