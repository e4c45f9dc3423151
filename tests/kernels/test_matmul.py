"""The Pallas products: interpreted against NumPy, lowered for a TPU, and compiled for GPUs."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import selfcheck
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import Quantized, grouped_matmul, kernel_for, matmul, quantize
from pallas_kernels.matmul.quantized import levels_of
from pallas_kernels.selfcheck import product_inputs, random_quantized
from tests.kernels.gpus import HOPPER as GPU
from tests.kernels.gpus import compile_for, needs_interpreter, needs_mosaic

TPU = Backend("tpu", interpret=True)
# Bits, group and kind.
FORMS = [(4, 128, "zeros"), (8, 64, "ordered"), (4, 16, "floats"), (8, 32, "floats")]
both = pytest.mark.parametrize(
    "backend", [pytest.param(TPU, id="tpu"), pytest.param(GPU, id="gpu", marks=needs_interpreter)]
)


def widened_type(backend, tile, group_bytes=32):
    """A TPU scales the results of a small tile of tokens, and so never rounds a weight."""
    return jnp.float32 if backend.name == "tpu" and tile <= group_bytes else jnp.bfloat16


def by_hand(x, weights, layer, widened=jnp.bfloat16):
    if isinstance(weights, Quantized):
        weights = (weights.values * weights.scales.astype(np.float32).repeat(32, -1)).astype(widened)
    return x.astype(jnp.bfloat16).astype(np.float64) @ weights[layer].astype(np.float64).T


def in_pallas(function, inputs, backend):
    return bool(re.search("pallas_call|mpmd_map", str(jax.make_jaxpr(partial(function, backend=backend))(**inputs))))


@both
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "counts"),
    [(1, 136, 192, [None]), (5, 64, 4608, [3]), (131, 72, 64, [0, 1, 129])],
    ids=["odd-sizes", "split-and-deep", "two-tiles"],
)
def test_int8_is_multiplied_by_the_scale_of_its_group(backend, tokens, outputs, inputs, counts):
    case = product_inputs((tokens,), outputs, inputs, int8=True, layer=2)
    assert in_pallas(matmul, case, backend)
    for count in counts:
        live = np.arange(tokens) < (tokens if count is None else count)
        expected = by_hand(**case, widened=widened_type(backend, tokens)) * live[:, None]
        np.testing.assert_allclose(matmul(**case, count=count, backend=backend), expected, atol=2e-5)


def test_the_levels_of_floats_are_those_of_their_types():
    fields = np.setdiff1d(np.arange(-128, 128), [-1, 127]).astype(np.int8)  # which are no numbers
    np.testing.assert_array_equal(levels_of(fields, 8, True)[0], fields.view(jnp.float8_e4m3fn).astype(np.float32))
    fields = np.arange(8, dtype=np.int8)
    doubled = 2 * fields.view(jnp.float4_e2m1fn).astype(np.float32)
    np.testing.assert_array_equal(levels_of(fields | -fields << 4, 4, True), [doubled, -doubled])


@pytest.mark.parametrize(
    ("form", "inputs", "tile"),
    [
        *((form, 384, 8) for form in FORMS),
        ((4, 16, "ordered"), 2080, 8),
        ((4, 16, "ordered"), 2080, 16),
        ((8, 32, "floats"), 192, 64),
    ],
    ids=str,
)
def test_a_tpu_unpacks_each_form(form, inputs, tile):
    bits, group, _ = form
    weights = random_quantized(24, inputs, *form)
    x = np.random.default_rng(0).standard_normal((2, tile, inputs), np.float32)
    case = {"x": x, "weights": weights, "layers": np.array([2, -1])}
    assert in_pallas(grouped_matmul, case, TPU)
    assert not in_pallas(grouped_matmul, case, Backend("tpu", except_for=("unpacking_matmul",)))
    matrix = np.asarray(jax.jit(Quantized.dequantized, static_argnums=1)(weights, jnp.float32))
    for backend in (TPU, Backend()):
        widened = matrix.astype(widened_type(backend, tile, group * bits // 8))
        expected = [by_hand(x[0], widened, 2), 0 * x[1, :, :24]]
        np.testing.assert_allclose(
            grouped_matmul(**case, backend=backend), expected, atol=1e-6 * np.abs(expected).max()
        )


@pytest.mark.parametrize("form", FORMS[:2], ids=str)
def test_a_tpu_that_scales_results_equals_the_definition_in_float32(form):
    weights = random_quantized(136, 384, *form, dtype=jnp.float32)
    x = np.random.default_rng(0).standard_normal((13, 384), np.float32)
    expected = matmul(x, weights, 1)
    np.testing.assert_allclose(matmul(x, weights, 1, backend=TPU), expected, atol=1e-6 * np.abs(expected).max())


@needs_interpreter
def test_a_gpu_multiplies_only_live_tokens():
    case = product_inputs((131,), 72, 192, int8=False, layer=1)
    assert in_pallas(matmul, case | {"count": 1}, GPU)
    for count in (0, 77, 131):
        live = (np.arange(131) < count)[:, None]
        got = matmul(**case | {"x": np.where(live, case["x"], np.nan)}, count=count, backend=GPU)
        np.testing.assert_allclose(got, by_hand(**case) * live, atol=2e-5)


@needs_interpreter
def test_a_gpu_splits_a_short_product_along_its_inputs():
    case = product_inputs((3,), 64, 1024, int8=False, layer=2)
    assert "f32[4,8,64]" in str(jax.make_jaxpr(partial(matmul, backend=GPU))(**case))
    np.testing.assert_allclose(matmul(**case, backend=GPU), by_hand(**case), atol=2e-5)


@needs_interpreter
@pytest.mark.parametrize("int8", [False, True])
def test_a_gpus_programs_take_more_lines_where_there_are_enough(int8, monkeypatch):
    from pallas_kernels.matmul import gpu

    monkeypatch.setattr(gpu, "PROGRAMS", 1)
    case = product_inputs((64,), 136, 320, int8=int8, layer=1)
    assert "f32[128,64]" in str(jax.make_jaxpr(partial(matmul, backend=GPU))(**case))
    np.testing.assert_allclose(matmul(**case, backend=GPU), by_hand(**case), atol=2e-5)


@both
@pytest.mark.parametrize("int8", [False, True])
def test_each_tile_has_its_own_layer_or_none(backend, int8):
    case = product_inputs((4, 8), 72, 128, int8=int8)
    for layers in np.array([[2, -1, 0, 0], [1, 2, -1, -1], [-1] * 4]):
        assert in_pallas(grouped_matmul, case | {"layers": layers}, backend)
        product = partial(by_hand, weights=case["weights"], widened=widened_type(backend, 8))
        expected = [product(x, layer=n) * (n >= 0) for x, n in zip(case["x"], layers, strict=True)]
        np.testing.assert_allclose(grouped_matmul(**case, layers=layers, backend=backend), expected, atol=2e-5)


def test_what_has_no_kernel_is_left_to_xla():
    large = product_inputs((256,), 64, 64, int8=False, count=3)
    matrix = jnp.asarray(large["weights"])
    others = [matrix.astype(jnp.float32), matrix[:, :60], quantize(matrix.astype(jnp.float32), 4)]
    others.append(quantize(matrix, 8, 16))
    unstacked = large | {"weights": matrix[0], "count": None}
    for case in unstacked, *(large | {"weights": weights} for weights in others):
        assert not in_pallas(matmul, case, GPU)
    assert not in_pallas(matmul, large, Backend("gpu", except_for=("live_matmul",)))


@pytest.mark.parametrize(("copies", "name"), [(True, "long_matmul"), (False, None)])
def test_a_long_product_takes_the_kernel_only_where_xla_would_copy_the_layer(copies, name, monkeypatch):
    monkeypatch.setattr("pallas_kernels.matmul.XLA_COPIES_LAYERS", copies)
    assert kernel_for(4096, jax.ShapeDtypeStruct((3, 64, 64), jnp.bfloat16), None, GPU) == name


def test_a_gradient_is_the_definitions():
    case = product_inputs((2, 8), 8, 32, int8=False, layers=np.array([1, -1]))

    def gradient(backend):
        return jax.grad(lambda x: jnp.square(grouped_matmul(**case | {"x": x}, backend=backend)).sum())

    assert "pallas_call" not in str(jax.make_jaxpr(gradient(TPU))(case["x"]))
    np.testing.assert_array_equal(gradient(TPU)(case["x"]), gradient(Backend())(case["x"]))


@both
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["short_matmul", "live_matmul", "long_matmul", "quantized_matmul", "unpacking_matmul", "grouped_matmul"]
)
def test_the_checks_of_first_use_pass(backend, name):
    selfcheck.compare(name, backend, jax.devices()[0], selfcheck.Shape(1, 1, 64, jnp.bfloat16))


def either(**inputs):
    return (grouped_matmul if "layers" in inputs else matmul)(**inputs)


def published():
    """Products of Qwen3-8B, Qwen3-30B-A3B and SmolLM2-135M, and a quarter of Qwen3's head, as shapes."""
    shape = jax.ShapeDtypeStruct
    for tokens, outputs, inputs, int8 in [
        ((1,), 4096, 12288, True),
        ((512,), 12288, 4096, True),
        ((16,), 576, 576, False),
        ((256,), 37984, 4096, False),
        ((128, 8), 768, 2048, False),
        ((64, 32), 2048, 768, True),
    ]:
        stack = shape((48, outputs, inputs), jnp.bfloat16)
        weights = jax.eval_shape(partial(quantize, bits=8), stack) if int8 else stack
        common = {"x": shape((*tokens, inputs), jnp.float32), "weights": weights}
        if tokens[1:]:
            yield common | {"layers": shape(tokens[:1], jnp.int32)}
        else:
            yield common | dict.fromkeys(("layer", "count"), shape((), jnp.int32))


def test_they_lower_for_a_tpu():
    names, x = [], jax.ShapeDtypeStruct((16, 4096), jnp.float32)
    for inputs in *published(), *({"x": x, "weights": random_quantized(256, 4096, *form)} for form in FORMS):
        traced = jax.jit(partial(either, backend=Backend("tpu"))).trace(**inputs)
        names += re.findall(r'kernel_name = "(\w+)"', traced.lower(lowering_platforms=("tpu",)).as_text())
    assert names == ["quantized_matmul"] * 2 + ["grouped_matmul"] * 2 + ["unpacking_matmul"] * len(FORMS)


@pytest.mark.parametrize(("tokens", "gathers"), [(8, False), (64, False), (128, True)])
def test_a_tpu_spreads_scales_over_weights_only_for_many_tokens(tokens, gathers):
    weights = random_quantized(128, 256, 4, 128, "zeros")
    traced = jax.jit(partial(matmul, backend=Backend("tpu"))).trace(np.zeros((tokens, 256), np.float32), weights)
    assert ("gather" in str(traced.jaxpr)) == gathers
    assert "unpacking_matmul" in traced.lower(lowering_platforms=("tpu",)).as_text()


@needs_mosaic
@pytest.mark.compilers
@pytest.mark.parametrize("chip", ["h100", "a100", pytest.param("l4", marks=pytest.mark.exhaustive)])
def test_they_compile_for_the_tensor_cores(chip):
    for inputs in published():
        [ptx] = compile_for(chip, either, inputs)
        assert ("wgmma.mma_async" if chip == "h100" else "mma.sync") in ptx
