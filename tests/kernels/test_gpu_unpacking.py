"""The GPU's product with each form of quantised weights: interpreted against the definition, and compiled."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.matmul import grouped_matmul, kernel_for, matmul
from pallas_kernels.selfcheck import random_quantized
from tests.kernels.gpus import HOPPER, compile_for, needs_interpreter, needs_mosaic
from tests.kernels.test_matmul import either

pytestmark = needs_mosaic
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)

# Bits, group, kind and the type of the scales.
FORMS = {
    "int4": (4, 32, "plain", jnp.bfloat16),
    "AWQ": (4, 128, "zeros", jnp.float32),
    "GPTQ": (4, 64, "ordered", jnp.float32),
    "GPTQ-8": (8, 16, "ordered", jnp.bfloat16),
    "FP8": (8, 128, "floats", jnp.float32),
    "MXFP4": (4, 32, "floats", jnp.bfloat16),
    "NVFP4": (4, 16, "floats", jnp.float32),
}


def weights_in(form, outputs, inputs):
    bits, group, kind, scale_type = FORMS[form]
    weights = random_quantized(outputs, inputs, bits, group, "zeros" if kind == "plain" else kind)
    weights = replace(weights, scales=weights.scales.astype(scale_type))
    return replace(weights, zeros=None) if kind == "plain" else weights


def tokens(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_equals_the_definition(product, *operands):
    assert "mpmd_map" in str(jax.make_jaxpr(partial(product, backend=HOPPER))(*operands))
    expected = product(*operands)
    np.testing.assert_allclose(product(*operands, backend=HOPPER), expected, atol=1e-6 * np.abs(expected).max())


@needs_interpreter
@pytest.mark.parametrize(
    "form", ["int4", "AWQ", "FP8", "NVFP4", exhaustive("GPTQ"), exhaustive("GPTQ-8"), exhaustive("MXFP4")]
)
def test_each_form_equals_the_definition(form):
    assert_equals_the_definition(matmul, tokens(3, 384), weights_in(form, 72, 384), 2)


@needs_interpreter
def test_each_tile_of_experts_has_its_own_layer_and_order():
    assert_equals_the_definition(grouped_matmul, tokens(3, 8, 128), weights_in("GPTQ", 64, 128), np.array([2, -1, 1]))


@needs_interpreter
def test_prefill_takes_a_group_in_several_steps(monkeypatch):
    from pallas_kernels.matmul import gpu

    monkeypatch.setattr(gpu, "PROGRAMS", 1)
    weights = weights_in("AWQ", 128, 256)
    assert gpu.Tiling.of(tokens(2, 128, 256), weights, HOPPER, full=True).depth < weights.group
    assert_equals_the_definition(matmul, tokens(130, 256), weights, 1)


@needs_interpreter
def test_each_split_of_the_inputs_reads_its_own_groups():
    from pallas_kernels.matmul import gpu

    weights = weights_in("AWQ", 64, 2048)
    assert gpu.Tiling.of(tokens(1, 8, 2048), weights, HOPPER, full=True).splits == 2
    assert_equals_the_definition(matmul, tokens(1, 2048), weights, 1)


@pytest.mark.parametrize("form", FORMS)
def test_passes_of_every_size_take_the_kernel_unless_it_failed_its_check(form):
    weights = weights_in(form, 64, 128)
    for size in (1, 256, 4096):
        assert kernel_for(size, weights, None, Backend("gpu")) == "unpacking_matmul"
    assert kernel_for(1, weights, None, Backend("gpu", except_for=("unpacking_matmul",))) is None


@pytest.mark.parametrize(("bits", "shift"), [(8, 0), (4, 0), (4, 4)])
def test_every_field_of_every_byte_is_converted_exactly(bits, shift):
    from pallas_kernels.matmul.gpu_unpacking import biased_field

    values = np.arange(-128, 128, dtype=np.int8)
    biased, bias = biased_field(jnp.asarray(values), bits, shift)
    np.testing.assert_array_equal(biased - bias, values << 8 - bits - shift >> 8 - bits)


@pytest.fixture(scope="module", params=["h100", "l4", "a100"])
def chip(request):
    """Of this scope, so that the tests of one chip follow each other and share a process."""
    return request.param


@pytest.mark.compilers
@pytest.mark.exhaustive  # the budgets compile the commonest forms in CI
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tile", [8, 128])
def test_each_form_compiles_for_the_tensor_cores(chip, form, tile):
    inputs = {"x": tokens(48, tile, 1024), "weights": weights_in(form, 256, 1024), "layers": np.zeros(48, np.int32)}
    [ptx] = compile_for(chip, either, inputs)
    assert ("wgmma.mma_async" if chip == "h100" else "mma.sync") in ptx
    assert ("e4m3x2" in ptx) == (form == "FP8" and chip != "a100")
