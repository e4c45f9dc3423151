"""The sharding is real: what each device holds, sends and computes."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jspec.benchmark.hlo import Program
from jspec.benchmark.plan import device_bytes
from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.layout import abstract
from jspec.methods.ngram import NGram
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement, make_mesh
from jspec.parallel.pipeline import micro_batches, run_pipeline
from jspec.parallel.ring import stripe
from tests.compiling import compile_program, lower_program, programs_for
from tests.helpers import TINY
from tests.parallel.meshes import MOE, drafter_for, moe, on_mesh

ROWS, SLOTS = 4, 1024
# The weights are much larger than anything that a round may send.
WIDE = TINY | MOE | {"hidden_size": 256, "moe_intermediate_size": 256, "num_key_value_heads": 4, "vocab_size": 64}


def placed(mesh, **changes):
    return abstract(Transformer(transformer_config(WIDE | changes), jnp.float32, Placement(make_mesh(mesh))))


def held(mesh):
    target = placed(mesh, num_hidden_layers=4)
    pools = jax.tree.leaves(programs_for(target, NGram(), ROWS, 8 * SLOTS).outline[1])
    cache = sum(pool.size * pool.dtype.itemsize for pool in pools) // target.placement.mesh.size
    return np.array([device_bytes(target), cache])


@pytest.mark.parametrize("axis", ["data", "tensor", "pipeline", "expert", "context"])
def test_each_axis_divides_the_weights_or_the_cache(axis):
    (weights, cache), (fewer_weights, less_cache) = held({axis: 2}), held({axis: 4})
    assert less_cache < 0.52 * cache
    if axis in ("data", "context"):
        assert fewer_weights == weights
    elif axis == "expert":  # of each layer's two experts, one goes; attention stays whole
        assert weights - fewer_weights == 4 * 3 * 256 * 256 * 4
    else:
        assert fewer_weights < 0.55 * weights


def test_a_small_drafter_is_replicated_and_its_cache_follows_the_context():
    _, drafter = on_mesh(moe(), drafter_for(moe(), "eagle3"), {"tensor": 2, "context": 2}, tree=False)
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves(drafter))
    assert drafter.network.empty_cache(1, 64).entries.keys.shape == (1, 2, 32, 8)


FINISHED = {("rows", "all-reduce"): 1}
ROUND = {
    "data": FINISHED,
    "tensor": {("tensor", "all-reduce"): 1 + 2 * 2, ("tensor", "all-gather"): 1},  # and the embedding; the logits
    # A turn of its loop is one tick.
    "pipeline": {("pipeline", "collective-permute"): 1, ("pipeline", "all-reduce"): 1, ("pipeline", "all-gather"): 1},
    "expert": FINISHED | {("expert", "all-to-all"): 3 * 2},  # tokens, their routes, and the results
    "context": {("context", "all-gather"): 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("axis", ROUND)
def test_a_round_holds_the_expected_collectives_and_moves_no_weights_or_cache(axis):
    program = Program(compile_program("rounds", placed({axis: 2}), NGram(), ROWS, SLOTS).as_text())
    counts = Counter()
    for collective in program.collectives():
        counts[collective.axis, collective.kind] += collective.times
        assert collective.bytes <= ROWS * 4 * (256 + 4) * 4, "the size of the nodes' activations"
    assert counts == ROUND[axis]


@pytest.mark.parametrize("experts", [MOE, {}], ids=["experts", "dense"])
@pytest.mark.parametrize(
    ("name", "collective"), [("rounds", "all_reduce"), ("prefill", "(?:all_reduce|reduce_scatter)")]
)
def test_the_tensor_axis_sends_the_models_type(name, collective, experts):
    """As lowered, since a CPU's compiler widens them again."""
    target = abstract(
        Transformer(transformer_config(TINY | experts), jnp.bfloat16, Placement(make_mesh({"tensor": 2})))
    )
    text = lower_program(name, target, NGram(), ROWS, SLOTS).as_text()
    types = re.findall(rf'stablehlo\.{collective}".*?-> tensor<[\dx]*(\w+)>', text, re.DOTALL)
    assert len(types) >= 3
    assert set(types) == {"bf16"}


@pytest.mark.parametrize(("stages", "parts", "ticks"), [(2, 1, 2), (2, 4, 5), (4, 16, 19), (4, 32, 38)])
def test_the_pipelines_idle_share(stages, parts, ticks):
    """With the most parts, each spends a tick on its way from one stage to the next."""
    placement, had_work = Placement(make_mesh({"pipeline": stages})), []

    def stage(received, turn, _):
        jax.debug.callback(lambda has_work: had_work.append(bool(has_work)), turn.has_work)
        output = jnp.where(placement.index("pipeline") == 0, 10.0 * turn.number, received) + 1
        return output, output

    def keep(kept, turn, output):
        return kept.at[turn.number].add(jnp.where(turn.has_work, output, 0))

    def on_device():
        return run_pipeline(stage, keep, parts, jnp.zeros(()), jnp.zeros(parts), placement)[None]

    specs = {"in_specs": (), "out_specs": PartitionSpec("pipeline"), "check_vma": False}
    kept = np.asarray(jax.jit(jax.shard_map(on_device, mesh=placement.mesh, **specs))())
    jax.effects_barrier()
    # Every stage saw every part once, straight from the stage before.
    np.testing.assert_array_equal(kept, 10 * np.arange(parts) + np.arange(1, stages + 1)[:, None])
    assert (len(had_work), sum(had_work)) == (stages * ticks, stages * parts)


def test_a_pass_is_cut_only_while_the_parts_stay_large():
    placement = Placement(make_mesh({"pipeline": 2}))
    assert [micro_batches(rows, 2 * rows, placement) for rows in (1, 4, 7, 64)] == [1, 2, 1, 16]


def test_context_shards_are_even_at_every_length():
    placement = Placement(make_mesh({"context": 3}))
    positions = np.array([stripe(jnp.arange(30), 0, owner, placement) for owner in range(3)])
    assert all(np.ptp((positions < length).sum(1)) <= 1 for length in range(31))
