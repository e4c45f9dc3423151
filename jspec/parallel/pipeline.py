"""Pipeline parallelism: GPipe's schedule (Huang et al., 2019), as the one program that every stage runs."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jspec.parallel.mesh import Placement

Carry = TypeVar("Carry")


def schedule(tick: Any, stage: Any, micro_batches: int) -> tuple[Any, Any]:
    """The micro-batch that a stage holds at a tick, and whether that is real work."""
    index = tick - stage
    return jnp.clip(index, 0, micro_batches - 1), (index >= 0) & (index < micro_batches)


def micro_batches(divisible: int, tokens: int, placement: Placement) -> int:
    """How many equal parts to cut a pass into, which must divide `divisible`.

    Each part reads the stage's weights again. So parts only pay while they are large enough to be bound by arithmetic.
    """
    most = max(1, min(tokens // placement.traits.micro_batch_tokens, 4 * placement.size("pipeline")))
    return max(count for count in range(1, most + 1) if divisible % count == 0)


def run_pipeline(
    stage: Callable[[Array, ArrayLike, Carry], tuple[Array, Carry]], inputs: Array, results: Carry, placement: Placement
) -> Carry:
    """Feeds `inputs[0]`, `inputs[1]`, ... through the stages.

    `stage(x, index, results)` runs this device's layers on one micro-batch. It returns their output, and `results`
    with whatever it wants to keep. An idle stage runs too, as its collectives must, and what it keeps is dropped.
    """
    here = placement.index("pipeline")

    def tick(now: Array, carry: tuple[Array, Carry]) -> tuple[Array, Carry]:
        received, results = carry
        index, busy = schedule(now, here, len(inputs))
        output, updated = stage(jnp.where(here == 0, inputs[index], received), index, results)
        return placement.shift(output, "pipeline"), jax.tree.map(lambda a, b: jnp.where(busy, a, b), updated, results)

    return lax.fori_loop(0, len(inputs) + placement.size("pipeline") - 1, tick, (inputs[0], results))[1]
