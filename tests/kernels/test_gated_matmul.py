from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import gated_matmul as gated
from pallas_kernels.backend import Backend
from pallas_kernels.gated_matmul import gated_matmul, is_fused
from tests.kernels.gpus import HOPPER, compile_for, needs_interpreter, needs_mosaic

WEIGHTS = jax.ShapeDtypeStruct((2, 12288, 4096), jnp.bfloat16)


@needs_interpreter
def test_gates_the_live_tokens_of_one_layer_and_leaves_the_others_zero(monkeypatch):
    monkeypatch.setattr(gated, "FEWEST_OUTPUTS", 128)
    random = np.random.default_rng(0)
    gate, up = (random.standard_normal((2, 3, 128, 256)) / 16).astype(jnp.bfloat16)
    x = random.standard_normal((300, 256)).astype(jnp.bfloat16).astype(np.float32)
    x[140:] = np.nan
    assert is_fused(len(x), gate, up, 140, HOPPER)
    actual = np.float32(jax.jit(partial(gated_matmul, backend=HOPPER))(x, gate, up, 1, 140))

    gates, values = (x[:140] @ np.float32(weights[1]).T for weights in (gate, up))
    np.testing.assert_allclose(actual[:140], gates / (1 + np.exp(-gates)) * values, rtol=2**-8, atol=1e-5)
    np.testing.assert_array_equal(actual[140:], 0)


def test_only_a_gpus_wide_products_of_many_counted_tokens_are_fused():
    gpu = Backend("gpu")
    narrow = jax.ShapeDtypeStruct((2, 3072, 4096), jnp.bfloat16)
    assert is_fused(256, WEIGHTS, WEIGHTS, 9, gpu)
    assert not is_fused(128, WEIGHTS, WEIGHTS, 9, gpu)
    assert not is_fused(256, WEIGHTS, WEIGHTS, None, gpu)
    assert not is_fused(256, narrow, narrow, 9, gpu)
    assert not is_fused(256, WEIGHTS, WEIGHTS, 9, Backend("tpu"))
    assert not is_fused(256, WEIGHTS, WEIGHTS, 9, Backend("gpu", except_for=("gated_matmul",)))


@needs_mosaic
@pytest.mark.compilers
def test_compiles_for_an_l4():
    inputs = {"x": np.zeros((200, 4096), np.float32), "layer": np.int32(1), "count": np.int32(9)}
    [ptx] = compile_for("l4", gated_matmul, inputs | {"gate": WEIGHTS, "up": WEIGHTS})
    assert "mma.sync" in ptx
