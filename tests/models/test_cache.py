import jax.numpy as jnp
import numpy as np
import pytest

from jspec.models.cache import Entries, scatter_rows, write_rows


@pytest.mark.parametrize("write", [write_rows, scatter_rows])
def test_each_row_is_written_at_its_own_slot(write):
    old, new = (np.random.default_rng(0).random((5, 3, 2, slots, 4), np.float32) for slots in (9, 2))
    written = write(Entries(old, -old), Entries(new, -new), jnp.array([7, 0, 3]))
    expected = old.copy()
    for row, slot in enumerate([7, 0, 3]):
        expected[:, row, :, slot : slot + 2] = new[:, row]
    np.testing.assert_array_equal(written, [expected, -expected])
