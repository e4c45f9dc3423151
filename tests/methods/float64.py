"""Runs jspec's own code in float64, for toys that magnify the rounding of float32 past any useful tolerance.

jspec names float32 in many places, so jax's x64 mode does not widen it. Here a function is traced as it ships, and each
float32 in the trace becomes a float64. Weights and constants keep their values. The native kernels know only float32,
so the models must be loaded with `kernels="xla"`.
"""

import functools

import jax
import numpy as np
from jax import lax
from jax.extend import core

import jspec
from tests.helpers import Spy, assert_greedy
from tests.methods.rounds import _features

LONGEST_TEXT = 64


def in_float64(function):
    """`function` of arrays, which returns NumPy's. Calls with arguments of the same shapes share one program."""
    traced = jax.jit(function)

    @functools.cache
    def program(jaxpr):
        return jax.jit(core.jaxpr_as_fun(_widened(jaxpr, {})))

    def run(*arguments):
        trace = traced.trace(*arguments)
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(arguments)]
        with jax.enable_x64():
            outputs = jax.device_get(program(trace.jaxpr)(*_widened(leaves, {})))
        return jax.tree.unflatten(jax.tree.structure(trace.out_info), outputs)

    return run


def _widened(part, variables):
    """Any part of a trace. `variables` maps those that have been met to their replacements."""
    if type(part) in (list, tuple):
        return type(part)(_widened(x, variables) for x in part)
    if isinstance(part, dict):
        return {name: _widened(x, variables) for name, x in part.items()}
    if isinstance(part, core.ClosedJaxpr):  # from jax 0.11 on, every Jaxpr is one
        return core.ClosedJaxpr(_widened_body(part.jaxpr, variables), _widened(part.consts, variables))
    if isinstance(part, core.Jaxpr):
        return _widened_body(part, variables)
    if isinstance(part, core.JaxprEqn):
        invars, outvars, params = _widened((part.invars, part.outvars, part.params), variables)
        if part.primitive is lax.bitcast_convert_type_p:
            return _bitcast_in_float32(part).replace(invars=invars, outvars=outvars)
        return part.replace(invars=invars, outvars=outvars, params=params)
    if isinstance(part, core.Literal):
        dtype = _widened(part.aval.dtype, variables)
        return core.Literal(np.asarray(part.val, dtype), part.aval.update(dtype=dtype))
    if isinstance(part, core.Var):
        if part not in variables:
            variables[part] = type(part)(part.aval.update(dtype=_widened(part.aval.dtype, variables)))
        return variables[part]
    if isinstance(part, np.dtype) and part == np.float32:
        return np.dtype(np.float64)
    if isinstance(part, np.ndarray | jax.Array) and part.dtype == np.float32:
        return np.asarray(part, np.float64)
    return part


def _widened_body(jaxpr, variables):
    names = "constvars", "invars", "outvars", "eqns"
    return jaxpr.replace(**{name: _widened(getattr(jaxpr, name), variables) for name in names})


def _bitcast_in_float32(equation):
    """Sampling makes floats from 32 bits, and reads their bits."""
    [source], [result] = equation.invars, equation.outvars

    @jax.jit
    def bitcast(x):
        bits = lax.bitcast_convert_type(x.astype(source.aval.dtype), result.aval.dtype)
        return bits.astype(_widened(result.aval.dtype, {}))

    return jax.make_jaxpr(bitcast)(_widened(source, {}).aval).eqns[0]


def rounds_in_float64(target, drafter, prompts, new_tokens=12):
    """For each row of each greedy round: the text through the root, the features before it, and the row's draft.

    The features come from a pass without a cache, and the drafter must have been given the same. The first row must
    equal plain decoding.
    """

    @in_float64
    def decode(target, drafter, tokens, lengths):
        return jspec.decode(target, drafter, tokens, lengths, jax.random.key(0), max_new_tokens=new_tokens)

    @in_float64
    def without_a_cache(target, tokens):
        return _features(target, tokens, drafter.feature_layers)

    lengths = np.int32([len(prompt) for prompt in prompts])
    decoded = decode(target, Spy.on(drafter), np.stack([_padded(prompt) for prompt in prompts]), lengths)
    jax.effects_barrier()
    assert_greedy(target, prompts[0], decoded.tokens[0].tolist())
    observed = np.float64(Spy.features)  # a callback may round its arguments, but nothing is computed from them

    found = []
    for row, prompt in enumerate(prompts):
        text = [*prompt, *decoded.tokens[row].tolist()]
        features = without_a_cache(target, _padded(text))[: len(text) - 1]
        nearest = [np.nanargmin(np.abs(observed - x).sum(1)) for x in features]
        np.testing.assert_allclose(observed[nearest], features, atol=1e-6, rtol=1e-6)

        drafts = {at[row]: draft for at, draft in Spy.seen if len(prompt) < at[row] < len(text)}
        assert len(drafts) == decoded.rounds[row] > 0
        for length, draft in drafts.items():
            own = jax.tree.map(lambda x, row=row: x[row : row + 1], draft)
            found.append((text[:length], features[: length - 1], own))
    return found


def _padded(tokens):
    return np.pad(np.int32(tokens), (0, LONGEST_TEXT - len(tokens)))
