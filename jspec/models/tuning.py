"""Prepares a network for inference: each matrix takes the form that a short, cached measurement finds fastest."""

import math
import statistics
import timeit
from collections.abc import Callable
from functools import partial, reduce
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jspec import disk_cache
from jspec.models.attention import Attention
from jspec.models.layers import MLP
from jspec.models.linear import Folded, Linear, Precise, Table
from jspec.models.packed import PIECE_ELEMENTS, Form, PackedLinear, multiply, pack
from jspec.models.transformer import Transformer
from jspec.models.weights import Net

FORMS: tuple[Form, ...] = ("rows", "columns", 16, 32, 64)
PROBE_BYTES = 128 << 20  # more than a processor's caches hold, as a model's weights are
SMALL_BYTES = 16 << 20  # a network below this runs from those caches, and no form matters
TURNS = 15
ROTATED_CHANNELS = 64
SAME_INPUT: dict[type, tuple[str, ...]] = {Attention: ("q_proj", "k_proj", "v_proj"), MLP: ("gate_proj", "up_proj")}

# Several `LLM`s over one loaded model share its packed copies.
_COPIES: WeakKeyDictionary[Any, dict[tuple[Form, int], Any]] = WeakKeyDictionary()


def tune(network: Net, *, tokens: int, int8: bool = False, rotate: bool = True, consume: bool = False) -> Net:
    """Tunes for passes of `tokens` tokens. `consume` frees each original as it goes, so memory never holds both.

    `rotate` makes int8 more exact and a little slower.
    """
    matrices = [node.weight for node in jax.tree.leaves(network, is_leaf=_multiplied) if _multiplied(node)]
    form: Form = "rows"
    # Several processes could measure different forms, and they must all hold the same.
    if (
        network.placement.device.platform == "cpu"
        and jax.process_count() == 1
        and sum(m.nbytes for m in matrices) > SMALL_BYTES
    ):
        typical = sorted(matrices, key=lambda m: (m.size, m.shape))[len(matrices) * 3 // 4]
        outputs, inputs = typical.shape
        form = fastest_form(outputs, inputs, "int8" if int8 else typical.dtype.name, tokens)
    elif not int8:
        return network
    channels = (ROTATED_CHANNELS if rotate else 1) if int8 else 0
    if consume:
        return _pack(network, form, channels, consume)
    copies = _COPIES.setdefault(network, {})
    if (form, channels) not in copies:
        copies[form, channels] = _pack(network, form, channels, consume)
    return copies[form, channels]


def _multiplied(node: object) -> bool:
    return isinstance(node, Linear) and not isinstance(node, Table | Precise | PackedLinear | Folded)


def _pack(network: Net, form: Form, channels: int, consume: bool) -> Net:
    def packed(*linears: Linear) -> Linear:
        originals = [linear.weight[...] for linear in linears]
        outputs = sum(network.sharding(x.weight).shard_shape(x.weight.shape)[0] for x in linears)
        fitting = "rows" if isinstance(form, int) and outputs % form else form
        result = jax.block_until_ready(PackedLinear(linears[0], fitting, channels, network.placement, linears[1:]))
        for original in originals:
            if consume and result.pieces[0][...] is not original:
                original.delete()
        return result

    def fold(module: Any) -> Any:
        names = SAME_INPUT.get(type(module), ())
        linears = [getattr(module, name) for name in names]
        if not linears or not all(map(_multiplied, linears)) or sum(x.weight.size for x in linears) > PIECE_ELEMENTS:
            return module
        return module.replace(**dict(zip(names, [packed(*linears), *map(Folded, linears[1:])], strict=True)))

    # A small product costs little more than starting it. Other networks also use their keys' matrices alone.
    if isinstance(network, Transformer) and network.placement.mesh.size == 1:
        network = jax.tree.map(fold, network, is_leaf=lambda node: type(node) in SAME_INPUT)
    return jax.tree.map(lambda node: packed(node) if _multiplied(node) else node, network, is_leaf=_multiplied)


def fastest_form(outputs: int, inputs: int, dtype: str, tokens: int) -> Form:
    outputs = min(8192, -(-outputs // 64) * 64)
    tokens = min(tokens, 32)  # from here on every form is limited by arithmetic
    key = f"form {outputs}x{inputs} {dtype} {tokens}"
    return disk_cache.measured(key, lambda: _race(outputs, inputs, jnp.dtype(dtype), tokens))


def _race(outputs: int, inputs: int, dtype: np.dtype, tokens: int) -> Form:
    """A heat for each form alone, then a final in turns, so that a machine whose speed drifts treats both alike."""
    count = min(32, math.ceil(PROBE_BYTES / (outputs * inputs * dtype.itemsize)))
    x = jnp.ones((tokens, inputs), dtype, device=jax.local_devices(backend="cpu")[0])
    passes = {form: jax.jit(partial(_one_pass, form=form)) for form in FORMS}

    def stopwatch(form: Form) -> Callable[[], float]:
        matrices = [pack(jnp.ones((outputs, inputs), dtype, device=x.device), form)[0] for _ in range(count)]
        passes[form](x, matrices).block_until_ready()
        return lambda: timeit.timeit(lambda: passes[form](x, matrices).block_until_ready(), number=1)

    def heat(form: Form) -> float:
        seconds = stopwatch(form)
        return min(seconds() for _ in range(3))

    def final(holder: Form, challenger: Form) -> Form:
        old, new = stopwatch(holder), stopwatch(challenger)
        return challenger if statistics.median(new() / old() for _ in range(TURNS)) < 1 else holder

    heats = {form: heat(form) for form in FORMS}
    return reduce(final, [form for form in FORMS if heats[form] <= 1.5 * min(heats.values())])


def _one_pass(x: jax.Array, matrices: list[list[jax.Array]], form: Form) -> jax.Array:
    """Products that wait for one another inside a loop, as a model's do."""

    def step(_: int, x: jax.Array) -> jax.Array:
        for matrix in matrices:
            peak = multiply(x, matrix, form).max(-1, keepdims=True)
            x = jnp.broadcast_to(jnp.sign(peak), x.shape).astype(x.dtype)
        return x

    return lax.fori_loop(0, 2, step, x)
