"""What is particular to the GPU's attention and verification. With `-m exhaustive`, the common suites run too."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import selfcheck
from pallas_kernels.backend import REFERENCE, XLA, Backend
from pallas_kernels.block_verify import block_verify
from pallas_kernels.selfcheck import attention_inputs, paged
from pallas_kernels.tree_attention import tree_attention
from tests.kernels.gpus import HOPPER, compile_for, needs_interpreter, needs_mosaic
from tests.kernels.test_tree_attention import assert_same, run

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def trees(lengths, head_dim, *, width=7, slots=640, dtype=jnp.bfloat16):
    """Each row's draft is a random tree, and its cache is in scattered pages."""
    inputs = attention_inputs(lengths, heads=4, kv_heads=1, head_dim=head_dim, width=width, slots=slots, dtype=dtype)
    random, inputs["mask"][:] = np.random.default_rng(0), np.eye(width, dtype=bool)
    for row, node in np.ndindex(len(lengths), width):
        inputs["mask"][row, node] |= inputs["mask"][row, random.integers(max(1, node))]
    return paged(inputs, 64)


def lowered_for_a_gpu(backend, inputs):
    return jax.jit(partial(tree_attention, backend=backend)).trace(**inputs).lower(lowering_platforms=("cuda",))


def packed_prompts(counts, **shape):
    """One causal block of 48 places."""
    inputs, offsets = trees([130, 0, 64, 7], 64, width=48, slots=192, **shape), np.cumsum([0, *counts], dtype=np.int32)
    row = np.searchsorted(offsets, np.arange(48), "right")
    block = {name: inputs[name][:1] for name in ("block_keys", "block_values")}
    mask = np.tri(48, dtype=bool) & (row[:, None] == row)
    return inputs | block | {"queries": inputs["queries"][:48], "mask": mask[None], "row_offsets": offsets}


@pytest.fixture
def races_raise(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(plgpu, "InterpretGPUParams", partial(plgpu.InterpretGPUParams, detect_races=True))
    jax.clear_caches()


@needs_interpreter
@pytest.mark.parametrize("head_dim", [64, pytest.param(128, marks=pytest.mark.smoke), 256, 512])
def test_attention_equals_its_definition_on_ragged_trees_with_and_without_windows(head_dim, races_raise):
    inputs = trees([0, 64, 333], head_dim, slots=512)
    depth = inputs["mask"].sum(-1, dtype=np.int32) - 1
    actual, expected = (jax.jit(partial(tree_attention, backend=backend)) for backend in (HOPPER, REFERENCE))
    for window in (1000, 70):
        start = inputs["lengths"][:, None] + depth - window + 1
        assert_same(actual(**inputs, window_start=start), expected(**inputs, window_start=start), 1e-2)


@needs_interpreter
def test_attention_with_the_one_buffer_that_a_small_gpu_has_room_for(races_raise, monkeypatch):
    from pallas_kernels import mosaic

    monkeypatch.setattr(mosaic, "shared_bytes", lambda _: 0)
    inputs = trees([150], 64, slots=192, dtype=jnp.float32)
    assert_same(run(HOPPER, inputs), run(REFERENCE, inputs))


@needs_interpreter
def test_attention_on_one_shard_of_a_context_with_packed_queries_and_odd_shapes():
    inputs = attention_inputs([40, 9, 90], heads=3, kv_heads=1, head_dim=24, width=66, slots=90, dtype=jnp.float32)
    inputs |= {"lengths": 2 * inputs["lengths"], "offset": 1, "row_offsets": np.array([0, 2, 2, 68], np.int32)}
    assert_same(run(HOPPER, inputs, stride=2), run(REFERENCE, inputs, stride=2))


@needs_interpreter
@pytest.mark.parametrize("vocab", [pytest.param(4501, marks=pytest.mark.smoke), 50])
def test_verification_equals_its_definition(vocab):
    inputs = selfcheck.verification_inputs(rows=4, nodes=3, vocab=vocab)
    inputs["target_logits"][0, :, :-10] = -np.inf  # only the last tile has any mass
    actual, expected = (jax.jit(partial(block_verify, backend=backend))(**inputs) for backend in (HOPPER, REFERENCE))
    np.testing.assert_array_equal(actual, expected)
    assert expected[0].min() < expected[0].max()


@needs_interpreter
def test_packed_prompts_are_cut_into_pieces_and_one_that_is_damaged_harms_no_other():
    attend = [jax.jit(partial(tree_attention, backend=backend)) for backend in (HOPPER, REFERENCE)]
    for counts in ([17, 0, 1, 25], [1, 17, 17, 13]):
        inputs = packed_prompts(counts, dtype=jnp.float32)
        assert_same(*(version(**inputs) for version in attend))
    inputs["values"][inputs["table"][2, 0]] = np.nan
    np.testing.assert_array_equal(np.isnan(attend[0](**inputs)[0]).any((1, 2)), np.repeat([0, 0, 1, 0], counts))


@needs_mosaic
@pytest.mark.parametrize("capability", [9.0, 8.0])
def test_attention_refuses_float32_which_tensor_cores_would_round(capability):
    with pytest.raises(ValueError, match=r"bfloat16.*float32.*kernels='auto'"):
        run(Backend("gpu", capability=capability), trees([5], 64, dtype=jnp.float32))


@needs_mosaic
def test_attention_refuses_heads_that_a_small_gpu_has_no_room_for():
    with pytest.raises(ValueError, match=r"shared memory, not of 512.*kernels='auto'"):
        run(Backend("gpu", capability=8.9), trees([5], 512))


@needs_mosaic
def test_packed_prompts_need_no_loop():
    text = lowered_for_a_gpu(Backend("gpu"), packed_prompts([17, 0, 1, 25])).as_text()
    assert ("mosaic_gpu" in text, "stablehlo.while" in text) == (True, False)


@pytest.mark.parametrize(("columns", "loops"), [(132, False), (13_200, True)])
def test_xla_loops_on_a_gpu_only_over_a_large_cache(columns, loops):
    inputs = trees([5], 128) | {"table": np.zeros((1, columns), np.int32)}
    assert ("stablehlo.while" in lowered_for_a_gpu(XLA, inputs).as_text()) == loops


@needs_mosaic
def test_attention_lowers_for_ampere_without_its_compiler(monkeypatch):
    monkeypatch.setattr(jax.extend.backend, "get_default_device", lambda: SimpleNamespace(compute_capability="8.0"))
    assert "mosaic_gpu" in lowered_for_a_gpu(Backend("gpu", capability=8.0), trees([5], 64)).as_text()


@needs_mosaic
def test_verification_lowers_without_a_compiler():
    inputs = selfcheck.verification_inputs(rows=1, nodes=2, vocab=5000)
    traced = jax.jit(partial(block_verify, backend=Backend("gpu"))).trace(**inputs)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 2


@pytest.fixture(scope="module", params=["h100", "a100", exhaustive("l4")])
def chip(request):
    """Of this scope, so that the tests of one chip follow each other and share a process."""
    return request.param


@needs_mosaic
@pytest.mark.compilers
@pytest.mark.parametrize("head_dim", [64, 128, 256, *map(exhaustive, (8, 80, 96, 512))])
def test_attention_compiles_with_the_chips_own_instructions(chip, head_dim):
    if (chip, head_dim) == ("l4", 512):
        pytest.skip("it has too little shared memory")
    [ptx] = compile_for(chip, tree_attention, trees([5, 600], head_dim))
    used = set(re.findall(r"wgmma\.mma_async|mma\.sync|cp\.async\.bulk\.tensor|cp\.async\.wait_group", ptx))
    if chip != "h100":
        assert used == {"mma.sync", "cp.async.wait_group"}
        return
    assert used == {"wgmma.mma_async", "cp.async.bulk.tensor"}
    # The interpreter would not notice if a fence were missing between a store to shared memory and `wgmma`.
    stores = [block for block in ptx.split("$L__BB") if "stmatrix" in block]
    assert [block.rfind("fence.proxy.async") > block.rfind("stmatrix") for block in stores] == [True, True]


@needs_mosaic
@pytest.mark.compilers
@pytest.mark.parametrize("vocab", [151_936, exhaustive(50_257), exhaustive(50)])
def test_verification_compiles_and_reads_as_widely_as_the_rows_are_aligned(chip, vocab):
    inputs = selfcheck.verification_inputs(rows=2, nodes=3, vocab=vocab)
    normalise, residual = compile_for(chip, block_verify, inputs)
    for ptx in (normalise, residual):
        assert "ex2.approx" in ptx
        assert bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)", ptx)) == (vocab != 50_257)
