"""Products and attention whose operands are float16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backend import REFERENCE, XLA
from pallas_kernels.float16 import rounded
from pallas_kernels.matmul import matmul, quantize
from pallas_kernels.selfcheck import attention_inputs
from pallas_kernels.tree_attention import tree_attention

RANDOM = np.random.default_rng(0)
STACK = RANDOM.standard_normal((2, 24, 64)).astype(np.float16)
TOKENS = RANDOM.standard_normal((5, 64)).astype(np.float32)


def test_what_float16_cannot_hold_becomes_nan_and_never_an_infinity():
    x = jnp.array([65504, -65504, 7e4, -7e4, -np.inf, 1])
    np.testing.assert_array_equal(rounded(x, "float16"), [65504, -65504, np.nan, np.nan, np.nan, 1])
    np.testing.assert_array_equal(rounded(x, "float32"), x)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_product_takes_tokens_of_any_size(bits):
    sizes = np.array([[1], [1e9], [1e-9], [3e4], [0]], np.float32)
    weights = quantize(STACK[1], bits, 1) if bits else STACK
    matrix = weights.dequantized() if bits else STACK[1]
    expected = TOKENS @ np.float32(matrix).T
    actual = matmul(TOKENS * sizes, weights, 1, backend=XLA)
    np.testing.assert_allclose(actual[:4] / sizes[:4], expected[:4], atol=0.01)
    assert not actual[4].any()


def test_an_infinite_input_or_weight_gives_nan_where_it_reaches():
    x = TOKENS.copy()
    x[1, 3] = -np.inf
    weights = STACK.copy()
    weights[0, 2, 5] = np.inf
    expected = (np.arange(5)[:, None] == 1) | (np.arange(24) == 2)
    np.testing.assert_array_equal(np.isnan(matmul(x, weights)), expected)


def test_a_tiny_gradient_passes_a_frozen_matrix_and_the_matrixs_own_is_refused():
    def loss(x, weights):
        return 1e-12 * matmul(x, weights).sum()

    expected = np.tile(np.float32(STACK[0]).sum(0), (5, 1))
    np.testing.assert_allclose(1e12 * jax.grad(loss)(TOKENS, STACK), expected, atol=1e-4)
    with pytest.raises(ValueError, match="dtype='float32'"):
        jax.grad(loss, 1)(TOKENS, STACK)


def test_attention_by_tiles_equals_its_definition_where_scores_are_beyond_float16():
    inputs = attention_inputs([0, 77, 700], heads=4, kv_heads=2, head_dim=16, width=3, slots=800, dtype=jnp.float16)
    inputs["queries"][::2] *= 500
    inputs["keys"][2, 0] *= 500
    actual, expected = (
        jax.jit(tree_attention, static_argnames="backend")(**inputs, backend=x) for x in (XLA, REFERENCE)
    )
    assert expected[1].max() > 65504
    np.testing.assert_allclose(actual[0], expected[0], atol=2e-3)
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-5, atol=1e-5)
