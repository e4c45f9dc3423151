import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.models.cache import Entries
from tests.helpers import random_model


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_only_counted_entries_are_written_and_only_to_the_rows_own_pages(kernels):
    cache = random_model(kernels=kernels, num_hidden_layers=3).empty_cache(2, 4).with_pool((0, 1, 0), (5, 3), 4)
    table = np.array([[[3, 1], [-1, 2]], [[0, -1], [1, -1]]])
    cache = cache.replace(entries=jax.tree.map(jnp.zeros_like, cache.entries), length=jnp.array([3, 1]), table=table)
    new = np.random.default_rng(0).random((3, 2, 2, 5, 8), np.float32)
    written = jax.jit(lambda cache: cache.append(Entries(new, -new), jnp.array([3, 5])))(cache)

    expected = np.zeros((5 + 3 + 5, 2, 4, 8), np.float32)
    for layer, (kind, first) in enumerate([(0, 0), (1, 5), (0, 8)]):
        for row, positions in enumerate([range(3, 6), range(1, 6)]):
            for step, position in enumerate(positions):
                if (page := table[row, kind, position // 4]) >= 0:
                    expected[first + page, :, position % 4] = new[layer, row, :, step]
    np.testing.assert_array_equal(written.entries, [expected, -expected])

    copied = jax.jit(lambda cache: cache.with_copies(np.array([[0, 1], [3, 2]]), np.array([[4, 0], [-1, -1]])))(written)
    expected[[4, 5, 12]] = expected[[0, 6, 8]]
    np.testing.assert_array_equal(copied.entries, [expected, -expected])
