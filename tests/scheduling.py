"""Made-up cost curves, so that what the scheduler does in a test depends on no clock."""

import functools

import numpy as np

import jspec
from jspec.decoding.scheduler import Costs
from jspec.engine.costs import CostCurve


def curve(ladder, depth, token=0.15, level=0.02):
    """A plain round takes 1, a draft token for every row `token`, and a level of drafting `level`."""
    added = np.array(ladder.sizes) / ladder.group_rows - 1
    return Costs(1 + added * np.where(added < 0, min(token, 0.9), token), level * np.arange(depth + 1))


class Priced(CostCurve):
    """Each call takes just the time that its prices say."""

    def __init__(self, ladder, depth, **prices):
        self.ladder, self.depth, self.key, self.survey = ladder, depth, None, []
        self.prices, self.drafting = curve(ladder, depth, **prices), 0.0

    def costs(self):
        return Costs(*(np.asarray(x, np.float32) for x in self.prices))

    def learn(self, tally, seconds):
        self.drafting += self.prices.drafts[1] * tally.drafting[1:].sum()
        return 0.0


def priced(llm, **prices):
    """Forgets what the scheduler has learned. The curve is an argument of the loop, so this compiles nothing."""
    assert llm.runner.limits.scheduled
    of_ladder = functools.cache(lambda ladder: Priced(ladder, llm.drafter.draft_steps, **prices))
    llm.runner.schedules.curve = lambda sizes, _: of_ladder(llm.runner.compiler.blueprint.ladder(sizes))
    llm.runner.schedules.schedulers.clear()
    return llm


def fixed(target, drafter=None, **settings):
    """Verifies whole drafts, of the drafter's own depth."""
    depth = drafter.draft_tokens if isinstance(drafter, jspec.Drafter) else 3
    return jspec.LLM(target, drafter, **{"draft_tokens": depth} | settings)


def verified(results):
    return np.concatenate([result.stats.verified for result in results])
