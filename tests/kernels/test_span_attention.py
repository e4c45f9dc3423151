"""Blocked attention against its dense definition."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import span_attention as kernel
from pallas_kernels.span_attention import Spans, blocked, dense, span_attention

ROWS, HEADS, KV_HEADS, HEAD_DIM, SLOTS = 2, 4, 2, 8, 21
DOCUMENTS = Spans.causal(np.array([[0] * 9 + [9] * 11 + [20], [0] * SLOTS]))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(kernel, "BLOCK", 4)


def scattered_spans():
    """More queries than keys. Some see nothing, among them a whole block, and some reach outside the keys."""
    first, end = np.random.default_rng(0).integers(-3, SLOTS + 4, (2, ROWS, 30))
    end[0, 4:8] = 0
    return Spans(first, end)


def random_inputs(width, dtype):
    random = np.random.default_rng(1)
    entries = (ROWS, KV_HEADS, SLOTS, HEAD_DIM)
    return [
        random.standard_normal(shape).astype(dtype) for shape in ((ROWS * width, HEADS, HEAD_DIM), entries, entries)
    ]


def results_and_gradients(attend, inputs, spans, sinks):
    """Both results have a gradient, since parts are merged by their log-sum-exp."""

    def run(inputs, spans, sinks):
        results, pull_back = jax.vjp(lambda inputs, sinks: attend(*inputs, spans, sinks, 0.4), inputs, sinks)
        random = np.random.default_rng(2)
        return results, pull_back(tuple(random.standard_normal(x.shape, np.float32) for x in results))

    return [np.float32(x) for x in jax.tree.leaves(jax.jit(run)(inputs, spans, sinks))]


@pytest.mark.parametrize(
    ("spans", "sinks", "dtype", "tolerance"),
    [
        pytest.param(DOCUMENTS, np.float32([0, 1, -2, 3]), np.float32, 1e-5, id="documents with sinks"),
        pytest.param(scattered_spans(), None, np.float32, 1e-5, id="any spans"),
        pytest.param(DOCUMENTS, None, jnp.bfloat16, 3e-2, id="bfloat16"),
    ],
)
def test_values_and_gradients_are_the_definitions(spans, sinks, dtype, tolerance, small_blocks):
    inputs = random_inputs(spans.first.shape[1], dtype)
    actual, expected = (results_and_gradients(attend, inputs, spans, sinks) for attend in (blocked, dense))
    for got, wanted in zip(actual, expected, strict=True):
        assert not np.isnan(got).any()
        np.testing.assert_allclose(got, wanted, atol=tolerance, rtol=tolerance)


def test_a_value_that_is_not_a_number_spoils_only_the_queries_that_see_it(small_blocks):
    queries, keys, values = random_inputs(SLOTS, np.float32)
    values[0, :, 6] = np.nan
    output, _ = jax.jit(partial(blocked, sinks=None, scale=None))(queries, keys, values, DOCUMENTS)
    assert np.flatnonzero(np.isnan(output).any((1, 2))).tolist() == [6, 7, 8]


def shapes(tokens):
    queries = jax.ShapeDtypeStruct((tokens, 32, 128), jnp.bfloat16)
    entries = jax.ShapeDtypeStruct((1, 8, tokens, 128), jnp.bfloat16)
    bounds = jax.ShapeDtypeStruct((1, tokens), jnp.int32)
    return queries, entries, entries, Spans(bounds, bounds)


def test_a_short_pass_is_dense():
    assert "while" not in str(jax.make_jaxpr(span_attention)(*shapes(1024)))
    assert "while" in str(jax.make_jaxpr(span_attention)(*shapes(1025)))


def test_the_gradient_over_16384_tokens_with_32_heads_needs_a_few_times_the_queries():
    """All of its scores would be 34 GB, which is 128 times the queries in float32."""

    def loss(*arguments):
        return jnp.square(span_attention(*arguments)[0]).sum()

    program = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*shapes(16384)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 6 * (16384 * 32 * 128 * 4)
