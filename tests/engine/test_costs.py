"""The cost curve follows the rounds that run. The clock here is our own."""

import numpy as np
import pytest

import jspec
from jspec.decoding.ladder import Ladder
from jspec.decoding.scheduler import Tally
from jspec.engine import runner
from jspec.engine.costs import CostCurve, RoundKind
from jspec.methods.vanilla import Vanilla
from jspec.runtime import disk_cache
from pallas_kernels.native import library
from tests.helpers import assert_greedy, random_model
from tests.scheduling import priced

LADDER, DEPTH = Ladder(1, tuple(range(1, 9)), elastic=True), 7
PRIOR = np.array([1e-3, 1e-3, 5e-3, 5e-3, *np.linspace(0.1, 0.15, 8)])
# Ten times slower than the prior, with a pass that is free up to four tokens and steep from there.
TRUTH = np.array([1e-3, 1e-2, 0.1, 0.1, 1, 1, 1, 1, 1.3, 1.6, 1.9, 2.2])


def run(curve, truth, calls):
    random = np.random.default_rng(0)
    for _ in range(calls):
        rounds = random.integers(1, 4)
        depths = random.integers(0, DEPTH + 1, rounds)
        drafting = np.array([0, (depths > 0).sum(), np.maximum(depths - 1, 0).sum()])
        tally = Tally(drafting, np.bincount(random.integers(0, depths + 1), minlength=8))
        stalled = 5 if random.random() < 0.02 else 1
        curve.learn(tally, np.concatenate([[1], *tally]) @ truth * random.lognormal(0, 0.04) * stalled)
    return curve.costs()


def test_a_wrong_curve_is_corrected_and_follows_a_change():
    curve = CostCurve(LADDER, DEPTH, PRIOR, False, None)
    costs = run(curve, TRUTH, 400)
    np.testing.assert_allclose(costs.passes, TRUTH[4:], rtol=0.15)
    assert costs.drafts[-1] == pytest.approx(0.7, rel=0.2)
    busier = np.array([*TRUTH[:4], *np.linspace(2, 9, 8)])
    np.testing.assert_allclose(run(curve, busier, 600).passes, busier[4:] / 2, rtol=0.2)


@pytest.mark.slow
def test_what_was_learned_is_kept_and_a_damaged_record_is_not(monkeypatch, tmp_path):
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path))
    target = random_model()
    first = jspec.LLM(target, "ngram")
    assert_greedy(target, [1, 2, 3], first.generate([1, 2, 3], max_new_tokens=40)[0].tokens)
    sizes = first.engine.admission.sizes
    learned, stored = (
        llm.runner.schedules.curve(sizes, RoundKind.of(sizes, [])) for llm in (first, jspec.LLM(target, "ngram"))
    )
    assert stored.survey == []
    np.testing.assert_array_equal(stored.seconds, learned.seconds)
    disk_cache.store(learned.key, [[1], "x"])
    assert jspec.LLM(target, "ngram").runner.schedules.curve(sizes, RoundKind.of(sizes, [])).survey


@pytest.mark.slow
@pytest.mark.skipif(not library.installed(), reason="only the native kernels have that program")
def test_rounds_without_drafts_take_over_between_probes_and_change_no_token(monkeypatch):
    target, options = random_model(), {"max_new_tokens": 240, "temperature": 1.0, "seed": 0, "logprobs": True}
    llm = priced(jspec.LLM(target, Vanilla(random_model(1), draft_tokens=2)), token=0.9, level=0.1)
    llm.warm_up([1], **options)
    monkeypatch.setattr(runner, "WORTH_COMPILING_SECONDS", 0)
    monkeypatch.setattr("jspec.engine.pace.LONGEST_STEP_SECONDS", 0)
    programs, dispatch = [], llm.runner._dispatch_rounds
    monkeypatch.setattr(llm.runner, "_dispatch_rounds", lambda x, *rest: programs.append(x) or dispatch(x, *rest))
    [result], [expected] = (each.generate([1], **options) for each in (llm, jspec.LLM(target)))
    assert (result.tokens, result.logprobs) == (expected.tokens, expected.logprobs)
    general = [program is programs[0] for program in programs]
    assert sum(general) < len(general) / 4
    assert any(general[general.index(False) :])  # a probe
