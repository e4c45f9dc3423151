import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.models.config import LayerConfig
from jspec.models.experts import Experts
from jspec.models.routing import in_tiles
from jspec.models.weights import Scope, map_weights
from jspec.parallel.experts import capacity
from jspec.parallel.mesh import Placement, make_mesh
from pallas_kernels.backend import OLDEST_JAX_FOR_GPU, XLA, Backend

INTERPRETED = Backend("tpu", interpret=True)
BIASED = {"mlp_bias": True, "clamped_swiglu": (1.5, 1.0)}


def layer(experts, k, favoured, width=16, inner=8, dtype=jnp.float32, **variant):
    """Every token chooses the first `favoured` experts, when it is given a large first channel."""
    config = LayerConfig(
        width=width, heads=1, kv_heads=1, head_dim=16, mlp_width=inner, experts=experts, experts_per_token=k, **variant
    )
    random = np.random.default_rng(0)

    def draw(name, weight):
        value = random.standard_normal(weight.shape, np.float32) / 4
        if name == "router":
            value[:, 0] = 3 * (np.arange(experts) < favoured)
        return jnp.asarray(value, dtype)

    return map_weights(draw, Experts(config, dtype))


def tokens(count, width=16):
    return jnp.asarray(np.random.default_rng(1).standard_normal((count, width), np.float32)).at[:, 0].set(2)


def dense(experts, x):
    probabilities = jax.nn.softmax(x @ experts.router[...].T)
    weights = jnp.where(
        probabilities >= jnp.sort(probabilities)[:, -experts.config.experts_per_token, None], probabilities, 0
    )
    gate, up = (jnp.einsum("tw,emw->tem", x, w[...]) for w in (experts.gate_proj, experts.up_proj))
    each = jnp.einsum("tem,ewm->tew", jax.nn.silu(gate) * up, experts.down_proj[...])
    return jnp.einsum("tew,te->tw", each, weights / weights.sum(1, keepdims=True))


@pytest.mark.parametrize("favoured", [0, 2], ids=["even", "all-to-one-device"])
@pytest.mark.parametrize("backend", [XLA, INTERPRETED], ids=["in-turn", "at-once"])
def test_no_token_is_dropped_on_its_way_to_its_experts(favoured, backend):
    experts, x, placement = layer(16, 2, favoured), tokens(4 * 128), Placement(make_mesh({"expert": 4}), backend)
    assert capacity(128, 2, 4) < 128, "so the uneven routing needs a second exchange"
    specs = map_weights(lambda _, w: placement.spec(w.dims), experts), placement.spec(("rows",))
    run = jax.shard_map(
        lambda e, x: e(x, Scope(placement))[0], mesh=placement.mesh, in_specs=specs, out_specs=specs[1], check_vma=False
    )
    np.testing.assert_allclose(jax.jit(run)(experts, x), dense(experts, x), atol=1e-5)


@pytest.mark.slow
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


@pytest.mark.parametrize("loads", [[1] * 6, [9, 9, 1, 17, 0, 0], [0, 0, 0, 0, 0, 36], [8, 16, 0, 8, 0, 0], [0] * 6])
def test_each_pair_has_a_place_in_a_tile_of_its_expert_and_no_tile_is_spare(loads):
    routed = np.random.default_rng(0).permutation(np.repeat(np.arange(6), loads))
    chosen = np.concatenate([routed, [] if routed.size else [-1, 6]]).astype(np.int32)[:, None]
    experts, sources, places = map(np.asarray, jax.jit(in_tiles, static_argnums=(1, 2))(chosen, 6, 8))
    places, left_out = np.split(places[:, 0], [len(routed)])
    assert (left_out >= sources.size).all()
    np.testing.assert_array_equal(experts[places // 8], routed)
    np.testing.assert_array_equal(sources.reshape(-1)[places], np.arange(len(routed)))
    np.testing.assert_array_equal(np.bincount(experts[experts >= 0], minlength=6), -(-np.array(loads) // 8))


@pytest.mark.parametrize("name", ["tpu", "gpu"])
@pytest.mark.parametrize(
    ("places", "count", "favoured", "variant"), [(1, None, 0, {}), (11, 9, 2, {}), (11, 9, 0, BIASED)]
)
def test_the_grouped_kernels_give_what_the_loop_gives(name, places, count, favoured, variant):
    if name == "gpu" and jax.__version_info__ < OLDEST_JAX_FOR_GPU:
        pytest.skip("this jax is too old for the GPU's")
    two = [layer(4, 2, x, 64, 64, jnp.bfloat16, **variant) for x in (0, favoured)]
    stacked, x = jax.tree.map(lambda a, b: jnp.stack([-a, b]), *two), tokens(places, 64)

    def mix(backend):
        return jax.jit(lambda: stacked(x, Scope(Placement(make_mesh(), backend), 1, count))[0])

    kernels = mix(Backend(name, interpret=True))
    assert "grouped_matmul" in str(jax.make_jaxpr(kernels)())
    np.testing.assert_allclose(kernels(), mix(XLA)(), atol=1e-4)
