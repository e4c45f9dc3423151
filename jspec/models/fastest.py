"""Finds the fastest form of a product on this CPU, by a short measurement that is kept."""

import math
import statistics
import timeit
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jspec import disk_cache
from jspec.models.forms import Form, Layout, multiply, to_form

FORMS: tuple[Form, ...] = ("rows", "columns", 16, 32, 64)
PROBE_BYTES = 128 << 20  # more than a processor's caches hold, as a model's weights are
TURNS = 15


def fastest_form(outputs: int, inputs: int, dtype: str, tokens: int) -> tuple[Form, bool]:
    """Also whether two tokens are faster than one in that form, as they are by up to 25 times before jax 0.12."""
    outputs = min(8192, -(-outputs // 64) * 64)
    tokens = min(max(2, tokens), 32)  # from there on every form is limited by arithmetic
    key = f"form {outputs}x{inputs} {dtype} {tokens}"
    form, pad = disk_cache.measured(key, lambda: _race(outputs, inputs, jnp.dtype(dtype), tokens))
    return form, pad


def _race(outputs: int, inputs: int, dtype: np.dtype, tokens: int) -> tuple[Form, bool]:
    """A heat for each form alone, then a final in turns, so that a machine whose speed drifts treats both alike."""
    count = min(32, math.ceil(PROBE_BYTES / (outputs * inputs * dtype.itemsize)))
    ones = partial(jnp.ones, dtype=dtype, device=jax.local_devices(backend="cpu")[0])
    passes = {form: jax.jit(partial(_one_pass, form=form)) for form in FORMS}

    def stopwatch(form: Form, tokens: int = tokens) -> Callable[[], float]:
        x, matrices = ones((tokens, inputs)), [to_form(ones((outputs, inputs)), Layout(form))[0] for _ in range(count)]
        passes[form](x, matrices).block_until_ready()
        return lambda: timeit.timeit(lambda: passes[form](x, matrices).block_until_ready(), number=1)

    def heat(form: Form) -> float:
        seconds = stopwatch(form)
        return min(seconds() for _ in range(3))

    def beats(new: Callable[[], float], old: Callable[[], float], turns: int) -> bool:
        return statistics.median(new() / old() for _ in range(turns)) < 1

    def final(holder: Form, challenger: Form) -> Form:
        return challenger if beats(stopwatch(challenger), stopwatch(holder), TURNS) else holder

    heats = {form: heat(form) for form in FORMS}
    form = reduce(final, [form for form in FORMS if heats[form] <= 1.5 * min(heats.values())])
    return form, beats(stopwatch(form, 2), stopwatch(form, 1), TURNS // 2)


def _one_pass(x: jax.Array, matrices: list[list[jax.Array]], form: Form) -> jax.Array:
    """Products that wait for one another inside a loop, as a model's do."""

    def step(_: int, x: jax.Array) -> jax.Array:
        for matrix in matrices:
            peak = multiply(x, matrix, form).max(-1, keepdims=True)
            x = jnp.broadcast_to(jnp.sign(peak), x.shape).astype(x.dtype)
        return x

    return lax.fori_loop(0, 2, step, x)
