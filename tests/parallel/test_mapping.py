"""Arrays of size 0 on a mesh, which crash jax 0.11.2 if they reach `jax.shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.parallel.mapping import shard_map
from jspec.parallel.mesh import make_mesh
from jspec.testing import tiny_model
from tests.helpers import assert_greedy

pytestmark = pytest.mark.smoke


def test_empty_arguments_and_constants_keep_their_shapes():
    nothing = np.zeros(0, np.float32)

    def on_device(x, empty):
        assert (empty.shape, empty.dtype) == ((2, 0, 3), jnp.int8)
        return jax.lax.fori_loop(0, x[0].astype(int), lambda _, x: x + 1 + (nothing * x[0]).sum() + empty.sum(), x)

    by_row = jax.P("data")
    mapped = jax.jit(shard_map(on_device, make_mesh({"data": 2}), (by_row, by_row), by_row))
    assert mapped(np.ones(4, np.float32), np.zeros((4, 0, 3), np.int8)).tolist() == [2] * 4


@pytest.mark.slow
def test_plain_decoding_and_a_gradient_run_on_a_mesh():
    model = tiny_model()
    llm = jspec.LLM(model, mesh={"tensor": 2})
    [result] = llm.generate([1, 2, 3], max_new_tokens=6)
    assert_greedy(model, [1, 2, 3], result.tokens)
    gradient = jax.jit(jax.grad(lambda model: jspec.token_logprobs(model, np.array([[1, 2, 3, 4]])).sum()))
    np.testing.assert_allclose(gradient(llm.target).norm.weight[...], gradient(model).norm.weight[...], atol=1e-5)
