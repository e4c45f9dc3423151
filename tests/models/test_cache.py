from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec

from jspec.models.cache import Entries, KVCache
from jspec.models.packing import Packing
from jspec.parallel.mesh import Placement, make_mesh
from jspec.parallel.topology import absent_devices
from pallas_kernels import selfcheck
from pallas_kernels.backend import XLA, Backend
from tests.helpers import random_model


@pytest.mark.parametrize("kernels", ["auto", "xla", "pallas"])
def test_only_counted_entries_are_written_and_only_to_the_rows_own_pages(kernels):
    cache = random_model(kernels=kernels, num_hidden_layers=3).empty_cache(2, 4).parts[0]
    cache = cache.with_pool((0, 1, 0), (5, 3), 4)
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


def appender(backend, shards, page, columns, width, *, path=None, offsets=None, striped=False, dtype=jnp.bfloat16):
    """For three rows and three layers. It returns each context shard's pools."""
    random, placement = np.random.default_rng(0), Placement(make_mesh({"context": shards}), backend)
    table = np.stack([random.permutation(3 * columns).reshape(3, columns) for _ in range(2)], axis=1)
    table[0, 1, 0] = -1
    pools = random.standard_normal((2, 9 * columns, 2, page, 128)).astype(dtype)
    block = random.standard_normal((2, 3, 3 if offsets is None else 1, 2, width, 128)).astype(dtype)

    def on_device(length, count):
        cache = KVCache(
            Entries(*jnp.asarray(pools)), length, placement, jnp.asarray(table), (0, 1, 0), (3 * columns,) * 2
        )
        steps = None if path is None else jnp.array(path)
        packing = None if offsets is None else Packing.chunks(jnp.diff(jnp.array(offsets)), offsets[-1])
        return cache.append(Entries(*jnp.asarray(block)), count, steps, striped=striped, packing=packing).entries

    specs = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec("context"), "check_vma": False}
    return jax.jit(jax.shard_map(on_device, mesh=placement.mesh, **specs))


TREE = {"path": [[0, 2, 5], [0, 1, 3], [0, 4, 6]]}


@pytest.mark.parametrize(
    ("shards", "page", "columns", "width", "most", "options"),
    [
        (1, 16, 3, 10, [10] * 3, {}),
        (1, 43, 1, 1, [1] * 3, {}),
        (2, 8, 3, 7, [3] * 3, TREE),
        (1, 16, 3, 24, [2, 12, 10], {"offsets": [0, 2, 14, 24]}),
        (2, 16, 2, 12, [2, 12, 10], {"offsets": [0, 2, 14, 24], "striped": True}),
        pytest.param(2, 16, 2, 5, [10] * 3, {"striped": True}, marks=pytest.mark.exhaustive),
    ],
    ids=["chain", "one long page", "tree", "packed", "packed and striped", "striped"],
)
def test_the_tpus_tiles_leave_the_pool_as_the_scatter_does(shards, page, columns, width, most, options):
    tiles, lines = (appender(x, shards, page, columns, width, **options) for x in (Backend("tpu", True), XLA))
    random, multiple = np.random.default_rng(0), shards if options.get("striped") else 1
    cases = [([7, 15, 7], most), ([7, 15, 42], most), ([3, 0, 9], [0, 0, 0])]
    cases += [(random.integers(0, 33, 3), random.integers(0, np.add(most, 1))) for _ in range(20)]
    for length, count in cases:
        arguments = np.array(length) // multiple * multiple, np.array(count)
        np.testing.assert_array_equal(np.float32(tiles(*arguments)), np.float32(lines(*arguments)))


def test_a_tpu_compacts_and_writes_in_one_call_that_is_in_place():
    traced = appender(Backend("tpu"), 1, 256, 2, 7, **TREE).trace(*np.ones((2, 3), np.int32))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert not [name for name in ("scatter", "while", "dynamic_update_slice") if f"stablehlo.{name}" in text]
    assert (text.count('kernel_name = "write_tiles"'), text.count("#stablehlo.output_operand_alias")) == (1, 2)


def test_the_tiles_survive_the_tpus_own_pipeline():
    """This interpreter keeps blocks in buffers of their own, and refuses to read outside an array."""
    shape = selfcheck.Shape(2, 2, 128, jnp.bfloat16)
    selfcheck.compare("write_tiles", Backend("tpu", pltpu.InterpretParams()), jax.devices()[0], shape)


@pytest.mark.parametrize("chip", ["cpu", pytest.param("h100:1", marks=pytest.mark.compilers)])
def test_writing_and_copying_pages_leave_the_pool_in_place(chip):
    placement = Placement(make_mesh(None, None if chip == "cpu" else absent_devices(chip)))
    dtype = jnp.float32 if chip == "cpu" else jnp.bfloat16

    def commit(pools, block, table, count, path):
        cache = KVCache(Entries(*pools), count, placement, table, (0,) * 4, (512,))
        return cache.with_copies(table[..., 0], table[..., 1]).append(Entries(*block), count, path).entries

    shaped = partial(jax.ShapeDtypeStruct, sharding=placement.sharding(()))
    pairs = ([shaped(shape, dtype)] * 2 for shape in [(2048, 8, 64, 128), (4, 2, 8, 16, 128)])
    indices = (shaped(shape, jnp.int32) for shape in [(2, 1, 8), (2,), (2, 5)])
    program = jax.jit(commit, donate_argnums=0).lower(*pairs, *indices).compile()
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 50
    assert chip == "cpu" or not [name for name in (" while(", " conditional(") if name in program.as_text()]
