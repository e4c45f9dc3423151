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
        began = time.perf_counter()
        jax.block_until_ready(repeat(inputs, calls))
        return (time.perf_counter() - began) / (calls * burst)

    each(1)
    calls = 1
    for _ in range(2):  # the first estimate is mostly the cost of calling
        calls = max(1, round(seconds / burst / each(calls)))
    return lambda: each(calls)


def race(stopwatches: Mapping[str, Stopwatch], turns: int = 5) -> dict[str, float]:
    """The median of each, in turns, so that a device whose speed drifts treats them alike."""
    laps = [{name: lap() for name, lap in stopwatches.items()} for _ in range(turns)]
    return {name: statistics.median(turn[name] for turn in laps) for name in stopwatches}
