"""Pipeline parallelism, as the one program that every stage runs.

A pass by itself fills the pipeline and drains it, on GPipe's schedule (Huang et al., 2019). Rounds of many rows need
not drain it: see `decoding/staggered.py`.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jspec.parallel.mesh import Placement

Results = TypeVar("Results")
Part = TypeVar("Part")

MOST_PARTS_PER_STAGE = 8


class Turn(NamedTuple):
    """What a stage does in one tick. One without work runs all the same, as its collectives must."""

    number: Array  # of the micro-batch. Without work, that of the first or the last, whichever is nearer
    has_work: Array


def can_stagger(rows: int, placement: Placement) -> bool:
    """Whether a shard's rows should decode in one group for each stage.

    Each group reads the head and the drafter again. That pays once a pass over all rows is bound by arithmetic.
    """
    stages = placement.size("pipeline")
    return stages > 1 and rows % stages == 0 and rows >= placement.traits.micro_batch_tokens


def ticks_per_hop(parts: int, stages: int) -> int:
    """2 if a micro-batch spends a tick on its way, while both stages multiply others. Otherwise they wait for it.

    To hide the transfers doubles the bubble, so only a pass with the most parts does.
    """
    return 2 if parts >= MOST_PARTS_PER_STAGE * stages else 1


def ticks(parts: int, stages: int) -> int:
    """Of a pass. Each stage has work in `parts` of them."""
    return parts + (stages - 1) * ticks_per_hop(parts, stages)


def micro_batches(divisible: int, tokens: int, placement: Placement) -> int:
    """Returns the number of equal parts, a divisor of `divisible`, in which a pass is predicted to end soonest.

    Each part reads the stage's weights again, so no tick takes less time than `micro_batch_tokens` tokens do.
    """
    stages = placement.size("pipeline")

    def duration(parts: int) -> tuple[float, bool]:
        """In the time of one token on one stage. Transfers that are waited for only break a tie."""
        tick = max(tokens / parts, placement.traits.micro_batch_tokens)
        return ticks(parts, stages) * tick, ticks_per_hop(parts, stages) == 1

    most = min(divisible, MOST_PARTS_PER_STAGE * stages)
    return min((parts for parts in range(1, most + 1) if divisible % parts == 0), key=duration, default=1)


def run_pipeline(
    stage: Callable[[Array, Turn, Results], tuple[Array, Part]],
    keep: Callable[[Results, Turn, Part], Results],
    parts: int,
    nothing: Array,
    results: Results,
    placement: Placement,
) -> Results:
    """Feeds `parts` micro-batches through the stages. Until something arrives, a stage receives `nothing`.

    `stage(received, turn, results)` runs this device's layers on one micro-batch. It returns their output, and a
    part that `keep` then adds to the results. The first stage finds its own input, and ignores what it receives.
    """
    stages = placement.size("pipeline")
    hop = ticks_per_hop(parts, stages)

    def turn_at(now: Array) -> Turn:
        index = now - hop * placement.index("pipeline")
        return Turn(jnp.clip(index, 0, parts - 1), (index >= 0) & (index < parts))

    def work_then_send(now: Array, carry: tuple[Array, Results]) -> tuple[Array, Results]:
        received, results = carry
        turn = turn_at(now)
        output, part = stage(received, turn, results)
        return placement.shift(output, "pipeline"), keep(results, turn, part)

    def work_while_sending(now: Array, carry: tuple[Array, Array, Results]) -> tuple[Array, Array, Results]:
        last_output, received, results = carry
        arriving = placement.shift(last_output, "pipeline")
        turn = turn_at(now)
        output, part = stage(received, turn, results)
        # This keeps the transfer beside the layers. XLA would move it to the start of the next tick, and wait there.
        output, part, arriving = lax.optimization_barrier((output, part, arriving))
        return output, arriving, keep(results, turn, part)

    if hop == 1:
        return lax.fori_loop(0, ticks(parts, stages), work_then_send, (nothing, results))[-1]
    return lax.fori_loop(0, ticks(parts, stages), work_while_sending, (nothing, nothing, results))[-1]
