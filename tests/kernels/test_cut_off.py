import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.benchmark.hlo import Program
from jspec.parallel.mesh import Placement, make_mesh
from jspec.parallel.topology import absent_devices
from pallas_kernels import cut_off as module
from pallas_kernels import selfcheck
from pallas_kernels.backend import OLDEST_JAX_FOR_GPU, REFERENCE, XLA, Backend
from pallas_kernels.cut_off import GROUPS, cut_off

VOCAB = 20_001
mosaic = pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX_FOR_GPU, reason="this jax is too old for Mosaic GPU")


def by_sorting(x, top_k, top_p):
    descending = np.sort(x)[::-1].astype(float)
    lowest = descending[top_k - 1] if 0 < top_k < len(x) else -np.inf
    mass = np.cumsum(np.exp(descending[descending >= lowest]))
    return descending[np.argmax(mass >= top_p * mass[-1])] if top_p < 1 else lowest


def awkward_inputs():
    x = 3 * np.random.default_rng(1).standard_normal((6, VOCAB), np.float32)
    x[0, 5::GROUPS] += 30  # the best tokens share a group, which has no places for them
    x[1, 3:] = -np.inf  # fewer tokens than k
    x[2] = 0
    x[3] = np.where(np.arange(VOCAB) < 9, 0, -7)  # most of the mass is in ties at k that are not listed
    x[4, -1] = 40
    more = x - x.max(1, keepdims=True), [7, 10, 3, 10, 1, VOCAB - 1], [1, 1, 0.5, 0.6, 1, 1]
    usual = selfcheck.filter_inputs(VOCAB).values()
    return [np.concatenate([a, np.array(b, a.dtype)]) for a, b in zip(usual, more, strict=True)]


@pytest.mark.parametrize(
    ("backend", "branch"),
    [(REFERENCE, True), (XLA, True), (XLA, False), pytest.param(Backend("gpu", interpret=True), False, marks=mosaic)],
    ids=["reference", "xla", "xla-masked", "gpu"],
)
def test_the_cut_off_is_that_of_a_sort(backend, branch):
    inputs = awkward_inputs()
    found = jax.jit(partial(cut_off, branch=branch, backend=backend))(*inputs)
    np.testing.assert_array_equal(found, [by_sorting(*node) for node in zip(*inputs, strict=True)])


def test_the_accelerators_wider_steps_find_the_same(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    inputs = awkward_inputs()
    found = jax.jit(partial(cut_off, backend=XLA))(*inputs)
    np.testing.assert_array_equal(found, [by_sorting(*node) for node in zip(*inputs, strict=True)])


def test_only_a_node_whose_cut_off_is_not_listed_searches_the_vocabulary(monkeypatch):
    steps, real = [], module.weigher

    def weigher(x, by_mass, **options):
        def weigh(limits):
            jax.debug.callback(lambda _: steps.append(x.shape), limits[0])
            return real(x, by_mass, **options)(limits)

        return weigh

    monkeypatch.setattr(module, "weigher", weigher)
    jax.block_until_ready(jax.jit(partial(cut_off, backend=XLA))(**selfcheck.filter_inputs(VOCAB)))
    jax.effects_barrier()
    whole = [shape for shape in steps if shape[-1] >= VOCAB]
    assert sum(math.prod(shape[:-1]) for shape in whole) == 2 * 32  # the flat node's top-p, and k = vocab / 2


@mosaic
@pytest.mark.compilers
@pytest.mark.parametrize("chip", ["h100:1", "a100:1"])
def test_a_gpu_makes_a_few_sweeps_and_never_waits_for_the_host(chip):
    devices, nodes, vocab = absent_devices(chip), 16, 151_936
    placement = Placement(make_mesh(None, devices), Backend.pallas(devices[0]))
    shaped = partial(jax.ShapeDtypeStruct, sharding=placement.sharding(()))
    arguments = shaped((nodes, vocab), jnp.float32), shaped((nodes,), jnp.int32), shaped((nodes,), jnp.float32)
    with jax.default_device(devices[0]):  # where Mosaic looks for its architecture
        text = jax.jit(partial(cut_off, branch=False, backend=placement.backend)).lower(*arguments).compile().as_text()
    assert not [name for name in (" while(", " conditional(", " sort(") if name in text]
    entry = Program(text).entry.computation
    large = {name for name, i in entry.items() if any(size >= nodes * vocab for _, size in i.arrays)}
    assert sum(i.opcode == "custom-call" for i in entry.values()) == 2
    assert sum(len(large & set(i.operands)) for i in entry.values() if i.opcode == "fusion") <= 3
