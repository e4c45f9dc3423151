"""Decides when an `LLM` moves its experts, and to which places."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from rich.filesize import decimal

from jspec.engine.capacity import free_bytes
from jspec.models.arrangement import arranged, bytes_to_move, is_arranged, plan_of, planner_of
from jspec.models.config import TransformerConfig
from jspec.models.transformer import Transformer
from jspec.parallel.balance import Load, Plan

TOKENS_BETWEEN_REVIEWS = 32_768  # so many that chance hardly shows in their load, and that a move is short beside them
WORTHWHILE_GAIN = 1.1  # the ratio of two imbalances, from which experts move unasked


class Imbalance(NamedTuple):
    """The busiest device's tokens over the mean, for the load that the experts were placed by."""

    before: float
    after: float


class Proposal(NamedTuple):
    plan: Plan
    imbalance: Imbalance

    @property
    def gain(self) -> float:
        return self.imbalance.before / self.imbalance.after


class RecentLoad:
    """The engine's counts of each expert's tokens, in which all that came before a review counts half after it."""

    def __init__(self, config: TransformerConfig) -> None:
        self._config = config
        self._load = np.zeros((config.num_layers, config.layer.experts))
        self._reviewed: np.ndarray | int = 0  # the engine's total at that time

    def is_due(self, total: np.ndarray | int) -> bool:
        pairs_per_token = self._config.num_layers * self._config.layer.experts_per_token
        return bool(np.subtract(total, self._reviewed).sum() >= TOKENS_BETWEEN_REVIEWS * pairs_per_token)

    def review(self, total: np.ndarray | int) -> Load:
        self._load = self._load / 2 + np.subtract(total, self._reviewed)
        self._reviewed = total
        if not self._load.any():
            raise ValueError("no load has been measured yet: call generate first, or give rebalance_experts a load")
        return self._load


class Rebalancer:
    """The policy of one `LLM`, which makes the moves. `total` is always the engine's count of each expert's tokens."""

    def __init__(self, given: object, target: Transformer, automatic: bool) -> None:
        """`given` is the model as the caller gave it."""
        self._recent_load = RecentLoad(target.config)
        self._automatic = automatic and is_arranged(target)
        # Moving the experts of a model that the caller holds frees no memory.
        self._borrows_experts = isinstance(given, Transformer) and may_share_experts(given, target)

    @property
    def moves_unasked(self) -> bool:
        return self._automatic and not self._borrows_experts

    def note_seed(self) -> None:
        """Other places round a token's sum differently, and a seed must repeat its text."""
        self._automatic = False

    def note_own_experts(self) -> None:
        """The target's experts are now in arrays that the caller does not hold."""
        self._borrows_experts = False

    def proposal(self, target: Transformer, load: ArrayLike | None, total: np.ndarray | int) -> Proposal:
        """Returns the best places for this load, or without one for the recent load."""
        if not is_arranged(target):
            raise ValueError(
                "rebalance_experts moves experts between devices, but the mesh has no expert axis: "
                "give LLM a mixture of experts and a mesh such as {'expert': 4}"
            )
        if load is None:
            load = self._recent_load.review(total)
        return propose(target, checked_load(load, target.config))

    def due_plan(self, target: Transformer, total: np.ndarray | int) -> Plan | None:
        """Returns new places if a review is due, they gain enough, and the move fits beside the cache."""
        if not self._recent_load.is_due(total):
            return None
        proposal = propose(target, self._recent_load.review(total))
        if proposal.gain < WORTHWHILE_GAIN or not has_room_to_move(target):
            return None
        return proposal.plan

    def keeps_cache(self, target: Transformer) -> bool:
        """Whether a move leaves the cache's pool alone. It could not come back beside a second copy that stays."""
        return self._borrows_experts or has_room_to_move(target)


def checked_load(given: ArrayLike, config: TransformerConfig) -> Load:
    shape = config.num_layers, config.layer.experts
    advice = (
        f"give the tokens of each of {shape[1]} experts in each of {shape[0]} layers, as stats.expert_load has them"
    )
    try:
        load = np.asarray(given, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"load is no table of numbers: {advice}") from error
    if load.shape != shape:
        raise ValueError(f"load has the shape {load.shape}: {advice}")
    if not np.isfinite(load).all() or load.min() < 0 or not load.any():
        raise ValueError(f"load must be finite, not negative and not all zero: {advice}")
    return load


def propose(target: Transformer, load: Load) -> Proposal:
    planner = planner_of(target)
    old = plan_of(target)
    new = planner.improved(old, load)
    return Proposal(new, Imbalance(planner.imbalance(old, load), planner.imbalance(new, load)))


def may_share_experts(given: Transformer, target: Transformer) -> bool:
    """Whether an LLM's target has the experts' arrays of the model that it was given, or of its quantised copy."""
    if not is_arranged(target) or given.placement.mesh != target.placement.mesh:
        return False
    return planner_of(given) == planner_of(target)


def has_room_to_move(target: Transformer) -> bool:
    free = free_bytes(target.placement)
    return free is None or bytes_to_move(target) <= free


def moved_experts(target: Transformer, plan: Plan) -> Transformer:
    """Never in place: someone may hold the old model, and an interruption must leave a whole one."""
    if not has_room_to_move(target):
        raise ValueError(
            f"rebalance_experts holds the experts twice while they move, which takes {decimal(bytes_to_move(target))} "
            "more than a device has in use, and it lacks the room: give LLM the model's folder in place of a loaded "
            "model, use quantize, or use more devices"
        )
    return arranged(target, planner_of(target), plan)
