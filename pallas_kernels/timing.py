"""The one way in which anything is timed: contenders take turns, so that a drifting machine treats them alike."""

import operator
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Name = TypeVar("Name")
Lap = TypeVar("Lap")
Stopwatch = Callable[[], float]


def take_turns(contenders: Mapping[Name, Iterable[Lap]]) -> dict[Name, tuple[Lap, ...]]:
    """Asks each for its next lap, in turn, until all have ended. A contender works only when it is asked."""
    turns = list(zip(*contenders.values(), strict=True))
    return dict(zip(contenders, zip(*turns, strict=True), strict=True))


def race(stopwatches: Mapping[Name, Stopwatch], turns: int = 5) -> dict[Name, float]:
    """The median of each one's laps."""
    laps = take_turns({name: map(operator.call, [lap] * turns) for name, lap in stopwatches.items()})
    return {name: statistics.median(seconds) for name, seconds in laps.items()}


def elapsed(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def stopwatch(function: Callable[..., Any], inputs: Mapping[str, Any], seconds: float = 0.02) -> Stopwatch:
    """The time of one call on the device, without Python's share: a lap is a compiled loop of about `seconds`."""
    # A GPU asks the host at each turn of a loop whose length it does not know.
    burst = 1 if jax.default_backend() == "cpu" else 32

    @jax.jit
    def repeat(inputs: Mapping[str, Any], calls: int) -> Any:
        def call(_: Any, last_two: Any) -> Any:
            tied, last = lax.optimization_barrier((inputs, last_two[0]))  # or the compiler would hoist the call
            return function(**tied), last

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(lambda: function(**inputs)))
        return lax.fori_loop(0, calls, lambda _, carry: lax.fori_loop(0, burst, call, carry), (zeros, zeros))

    def each(calls: int) -> float:
        return elapsed(lambda: jax.block_until_ready(repeat(inputs, calls))) / (calls * burst)

    each(1)
    calls = 1
    for _ in range(2):  # the first estimate is mostly the cost of calling
        calls = max(1, round(seconds / burst / each(calls)))
    return lambda: each(calls)
