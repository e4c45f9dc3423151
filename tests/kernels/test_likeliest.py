"""The sweep for the likeliest tokens: its definition against a sort, and each native build against the definition."""

import jax
import numpy as np
import pytest

from pallas_kernels.backend import REFERENCE
from pallas_kernels.likeliest import likeliest
from tests.kernels.test_native import native  # noqa: F401

# The vocabulary and k: fewer tokens than ranks, less than a block, and enough for groups, with some left over.
SHAPES = [(3, 8), (50, 1), (2500, 8)]


def awkward_logits(vocab):
    logits = 4 * np.random.default_rng(vocab).standard_normal((8, vocab), np.float32)
    logits[1] = logits[1].round()  # ties
    logits[2] = np.sort(logits[2])  # every token enters the ranking
    logits[3, :-2] = -np.inf
    logits[4] = -np.inf
    logits[5, [vocab // 2, -1]] = -np.nan, np.nan
    logits[6] = np.where(np.arange(vocab) % 2, 0.0, -0.0)
    logits[7, vocab // 2] = np.inf
    return logits


@pytest.mark.parametrize(("vocab", "k"), SHAPES)
def test_the_definition_is_a_stable_sort_with_nan_first(vocab, k):
    logits = awkward_logits(vocab)
    found = likeliest(logits, k)
    order = np.lexsort((-logits, ~np.isnan(logits)))[:, :k]
    np.testing.assert_array_equal(found.ids[:, :vocab], order)
    np.testing.assert_array_equal(found.logits[:, :vocab], np.take_along_axis(logits, order, 1))
    assert (np.asarray(found.logits)[:, vocab:] == -np.inf).all()


@pytest.mark.parametrize(("vocab", "k"), SHAPES)
def test_the_native_sweep_is_its_definition(native, vocab, k):  # noqa: F811
    logits = awkward_logits(vocab)
    for count in (0, 3, 8):
        found = likeliest(logits, k, count, backend=native)
        expected = likeliest(logits, k, count, backend=REFERENCE)
        np.testing.assert_array_equal(found.ids, expected.ids)
        np.testing.assert_array_equal(found.logits, expected.logits)
        np.testing.assert_allclose(found.log_total, expected.log_total, rtol=1e-6)


def test_a_total_has_the_same_bits_beside_any_other_places(native):  # noqa: F811
    logits = np.random.default_rng(0).standard_normal((9, 20_001), np.float32)
    together = likeliest(logits, 8, backend=native).log_total
    alone = [likeliest(row[None], 1, backend=native).log_total[0] for row in logits]
    np.testing.assert_array_equal(together, alone)


def test_the_gradient_of_a_total_is_the_softmax(native):  # noqa: F811
    logits = awkward_logits(50)[:2]
    gradient = jax.jit(jax.grad(lambda x: likeliest(x, 1, backend=native).log_total.sum()))(logits)
    np.testing.assert_allclose(gradient, jax.nn.softmax(logits), atol=1e-6)
