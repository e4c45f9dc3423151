"""Times functions on a device, without the cost of calling them from Python."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Stopwatch = Callable[[], float]


def stopwatch(function: Callable[..., Any], inputs: Mapping[str, Any], seconds: float = 0.02) -> Stopwatch:
    """Compiles a loop of calls. What it returns runs that for about `seconds`, and gives the time of one call."""

    @jax.jit
    def repeat(inputs: Mapping[str, Any], calls: int) -> Any:
        def call(_: Any, last: Any) -> Any:  # tied to the call before, so that the compiler cannot hoist it
            return function(**lax.optimization_barrier((inputs, last))[0])

        shapes = jax.eval_shape(lambda: function(**inputs))
        return lax.fori_loop(0, calls, call, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))

    def each(calls: int) -> float:
        began = time.perf_counter()
        jax.block_until_ready(repeat(inputs, calls))
        return (time.perf_counter() - began) / calls

    each(1)
    calls = max(1, round(seconds / each(max(1, round(seconds / each(1))))))
    return lambda: each(calls)


def race(stopwatches: Mapping[str, Stopwatch], turns: int = 5) -> dict[str, float]:
    """The median of each, in turns, so that a device whose speed drifts treats them alike."""
    laps = [{name: lap() for name, lap in stopwatches.items()} for _ in range(turns)]
    return {name: statistics.median(turn[name] for turn in laps) for name in stopwatches}
