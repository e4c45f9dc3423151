import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.models.config import LayerConfig
from jspec.models.experts import Experts
from jspec.models.weights import Scope, map_weights
from jspec.parallel.experts import capacity
from jspec.parallel.mesh import Placement, make_mesh


def layer(experts, k, favoured):
    """Every token chooses the first `favoured` experts, when it is given a large first channel."""
    config = LayerConfig(width=16, heads=1, kv_heads=1, head_dim=16, mlp_width=8, experts=experts, experts_per_token=k)
    random = np.random.default_rng(0)

    def draw(name, weight):
        value = random.standard_normal(weight.shape, np.float32) / 4
        if name == "router":
            value[:, 0] = 3 * (np.arange(experts) < favoured)
        return jnp.asarray(value)

    return map_weights(draw, Experts(config, jnp.float32))


def tokens(count):
    return jnp.asarray(np.random.default_rng(1).standard_normal((count, 16), np.float32)).at[:, 0].set(2)


def dense(experts, x):
    probabilities = jax.nn.softmax(x @ experts.router[...].T)
    weights = jnp.where(
        probabilities >= jnp.sort(probabilities)[:, -experts.config.experts_per_token, None], probabilities, 0
    )
    gate, up = (jnp.einsum("tw,emw->tem", x, w[...]) for w in (experts.gate_proj, experts.up_proj))
    each = jnp.einsum("tem,ewm->tew", jax.nn.silu(gate) * up, experts.down_proj[...])
    return jnp.einsum("tew,te->tw", each, weights / weights.sum(1, keepdims=True))


@pytest.mark.parametrize("favoured", [0, 2], ids=["even", "all-to-one-device"])
def test_no_token_is_dropped_on_its_way_to_its_experts(favoured):
    experts, x, placement = layer(16, 2, favoured), tokens(4 * 128), Placement(make_mesh({"expert": 4}))
    assert capacity(128, 2, 4) < 128, "so the uneven routing needs a second exchange"
    specs = map_weights(lambda _, w: placement.spec(w.dims), experts), placement.spec(("rows",))
    run = jax.shard_map(
        lambda e, x: e(x, Scope(placement))[0], mesh=placement.mesh, in_specs=specs, out_specs=specs[1], check_vma=False
    )
    np.testing.assert_allclose(jax.jit(run)(experts, x), dense(experts, x), atol=1e-5)


@pytest.mark.parametrize("favoured", [0, 2])
@pytest.mark.parametrize(("count", "experts", "k"), [(256, 8, 2), (256, 128, 8), (32, 128, 8)])
def test_the_work_is_at_most_twice_the_routed_work(count, experts, k, favoured, monkeypatch):
    rows, run_expert = [], Experts._expert

    def counted(self, x, scope):
        jax.debug.callback(lambda: rows.append(len(x)))
        return run_expert(self, x, scope)

    monkeypatch.setattr(Experts, "_expert", counted)
    mixture, x = layer(experts, k, favoured), tokens(count)
    np.testing.assert_allclose(
        jax.jit(lambda: mixture(x, Scope(Placement(make_mesh())))[0])(), dense(mixture, x), atol=1e-5
    )
    jax.effects_barrier()
    assert count * k <= sum(rows) <= 2 * count * k
