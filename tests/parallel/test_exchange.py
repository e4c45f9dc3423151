"""What an exchange over the expert axis sends, and what runs beside it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jspec.benchmark.hlo import Program
from jspec.decoding.drafter import Drafter
from jspec.models import experts as mixture
from jspec.models.arrangement import with_spare_places
from jspec.models.routing import in_tiles
from jspec.models.weights import Scope, map_weights
from jspec.parallel import traits
from jspec.parallel.experts import capacity
from jspec.parallel.mesh import Placement, make_mesh
from pallas_kernels.backend import REFERENCE, XLA
from pallas_kernels.matmul import grouped_matmul
from tests.compiling import QWEN3_30B_A3B, abstract_model, compile_program, copies_of, matrices
from tests.kernels.gpus import needs_mosaic
from tests.models.test_experts import INTERPRETED, dense, layer, tokens

DEVICES = 4
exhaustive = pytest.mark.exhaustive


def over_devices(experts, backend):
    placement = Placement(make_mesh({"expert": DEVICES}), backend)
    by_row = placement.spec(("rows",))
    specs = map_weights(lambda _, weight: placement.spec(weight.dims), experts), by_row

    def on_device(experts, x):
        return experts(x, Scope(placement))

    return jax.shard_map(on_device, mesh=placement.mesh, in_specs=specs, out_specs=by_row, check_vma=False)


@pytest.fixture
def ragged(monkeypatch):
    monkeypatch.setitem(traits.BY_PLATFORM, "cpu", traits.CPU._replace(ragged_exchanges=True))


@pytest.fixture
def lines_sent(ragged, monkeypatch):
    """Gives a CPU `ragged_all_to_all`, by its definition. Counts the lines that go to other devices."""
    counts = []

    def defined(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
        here, line = lax.axis_index(axis_name), jnp.arange(len(output))
        operands, starts, sizes, targets = lax.all_gather(
            (operand, input_offsets, send_sizes, output_offsets), axis_name
        )
        for source in range(DEVICES):
            offset = line - targets[source, here]
            arrives = (offset >= 0) & (offset < sizes[source, here])
            output = jnp.where(arrives[:, None], operands[source, starts[source, here] + offset], output)
        jax.debug.callback(lambda count: counts.append(int(count)), send_sizes.sum() - send_sizes[here])
        return jnp.where((sizes[:, here] == recv_sizes).all(), output, jnp.nan)

    monkeypatch.setattr(lax, "ragged_all_to_all", defined)
    return counts


@pytest.mark.parametrize(
    ("count", "favoured", "backend"),
    [
        pytest.param(5, 0, XLA, marks=exhaustive),
        (128, 2, INTERPRETED),
        pytest.param(1, 0, INTERPRETED, marks=exhaustive),
    ],
    ids=["one-exchange", "all-to-one-device", "one-token"],
)
def test_a_token_goes_only_to_the_devices_of_its_experts(count, favoured, backend, lines_sent):
    experts, x = layer(16, 2, favoured), tokens(DEVICES * count)
    result, chosen = jax.jit(over_devices(experts, backend))(experts, x)
    np.testing.assert_allclose(result, dense(experts, x), atol=1e-5)
    jax.effects_barrier()
    homes = np.arange(len(x)) // count
    journeys = sum(len(set(devices) - {home}) for devices, home in zip(np.asarray(chosen) // 4, homes, strict=True))
    assert sum(lines_sent) == 2 * journeys


@pytest.mark.parametrize(("count", "experts"), [(24, 128), (512, 8)], ids=["short", "long"])
def test_a_short_pass_reads_two_experts_of_32_early_and_a_long_one_both_of_two(count, experts, monkeypatch):
    early = []

    def counted(chosen, experts, tile, most_used):
        tiles = in_tiles(chosen, experts, tile, most_used)
        if most_used is not None:
            jax.debug.callback(lambda used: early.append(len(set(used.tolist()) - {-1})), tiles.experts)
        return tiles

    def by_definition(x, weights, layers, *, backend):
        return grouped_matmul(x, weights, layers)

    monkeypatch.setattr(mixture, "in_tiles", counted)
    monkeypatch.setattr(mixture, "grouped_matmul", by_definition)
    experts, x = layer(experts, 2, 0), tokens(DEVICES * count)
    result, _ = jax.jit(over_devices(experts, INTERPRETED))(experts, x)
    np.testing.assert_allclose(result, dense(experts, x), atol=1e-5)
    jax.effects_barrier()
    assert early == [2] * DEVICES


@pytest.mark.slow
@pytest.mark.parametrize("backend", [REFERENCE, pytest.param(INTERPRETED, marks=exhaustive)], ids=["loop", "overlap"])
def test_the_gradient_is_that_of_one_device(backend):
    count = 48 if backend is REFERENCE else 8
    assert capacity(48, 2, DEVICES) < 48, "so the uneven routing needs a second exchange"
    experts, x = layer(16, 2, 2), tokens(DEVICES * count)

    def gradients(function):
        return jax.tree.leaves(jax.jit(jax.grad(lambda *given: jnp.sin(function(*given)).sum(), (0, 1)))(experts, x))

    split = over_devices(experts, backend)
    for actual, expected in zip(gradients(lambda *given: split(*given)[0]), gradients(dense), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_ragged_exchange_has_a_gradient(ragged):
    experts, x = layer(16, 2, 0), tokens(DEVICES * 4)
    split = over_devices(experts, REFERENCE)
    backward = jax.make_jaxpr(jax.grad(lambda x: split(experts, x)[0].sum()))(x)
    assert str(backward).count("ragged_all_to_all[") == 4


@needs_mosaic
@pytest.mark.compilers
@pytest.mark.parametrize(
    ("name", "rows", "layers"),
    [
        pytest.param("rounds", 32, 1, marks=pytest.mark.smoke),
        pytest.param("rounds", 4, 48, marks=exhaustive),
        pytest.param("prefill", 32, 48, marks=exhaustive),
    ],
)
def test_a_product_lies_within_each_transfer_on_four_h100s(name, rows, layers):
    shapes = QWEN3_30B_A3B | {"num_hidden_layers": layers}
    target = with_spare_places(abstract_model(shapes, "h100:4", {"expert": 4}), 1)
    program = Program(compile_program(name, target, Drafter(), rows, 1024).as_text())
    transfers = [overlap for overlap in program.overlaps() if overlap.kind.endswith("all-to-all")]
    in_a_layer = ["all-to-all", "ragged-all-to-all", "ragged-all-to-all"]  # the routes, the tokens and the results
    assert [overlap.kind for overlap in transfers] == in_a_layer * min(layers, target.placement.traits.layers_in_a_turn)
    assert [overlap.kind for overlap in transfers if not overlap.products] == []
    assert copies_of([instruction for instruction, *_ in program.round()], matrices(target)) == []
