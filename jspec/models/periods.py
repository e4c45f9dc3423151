"""Scans layers of several kinds, each kind a stack, so that a pattern that repeats is traced once."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec.parallel.mesh import Placement, Tree
from pallas_kernels.backend import OLDEST_JAX_FOR_GPU


class Period(NamedTuple):
    runs: list[tuple[int, int]]  # a stack, and how many of its layers follow each other
    repeats: int


class LayerStep(NamedTuple):
    """What one layer's step of the scan is given."""

    stack: int
    layer: Array  # among all
    place: Array  # in its stack
    inputs: Any
    earlier: dict[int, Any]  # the outputs of the periods before this one, by stack


def periods(stacks: Sequence[int]) -> list[Period]:
    """From the stack of each layer. A run that is part of no repeating pattern is a period of its own."""
    runs, found = [(stack, len(list(same))) for stack, same in itertools.groupby(stacks)], []
    while runs:
        pattern = runs[: next((i for i, run in enumerate(runs) if run[0] in dict(runs[:i])), len(runs))]
        size = len(pattern)
        repeats = next(count for count in itertools.count(1) if runs[count * size : (count + 1) * size] != pattern)
        found.append(Period(pattern if repeats > 1 else pattern[:1], repeats))
        runs = runs[len(found[-1].runs) * repeats :]
    return found


def scan_layers(
    step: Callable[[Tree, LayerStep], tuple[Tree, Any]],
    carry: Tree,
    stacks: Sequence[int],
    inputs: Sequence,
    placement: Placement,
) -> tuple[Tree, list]:
    """As `lax.scan`, with inputs and outputs for each stack."""
    outputs: dict[int, Any] = {}
    done = Counter[int]()

    def one_run(stack: int, first_place: Array | int, carry: Tree, each: tuple) -> tuple[Tree, Any]:
        def one_layer(turn: Array, carry: Tree, own: tuple) -> tuple[Tree, Any]:
            layer, layer_inputs = own
            return step(carry, LayerStep(stack, layer, first_place + turn, layer_inputs, outputs))

        return _counted_scan(placement.layer(one_layer), carry, each, unroll=_layers_in_a_turn(placement))

    def one_period(runs: list[tuple[int, int]], repeat: Array | int, carry: Tree, each: list) -> tuple[Tree, list]:
        results = []
        for (stack, count), own in zip(runs, each, strict=True):
            carry, result = one_run(stack, done[stack] + repeat * count, carry, own)
            results.append(result)
        return carry, results

    for runs, repeats in periods(stacks):
        each = []
        for stack, count in runs:
            layers = np.flatnonzero(np.equal(stacks, stack))
            cut = partial(_cut, first=done[stack], shape=(repeats, count) if repeats > 1 else (count,))
            each.append(jax.tree.map(cut, (layers, inputs[stack])))
        if repeats > 1:
            carry, results = _counted_scan(partial(one_period, runs), carry, each)
            results = jax.tree.map(lambda x: lax.collapse(x, 0, 2), results)
        else:
            carry, results = one_period(runs, 0, carry, each)
        for (stack, count), new in zip(runs, results, strict=True):
            done[stack] += repeats * count
            outputs[stack] = jax.tree.map(partial(jnp.append, axis=0), outputs[stack], new) if stack in outputs else new
    return carry, [outputs[stack] for stack in range(len(inputs))]


def in_layer_order(by_stack: Sequence[Array], stacks: Sequence[int]) -> Array:
    """Joins an output of `scan_layers` along its first axis, in the order of the layers."""
    joined = jnp.concatenate(by_stack)
    if list(stacks) == sorted(stacks):
        return joined
    return joined[np.argsort(stacks, stable=True).argsort()]


def _layers_in_a_turn(placement: Placement) -> int | bool:
    """True stands for all of them, which take twice as long to compile.

    A jax that is too old for the GPU's kernels copies each layer out of its stack, unless its place is a constant.
    """
    has_no_kernels = placement.backend.name == "xla" and jax.__version_info__ < OLDEST_JAX_FOR_GPU
    if has_no_kernels and placement.traits.copies_layers:
        return True
    return placement.traits.layers_in_a_turn


def _counted_scan(
    step: Callable[[Array, Tree, Any], tuple[Tree, Any]], carry: Tree, inputs: Any, unroll: int | bool = 1
) -> tuple[Tree, Any]:
    """As `lax.scan`, but `step` is also given the number of its turn.

    On a GPU, XLA lets cuBLAS read a layer where it lies only if its place follows from a loop's counter. With a place
    that is read from an array, it first copies each matrix out of its stack.
    """

    def counted(state: tuple[Array, Tree], own: Any) -> tuple[tuple[Array, Tree], Any]:
        turn, carry = state
        carry, output = step(turn, carry, own)
        return (turn + 1, carry), output

    (_, carry), outputs = lax.scan(counted, (jnp.int32(0), carry), inputs, unroll=unroll)
    return carry, outputs


def _cut(x: Array, first: int, shape: tuple[int, ...]) -> Array:
    return x[first : first + math.prod(shape)].reshape(*shape, *x.shape[1:])
