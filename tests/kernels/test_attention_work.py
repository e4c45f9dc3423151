"""How the Pallas kernels cut attention into work, and that they skip what nobody sees."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.backend import REFERENCE, XLA, Backend
from pallas_kernels.pages import write_tiles
from pallas_kernels.selfcheck import attention_inputs, paged
from pallas_kernels.tree_attention import tpu, tree_attention
from pallas_kernels.tree_attention.pieces import Pieces, Ragged
from tests.kernels.gpus import HOPPER, compile_for, needs_interpreter, needs_mosaic
from tests.kernels.test_tree_attention import assert_same, run, small

TPU = Backend("tpu", interpret=True)
# This interpreter keeps blocks in buffers of their own, starts them as NaN, and refuses to read outside an array.
TPU_PIPELINE = Backend("tpu", pltpu.InterpretParams())
shaped = jax.ShapeDtypeStruct


def side_by_side(inputs):
    return inputs | {"keys": np.concatenate([inputs["keys"], inputs["values"]], axis=3), "values": None}


def packed(counts, lengths, width, page, heads=3):
    """Prompts that share one causal block. Each has a window of 100 positions in the cache."""
    shape = {"heads": heads, "kv_heads": 1, "head_dim": 16, "slots": 192, "dtype": jnp.float32}
    inputs = paged(attention_inputs(lengths, width=width, **shape), page)
    offsets = np.cumsum([0, *counts], dtype=np.int32)
    row = np.searchsorted(offsets[1:-1], np.arange(width), "right")
    return inputs | {
        "queries": inputs["queries"][:width],
        "block_keys": inputs["block_keys"][:1],
        "block_values": inputs["block_values"][:1],
        "mask": (np.tri(width, dtype=bool) & (row[:, None] == row))[None],
        "row_offsets": offsets,
        "window_start": (np.array(lengths)[row] + np.arange(width) - offsets[row] - 100).astype(np.int32)[None],
    }


def full_size(rows, width, page, *, shared=False, heads=32, kv_heads=8, head_dim=128):
    """Qwen3-8B's shapes, by default, with 8,192 slots for each row."""
    blocks = 1 if shared else rows
    block = shaped((blocks, kv_heads, width, head_dim), jnp.bfloat16)
    pool = shaped((64, kv_heads, page, head_dim), jnp.bfloat16)
    inputs = {
        "queries": shaped((blocks * width, heads, head_dim), jnp.bfloat16),
        "block_keys": block,
        "block_values": block,
        "mask": shaped((blocks, width, width), bool),
        "keys": pool,
        "values": pool,
        "lengths": shaped((rows,), jnp.int32),
        "table": shaped((rows, 8192 // page), jnp.int32),
    }
    if shared:
        inputs["row_offsets"] = shaped((rows + 1,), jnp.int32)
    return inputs


def ragged(inputs, lengths):
    arrays = {name: inputs[name] for name in ("queries", "block_keys", "block_values", "mask", "keys", "values")}
    first = jnp.zeros(inputs["mask"].shape[:2], jnp.int32)
    offsets = inputs.get("row_offsets")
    return Ragged(**arrays, table=inputs["table"], first=first, end=jnp.array(lengths), row_offsets=offsets)


def lowered(platform, inputs):
    backend = Backend("tpu" if platform == "tpu" else "gpu")
    traced = jax.jit(partial(tree_attention, backend=backend)).trace(**inputs)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("backend", [XLA, TPU], ids=lambda backend: backend.name)
def test_keys_beside_values_give_what_two_pools_do(backend):
    inputs = paged(small((0, 3, 70), heads=9, kv_heads=3, head_dim=64, slots=128), 64)
    assert_same(run(backend, side_by_side(inputs)), run(REFERENCE, inputs))


@pytest.mark.parametrize("backend", [TPU, pytest.param(TPU_PIPELINE, marks=pytest.mark.exhaustive)])
def test_a_tpu_takes_packed_prompts_through_tiles_of_the_block_and_several_steps_of_pages(backend, monkeypatch):
    monkeypatch.setattr(tpu, "KEY_TILE", 16)  # so the mask has more tiles than a word has bits
    monkeypatch.setattr(tpu, "MOST_TILES", 3)
    inputs = packed([170, 0, 1, 340, 20], [130, 9, 0, 192, 17], width=540, page=32)
    assert_same(run(backend, inputs), run(REFERENCE, inputs))


@needs_interpreter
@pytest.mark.parametrize("heads", [3, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_gpu_takes_packed_prompts_through_tiles_of_the_block(heads):
    inputs = packed([66, 0, 23], [0, 9, 130], width=92, page=64, heads=heads)
    assert_same(run(HOPPER, inputs), run(REFERENCE, inputs))


def test_a_piece_visits_only_the_tiles_of_the_block_that_its_prompt_has_reached():
    inputs = packed([100, 0, 156], [0, 0, 0], width=256, page=64)
    pieces = Pieces.of(ragged(inputs, [0, 0, 0]), 64)
    span = pieces.block_span(jnp.asarray(inputs["mask"]), 32)
    assert pieces.length.tolist() == [64, 36, 64, 64, 28, 0]
    assert span.tiles.tolist() == [2, 4, 3, 5, 5, 0]
    assert span.first.tolist()[:5] == [0, 0, 3, 3, 3]


def test_a_tpus_row_takes_the_steps_of_its_own_length_and_no_page_is_fetched_in_vain():
    inputs = full_size(4, 1, 256, heads=4, kv_heads=1) | {"table": np.zeros((4, 32), np.int32)}
    x = ragged(inputs, [5000, 0, 300, 2048])
    tiling = tpu.Tiling.of(x)
    mask = jnp.ones((4, 1, tiling.block_tile), bool)
    schedule = tpu.Schedule.of(x, Pieces.of(x, tiling.piece), mask, tiling)
    assert tiling.tiles == 8
    assert np.diff(schedule.first_step).tolist() == [3, 1, 1, 1]

    fetches = 0
    for index in range(tiling.tiles):
        places = np.stack(schedule.cache_tile(np.arange(6), index, tiling.tiles), axis=1)
        fetches += 1 + np.diff(places, axis=0).any(1).sum()
    assert fetches == 20 + 0 + 2 + 8


@needs_mosaic
@pytest.mark.parametrize(
    ("lengths", "splits"), [([100], [1]), ([4096], [16]), ([512] * 32, [1] * 32), ([8192] + [64] * 31, [15] + [1] * 31)]
)
def test_a_gpu_splits_only_the_rows_that_are_long(lengths, splits):
    from pallas_kernels.tree_attention import gpu

    x = ragged(full_size(len(lengths), 1, 64), lengths)
    pieces = Pieces.of(x, 1)
    assert gpu.splits_of_rows(pieces, pieces.cache_span(x, 64), 8, most=16).tolist() == splits


@pytest.mark.parametrize(("platform", "page"), [("tpu", 256), pytest.param("cuda", 64, marks=needs_mosaic)])
def test_4096_packed_tokens_take_one_call_and_no_mask_for_each_head(platform, page):
    text = lowered(platform, full_size(16, 4096, page, shared=True))
    assert len(re.findall(r"custom_call @(tpu_custom_call|mosaic_gpu)", text)) == 1
    assert "stablehlo.while" not in text
    masks = re.findall(r"tensor<([\dx]+)xi\d+>", text)
    assert max(math.prod(map(int, shape.split("x"))) for shape in masks) == 4096 * 4096


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(32, 8, 128), (32, 32, 64), (64, 8, 64), (16, 2, 512)])
@pytest.mark.parametrize("width", [1, 5, 60, 4096])
def test_a_tpus_step_stays_within_its_fast_memory(heads, kv_heads, head_dim, width):
    x = ragged(full_size(1, width, 256, heads=heads, kv_heads=kv_heads, head_dim=head_dim), [0])
    tiling = tpu.Tiling.of(x)
    assert tiling.tiles >= 2
    assert tiling.vmem_bytes(x) <= tpu.VMEM_BUDGET


def test_a_tpu_writes_a_tile_of_36_layers_in_three_steps():
    pools = [shaped((36 * 10, 8, 256, 128), jnp.bfloat16)] * 2
    tiles = [shaped((36, 4, 8, 8, 128), jnp.bfloat16)] * 2
    places = shaped((4,), jnp.int32)
    write = jax.jit(partial(write_tiles, backend=Backend("tpu")))
    traced = write.trace(pools, tiles, places, places, shaped((4, 8), bool))
    [call] = (eqn for eqn in traced.jaxpr.eqns if eqn.primitive.name == "pallas_call")
    assert call.params["grid_mapping"].grid[0] == 3
    assert 'kernel_name = "write_tiles"' in traced.lower(lowering_platforms=("tpu",)).as_text()


@needs_mosaic
@pytest.mark.compilers
@pytest.mark.exhaustive
@pytest.mark.parametrize(("chip", "heads"), [("l4", 32), ("h100", 8)])
def test_4096_packed_tokens_compile_for_a_gpu(chip, heads):
    assert len(compile_for(chip, tree_attention, full_size(16, 4096, 64, shared=True, heads=heads))) == 1
