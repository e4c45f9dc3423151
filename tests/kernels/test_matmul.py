"""The Pallas products: interpreted against NumPy, lowered for a TPU, and compiled for GPUs."""

import os
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import selfcheck
from pallas_kernels.backend import OLDEST_JAX_FOR_GPU, Backend
from pallas_kernels.matmul import Quantized, grouped_matmul, matmul, quantize
from pallas_kernels.selfcheck import product_inputs

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX_FOR_GPU, reason="this jax is too old for the GPU's")
TPU, GPU = Backend("tpu", interpret=True), Backend("gpu", interpret=True)
both = pytest.mark.parametrize(
    "backend", [pytest.param(TPU, id="tpu"), pytest.param(GPU, id="gpu", marks=needs_mosaic)]
)


def by_hand(x, weights, layer):
    if isinstance(weights, Quantized):
        weights = (weights.values * weights.scales.astype(np.float32).repeat(32, -1)).astype(jnp.bfloat16)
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
        expected = by_hand(**case) * (np.arange(tokens) < (tokens if count is None else count))[:, None]
        np.testing.assert_allclose(matmul(**case, count=count, backend=backend), expected, atol=2e-5)


@needs_mosaic
def test_a_gpu_multiplies_only_live_tokens():
    case = product_inputs((131,), 72, 192, int8=False, layer=1)
    assert in_pallas(matmul, case | {"count": 1}, GPU)
    for count in (0, 77, 131):
        live = (np.arange(131) < count)[:, None]
        got = matmul(**case | {"x": np.where(live, case["x"], np.nan)}, count=count, backend=GPU)
        np.testing.assert_allclose(got, by_hand(**case) * live, atol=2e-5)


@needs_mosaic
def test_a_gpu_splits_a_short_product_along_its_inputs():
    case = product_inputs((3,), 64, 1024, int8=False, layer=2)
    assert "f32[4,8,64]" in str(jax.make_jaxpr(partial(matmul, backend=GPU))(**case))
    np.testing.assert_allclose(matmul(**case, backend=GPU), by_hand(**case), atol=2e-5)


@needs_mosaic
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
        expected = [by_hand(x, case["weights"], n) * (n >= 0) for x, n in zip(case["x"], layers, strict=True)]
        np.testing.assert_allclose(grouped_matmul(**case, layers=layers, backend=backend), expected, atol=2e-5)


def test_what_has_no_kernel_is_left_to_xla():
    large = product_inputs((256,), 64, 64, int8=False, count=3)
    matrix = jnp.asarray(large["weights"])
    others = [matrix.astype(jnp.float32), matrix[:, :60], quantize(matrix, 4), quantize(matrix, 8, 16)]
    for case in large | {"count": None}, *(large | {"weights": weights} for weights in others):
        assert not in_pallas(matmul, case, GPU)
    assert not in_pallas(matmul, large, Backend("gpu", except_for=("live_matmul",)))


def test_a_gradient_is_the_definitions():
    case = product_inputs((2, 8), 8, 32, int8=False, layers=np.array([1, -1]))

    def gradient(backend):
        return jax.grad(lambda x: jnp.square(grouped_matmul(**case | {"x": x}, backend=backend)).sum())

    assert "pallas_call" not in str(jax.make_jaxpr(gradient(TPU))(case["x"]))
    np.testing.assert_array_equal(gradient(TPU)(case["x"]), gradient(Backend())(case["x"]))


@needs_mosaic
def test_amperes_conversion_is_exact():
    from pallas_kernels.matmul.gpu import as_float

    levels = np.arange(-128, 128, dtype=np.int8)
    np.testing.assert_array_equal(as_float(jnp.asarray(levels)), levels)


@both
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["short_matmul", "live_matmul", "quantized_matmul", "grouped_matmul"])
def test_the_checks_of_first_use_pass(backend, name):
    selfcheck.compare(name, backend, jax.devices()[0], selfcheck.Shape(1, 1, 64, jnp.bfloat16))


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
        indices = [shape(tokens[:1], jnp.int32)] if tokens[1:] else [shape((), jnp.int32)] * 2
        yield grouped_matmul if tokens[1:] else matmul, (shape((*tokens, inputs), jnp.float32), weights, *indices)


def test_they_lower_for_a_tpu():
    names = []
    for function, arguments in published():
        traced = jax.jit(partial(function, backend=Backend("tpu"))).trace(*arguments)
        names += re.findall(r'kernel_name = "(\w+)"', traced.lower(lowering_platforms=("tpu",)).as_text())
    assert names == ["quantized_matmul"] * 2 + ["grouped_matmul"] * 2


def compile_published(chip):
    from jspec.parallel.mesh import make_mesh
    from jspec.parallel.topology import absent_devices

    [device] = absent_devices(f"{chip}:1")
    mesh = make_mesh(None, [device])
    sharding = jax.NamedSharding(mesh, jax.P())
    for function, arguments in published():
        own = partial(function, backend=Backend.pallas(device))
        manual = jax.shard_map(own, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        with jax.default_device(device):
            program = jax.jit(manual, in_shardings=sharding).lower(*arguments).compile()
        x, weights, *_ = arguments
        activations = x.size // x.shape[-1] * sum(weights.shape[1:]) * 4
        assert program.memory_analysis().temp_size_in_bytes < activations + np.prod(weights.shape[1:]) / 2, "a copy"


@needs_mosaic
@pytest.mark.compilers
@pytest.mark.parametrize(
    ("chip", "target", "instruction"),
    [
        ("h100", "sm_90", "wgmma.mma_async"),
        ("a100", "sm_80", "mma.sync"),
        pytest.param("l4", "sm_89", "mma.sync", marks=pytest.mark.exhaustive),
    ],
)
def test_they_compile_to_ptx_and_copy_no_weights(chip, target, instruction):
    """In a process of its own, because Mosaic keeps to the first chip that it is shown."""
    script = f"from {__name__} import compile_published; compile_published({chip!r})"
    environment = os.environ | {"MOSAIC_GPU_DUMP_PTX": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    _, *kernels = done.stdout.split(".target ")
    assert [ptx.startswith(target) and instruction in ptx for ptx in kernels] == [True] * 6
