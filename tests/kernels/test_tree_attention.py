from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backend import REFERENCE, XLA, Backend
from pallas_kernels.selfcheck import attention_inputs, paged
from pallas_kernels.tree_attention import merge, tree_attention
from tests.kernels.gpus import INTERPRETED

TILED = [XLA, Backend("tpu", interpret=True), INTERPRETED]
tiled = pytest.mark.parametrize("backend", TILED, ids=lambda backend: backend.name)
every = pytest.mark.parametrize("backend", [REFERENCE, *TILED], ids=lambda backend: backend.name)


def run(backend, inputs, **static):
    return jax.jit(partial(tree_attention, backend=backend, **static))(**inputs)


def assert_same(actual, expected, tolerance=1e-5):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def small(lengths=(0, 3, 530, 1100), **changes):
    shape = {"heads": 6, "kv_heads": 2, "head_dim": 16, "width": 4, "slots": 1100, "dtype": jnp.float32}
    return attention_inputs(list(lengths), **shape | changes)


def one_query_at_a_time(x, window_start):
    rows, width, _ = x["mask"].shape
    _, heads, head_dim = x["queries"].shape
    output, log_sum = np.zeros(x["queries"].shape), np.zeros(x["queries"].shape[:2])
    for row, query, head in np.ndindex(rows, width, heads):
        kv = head // (heads // x["keys"].shape[1])
        seen = slice(max(window_start[row, query], 0), x["lengths"][row])
        keys, values = (
            np.concatenate([x[name][row, kv, seen], x[f"block_{name}"][row, kv, x["mask"][row, query]]])
            for name in ("keys", "values")
        )
        weights = np.exp(keys.astype(float) @ x["queries"][row * width + query, head] / np.sqrt(head_dim))
        output[row * width + query, head] = weights @ values / weights.sum()
        log_sum[row * width + query, head] = np.log(weights.sum())
    return output, log_sum


@every
@pytest.mark.parametrize("window", [8, 700, 5000])
def test_is_a_softmax_over_the_window_and_the_masked_block(backend, window):
    inputs = small()
    start = inputs["lengths"][:, None] + np.arange(4, dtype=np.int32) - window + 1
    assert_same(run(backend, inputs | {"window_start": start}), one_query_at_a_time(inputs, start))


@every
def test_a_sink_takes_its_share_of_the_softmax_and_adds_nothing(backend):
    inputs, sinks = small((0, 3, 70), slots=96), np.linspace(-2, 6, 6, dtype=np.float32)
    output, log_sum = one_query_at_a_time(inputs, np.zeros((3, 4), int))
    total = np.exp(log_sum) + np.exp(sinks)
    assert_same(run(backend, inputs | {"sinks": sinks}), (output * (np.exp(log_sum) / total)[..., None], np.log(total)))


@tiled
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "width", "dtype", "tolerance"),
    [
        (9, 3, 64, 5, jnp.float32, 1e-5),
        (7, 1, 80, 1, jnp.float32, 1e-5),
        (5, 5, 8, 13, jnp.float32, 1e-5),
        (4, 1, 16, 130, jnp.float32, 1e-5),
        (8, 2, 128, 3, jnp.bfloat16, 1e-2),
        (2, 1, 512, 2, jnp.float32, 1e-5),
    ],
)
def test_equals_the_definition_on_odd_shapes(backend, heads, kv_heads, head_dim, width, dtype, tolerance):
    inputs = small(
        (0, 1, 512, 599), heads=heads, kv_heads=kv_heads, head_dim=head_dim, width=width, slots=600, dtype=dtype
    )
    assert_same(run(backend, inputs), run(REFERENCE, inputs), tolerance)


@every
@pytest.mark.smoke
def test_packed_queries_equal_padded_ones(backend):
    inputs = small()
    owned = np.array([0, 1, 8, 9, 10, 11, 12])  # 2, 0, 4 and 1 queries
    packed = {"queries": inputs["queries"][[*owned, 0, 0]], "row_offsets": np.array([0, 2, 2, 6, 7], np.int32)}
    output, log_sum = run(backend, inputs | packed)
    assert_same((output[:7], log_sum[:7]), [x[owned] for x in run(REFERENCE, inputs)])
    assert (output[7:] == 0).all()
    assert (log_sum[7:] == -np.inf).all()


@every
def test_strided_shards_merge_into_the_whole(backend):
    inputs = small((0, 1, 2, 1000))
    inputs["window_start"] = inputs["lengths"][:, None] + np.arange(4, dtype=np.int32) - 50
    attend = jax.jit(partial(tree_attention, backend=backend, stride=4))
    parts = []
    for shard in range(4):
        held = {name: inputs[name][:, :, shard::4] for name in ("keys", "values")}
        parts.append(attend(**inputs | held | {"mask": inputs["mask"] & (shard == 0), "offset": shard}))
    assert_same(merge(*map(jnp.stack, zip(*parts, strict=True))), run(REFERENCE, inputs))


@every
def test_a_micro_batch_reads_its_own_cache_rows(backend):
    inputs = small()
    later = {name: inputs[name][2:] for name in ("block_keys", "block_values", "mask", "lengths")}
    actual = run(backend, inputs | later | {"queries": inputs["queries"][8:], "first_page": 2})
    assert_same(actual, [x[8:] for x in run(REFERENCE, inputs)])


@every
def test_pages_in_any_order_with_those_behind_the_window_gone(backend):
    inputs = small((0, 3, 70, 192), slots=192)
    start = inputs["lengths"][:, None] + np.arange(4, dtype=np.int32) - 39
    scattered = paged(inputs, 32)
    gone = scattered["table"][3, :4].copy()
    scattered["keys"][gone] = scattered["values"][gone] = np.nan
    scattered["table"][3, :4] = -1
    assert_same(run(backend, scattered | {"window_start": start}), one_query_at_a_time(inputs, start))


@every
def test_rows_that_share_a_block_see_only_their_own_prefix(backend):
    inputs, counts = small((5, 0, 70, 9, 3), slots=96), [2, 0, 4, 1, 0]
    assert_same(run(backend, sharing_a_block(inputs, counts)), by_row_without_the_rest(inputs, counts))


def sharing_a_block(inputs, counts):
    """One block of 9 places, whose last two no row owns."""
    owned = np.flatnonzero(np.arange(4) < np.array(counts)[:, None])
    row, node = np.divmod([*owned, 0, 0], 4)
    block = {name: inputs[name][row, :, node].swapaxes(0, 1)[None] for name in ("block_keys", "block_values")}
    mask = (row[:, None] == row) & inputs["mask"][row[:, None], node[:, None], node] & (np.arange(9) < 7)
    packed = {"queries": inputs["queries"][4 * row + node], "row_offsets": np.cumsum([0, *counts], dtype=np.int32)}
    return paged(inputs, 32) | block | packed | {"mask": mask[None], "window_start": 2 * row[None].astype(np.int32)}


def by_row_without_the_rest(inputs, counts):
    real = np.arange(4) < np.array(counts)[:, None]
    mask = (inputs["mask"] & real[:, None]) | np.eye(4, dtype=bool)
    output, log_sum = one_query_at_a_time(inputs | {"mask": mask}, 2 * np.arange(5)[:, None].repeat(4, 1))
    return np.pad(output[real.flat], ((0, 2), (0, 0), (0, 0))), np.vstack(
        [log_sum[real.flat], np.full((2, 6), -np.inf)]
    )


def test_the_definition_has_the_right_gradient_even_beside_a_query_that_sees_nothing():
    inputs = small((0, 5), slots=8)
    inputs["mask"][0, 0] = False

    def loss(queries):
        return jnp.sin(tree_attention(**inputs | {"queries": queries})[0]).sum()

    queries, direction = inputs["queries"], np.cos(inputs["queries"] * 7)
    slope = (loss(queries + 1e-2 * direction) - loss(queries - 1e-2 * direction)) / 2e-2
    np.testing.assert_allclose((jax.grad(loss)(queries) * direction).sum(), slope, rtol=1e-2)
