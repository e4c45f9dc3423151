"""The cost curve, learned from the rounds that really run.

It starts from a roofline. Each call of the loop then says what its rounds did, and took a known time: a sum of the
costs. A Kalman filter over their logarithms takes that in. Costs mostly move together, as the machine's speed drifts
and the context grows, and neighbouring sizes move alike.
"""

import contextlib
import math
import os
from collections import abc
from typing import NamedTuple

import jax
import numpy as np

from jspec.decoding.drafter import Drafter
from jspec.decoding.ladder import Ladder
from jspec.decoding.scheduler import FREE, Costs, Scheduler, Tally
from jspec.engine.inputs import Schedule
from jspec.engine.programs import Blueprint, SchedulerReport
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.parallel.mesh import Placement
from jspec.runtime import disk_cache
from pallas_kernels.matmul import Quantized

# Standard deviations, of logarithms.
UNKNOWN_SPEED, UNKNOWN_SHAPE, UNKNOWN_DRAFTER = 3.0, 0.25, 0.7
UNKNOWN_ARITHMETIC = 0.5  # its speed beside that of reading, which differs from one processor to the next
SPEED_DRIFT, SHAPE_DRIFT = 0.05, 0.02  # in one call, and the second as a share of what was unknown at first
NOISE = 0.06
SURPRISE = 3.0  # a slow call counts for no more deviations than this, since a busy machine stalls at random
CALL, DRAFTING, PASSES = 0, slice(1, 4), slice(4, None)


class Speeds(NamedTuple):
    """Round figures for a kind of device, each for a second."""

    bytes_read: float
    float_products: float  # of a weight with a token
    quantized_products: float

    @classmethod
    def of(cls, placement: Placement) -> "Speeds":
        if not placement.traits.is_host:
            return cls(1e12, 2e14, 2e14)
        # A recent processor's. A size that seems too cheap is tried and corrected, and one that seems too dear is not.
        cores = min(os.cpu_count() or 1, 8)
        return cls(18e9 * cores, 150e9 * cores, 280e9 * cores)


def roofline(target: Transformer, drafter: Drafter, ladder: Ladder) -> np.ndarray:
    """Seconds, by round figures for the kind of device: a call, the three costs of drafting, and each size of pass."""
    speeds = Speeds.of(target.placement)

    def seconds(model: Transformer | Drafter, tokens: int | np.ndarray) -> np.ndarray:
        """The longer of reading and multiplying, with a rounded corner."""
        arrays = [x for x in jax.tree.leaves(model) if hasattr(x, "dtype")]
        reading = sum(x.size * x.dtype.itemsize for x in arrays) / speeds.bytes_read
        multiplying = 0.0
        for weights in jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, Quantized)):
            if isinstance(weights, Quantized):
                multiplying += math.prod(weights.shape) / speeds.quantized_products
            elif hasattr(weights, "dtype"):
                multiplying += weights.size / speeds.float_products
        return np.asarray(1e-4 + np.hypot(reading, tokens * multiplying) / target.placement.mesh.size)

    level = seconds(drafter, ladder.group_rows)
    return np.array([5e-4, level / 4, level, level, *seconds(target, np.array(ladder.sizes))])


class CostCurve:
    def __init__(self, ladder: Ladder, depth: int, seconds: np.ndarray, warm_up: bool, key: str | None) -> None:
        """With a `key`, it goes on from what an earlier process stored. With `warm_up`, first times are not trusted."""
        self.ladder, self.depth, self.key = ladder, depth, key
        self._estimate = seconds
        distances = np.log(ladder.sizes)[:, None] - np.log(ladder.sizes)
        self.unknown = np.diag(np.full(len(seconds), UNKNOWN_DRAFTER**2))
        self.unknown[PASSES, PASSES] = UNKNOWN_SHAPE**2 * (np.exp(-(distances**2)) + 0.05 * (distances == 0))
        # Slower arithmetic raises each size by its share of arithmetic, so one size tells of those not yet tried.
        arithmetic = np.maximum(0, 1 - (seconds[PASSES][0] / seconds[PASSES]) ** 2)
        self.unknown[PASSES, PASSES] += UNKNOWN_ARITHMETIC**2 * np.outer(arithmetic, arithmetic)
        self.mean, self.covariance = np.log(seconds), self.unknown + UNKNOWN_SPEED**2
        # The first rounds are pinned to a depth and a size, one by one, so that drafting can be told from verifying.
        plain = ladder.plain
        sizes = () if ladder.elastic else range(plain + 1, len(ladder.sizes))
        self.survey = [(0, plain), (1, plain), (depth, plain), *((depth, size) for size in sizes)] * (1 + 2 * warm_up)
        self.untrusted = len(self.survey) // 3 * warm_up
        with contextlib.suppress(TypeError, ValueError):
            mean, covariance = (np.array(x, float) for x in key and disk_cache.load(key))  # type: ignore[union-attr]
            if (mean.shape, covariance.shape) == (self.mean.shape, self.covariance.shape):
                self.mean, self.covariance = mean, covariance + 0.1 * self.unknown + 1
                self.survey, self.untrusted = [], int(warm_up)

    @property
    def seconds(self) -> np.ndarray:
        return np.exp(self.mean)

    def costs(self) -> Costs:
        """The costs as they have been measured so far."""
        return self._in_plain_rounds(self.seconds)

    def estimated_costs(self) -> Costs:
        """The costs that it started from, which no clock has touched."""
        return self._in_plain_rounds(self._estimate)

    def _in_plain_rounds(self, seconds: np.ndarray) -> Costs:
        """In this unit a scheduler's averages survive a change of speed. More work never costs less."""
        seconds = seconds / seconds[PASSES][self.ladder.plain]
        (catch_up, first, further), passes = seconds[DRAFTING], seconds[PASSES]
        passes = np.maximum.accumulate(np.where(np.arange(len(passes)) < self.ladder.plain, passes.clip(0, 1), passes))
        drafts = [0, *first + further * np.arange(self.depth)]
        return Costs(*(np.asarray(x, np.float32) for x in (passes, drafts, catch_up)))

    def learn(self, tally: Tally, seconds: float) -> float:
        """Takes in one call of the loop. Returns the share of its time that went on drafting."""
        counts = np.concatenate([[1], *tally])
        if self.untrusted:
            self.untrusted -= 1
        else:
            self._correct(counts, math.log(seconds))
        return float((counts * self.seconds)[DRAFTING].sum() / (counts @ self.seconds))

    def _correct(self, counts: np.ndarray, observed: float) -> None:
        covariance, parts = self.covariance + SPEED_DRIFT**2 + SHAPE_DRIFT**2 * self.unknown, counts * self.seconds
        shares, error = parts / parts.sum(), observed - math.log(parts.sum())
        variance = shares @ covariance @ shares + NOISE**2
        gain, limit = covariance @ shares / variance, SURPRISE * math.sqrt(variance)
        self.mean += gain * min(error, limit)
        self.covariance = covariance - variance * np.outer(gain, gain)

    def store(self) -> None:
        if self.key and not self.survey:
            disk_cache.store(self.key, [self.mean.tolist(), self.covariance.tolist()])


class RoundKind(NamedTuple):
    """What a curve is for. The dearest row sets the cost: greedy, sampled, or sampled with a cut-off."""

    rows: int
    sampled: bool
    filtered: bool

    @classmethod
    def of(cls, sizes: Sizes, sequences: abc.Iterable[Sequence]) -> "RoundKind":
        needs = [sequence.needs for sequence in sequences]
        return cls(sizes.rows, any(need.sampling for need in needs), any(need.filters for need in needs))


class SchedulerKey(NamedTuple):
    kind: RoundKind
    repeatable: bool


class Turn(NamedTuple):
    """How one step of decoding is scheduled."""

    key: SchedulerKey
    curve: CostCurve
    schedule: Schedule
    is_survey: bool = False
    is_idle: bool = False  # no draft seems to pay
    is_probe: bool = False  # but it is time to try one


class Schedules:
    """A cost curve and a scheduler for each number of rows and kind of sampling, which outlast the calls."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.schedulers: dict[SchedulerKey, list[jax.Array]] = {}  # their leaves, on the devices
        self._blueprint = blueprint
        self._curves: dict[RoundKind, CostCurve] = {}
        self._latest: dict[SchedulerKey, SchedulerReport] = {}

    def curve(self, sizes: Sizes, kind: RoundKind) -> CostCurve:
        if kind not in self._curves:
            target, drafter = self._blueprint.target, self._blueprint.drafter
            placement = target.placement
            ladder = self._blueprint.ladder(sizes)
            weights = [(weight.shape, str(weight.dtype)) for weight in jax.tree.leaves((target, drafter))]
            what = kind, ladder, type(drafter).__name__, placement.mesh.shape, placement.backend, weights
            # Several processes must agree, whatever each has stored.
            name = f"costs on {placement.device.device_kind} of {what}" if jax.process_count() == 1 else None
            prior = hosts.agree(roofline(target, drafter, ladder).astype(np.float32)).astype(float)
            warm_up = not placement.traits.is_host
            self._curves[kind] = CostCurve(ladder, drafter.draft_steps, prior, warm_up, name)
        return self._curves[kind]

    def next_turn(self, sizes: Sizes, sequences: abc.Sequence[Sequence]) -> Turn:
        key = SchedulerKey(RoundKind.of(sizes, sequences), any(sequence.repeatable for sequence in sequences))
        curve = self.curve(sizes, key.kind)
        whole_drafts = any(sequence.whole_drafts for sequence in sequences)
        costs = curve.estimated_costs() if key.repeatable and not whole_drafts else curve.costs()
        if key not in self.schedulers:
            leaves = jax.tree.leaves(Scheduler.start(curve.ladder, costs))
            self.schedulers[key] = hosts.to_devices(leaves, self._blueprint.placement.sharding(()))
        if whole_drafts:
            return Turn(key, curve, Schedule(costs, (curve.depth, len(curve.ladder.sizes) - 1)))
        if curve.survey and not key.repeatable:
            return Turn(key, curve, Schedule(costs, curve.survey.pop(0)), is_survey=True)
        turn = Turn(key, curve, Schedule(costs, (FREE, FREE)))
        latest = self._latest.get(key)
        if latest is None or key.repeatable:  # when the host hears of the latest depends on the clock
            return turn
        return turn._replace(is_idle=latest.paying_depth == 0, is_probe=latest.depth > latest.paying_depth)

    def learn(self, turn: Turn, report: SchedulerReport, seconds: float | None) -> float:
        """Corrects the curve by the time that a step took, if given. Returns the share that went on drafting."""
        if not np.any(report.tally.passes):  # its rows had finished in the step before
            if turn.is_survey:
                turn.curve.survey.append(turn.schedule.pinned)
            return 0.0
        if not turn.is_survey:
            self._latest[turn.key] = report
        return 0.0 if seconds is None else turn.curve.learn(report.tally, seconds)

    def restart(self) -> None:
        """Forgets what the schedulers of repeatable sequences have learned, so that a call starts as it did before."""
        self.schedulers = {key: scheduler for key, scheduler in self.schedulers.items() if not key.repeatable}

    def store(self) -> None:
        for curve in self._curves.values():
            curve.store()
