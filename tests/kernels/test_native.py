"""Every build of the C++ kernels that this processor runs, against the definitions."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import noise, pages
from pallas_kernels.backend import REFERENCE
from pallas_kernels.gated_matmul import gated_matmul
from pallas_kernels.matmul import matmul, matmuls, panel_for, quantize
from pallas_kernels.matmul.native import rounded_inputs
from pallas_kernels.native import library
from pallas_kernels.normalise import normalise
from pallas_kernels.selfcheck import attention_inputs, paged, random_quantized
from pallas_kernels.tree_attention import tree_attention
from tests.kernels.test_matmul import FORMS
from tests.kernels.test_tree_attention import by_row_without_the_rest, sharing_a_block, small

SANITIZED = os.environ.get("SANITIZED_BUILD")
BUILDS = ["sanitized"] if SANITIZED else library.runnable() if library.installed() else []
KINDS = ["float32", "bfloat16", "int8", "int4"]
# Tokens, outputs and inputs: below a vector, between tiles, past a block of inputs, whole steps, and whole tiles.
SHAPES = [(1, 1, 1), (7, 19, 45), (15, 35, 1100), (19, 37, 96), (50, 48, 576)]


@pytest.fixture(params=BUILDS)
def native(request):
    return library.load(request.param, SANITIZED)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def stack_of(kind, outputs, inputs, backend):
    weights = normal(3, outputs, inputs) / inputs**0.5
    if kind.startswith("int"):
        return jax.jit(quantize, static_argnums=(1, 2))(weights, int(kind[3]), panel_for(backend))
    return weights.astype(jnp.dtype(kind))


def test_noise_is_its_definition_which_is_that_of_jax(native):
    keys = jax.random.split(jax.random.key(7), 3)
    words, numbers, ids = jax.random.key_data(keys), np.array([0, 5, 2**31 - 1]), jnp.arange(1000)
    for backend in (native, REFERENCE):
        folded = jax.random.key_data(jax.vmap(jax.random.fold_in)(keys, numbers))
        np.testing.assert_array_equal(noise.fold_in(words, numbers, backend), folded)
        for ours, theirs in [(noise.uniform, jax.random.uniform), (noise.gumbel, jax.random.gumbel)]:
            expected = jax.vmap(partial(theirs, shape=ids.shape))(keys)
            np.testing.assert_array_equal(ours(words, ids, backend), expected)
            some = np.array([[999, 3], [0, 0], [17, 500]])
            np.testing.assert_array_equal(ours(words, some, backend), np.take_along_axis(expected, some, 1))


def test_ci_has_the_native_kernels():
    if not os.environ.get("CI"):
        pytest.skip("elsewhere there may be no compiler")
    assert BUILDS


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), SHAPES)
def test_a_product_is_its_definition_and_no_token_depends_on_another(native, kind, tokens, outputs, inputs):
    x, weights = normal(tokens, inputs), stack_of(kind, outputs, inputs, native)
    whole = np.asarray(matmul(x, weights, 2, tokens, backend=native))
    seen = rounded_inputs(x) if "int" in kind else x
    np.testing.assert_allclose(whole, matmul(seen, weights, 2, tokens), atol=1e-5)
    for count in range(tokens):
        others = np.where(np.arange(tokens)[:, None] < count, x[::-1], np.nan)
        some = np.asarray(matmul(others, weights, 2, count, backend=native))
        np.testing.assert_array_equal(some[:count], whole[::-1][:count])
        assert not some[count:].any()


@pytest.mark.parametrize("kind", KINDS)
def test_products_that_share_an_input_are_their_definition_past_a_block_of_tokens(native, kind):
    x = 3 * normal(137, 64)
    gate = stack_of(kind, 37, 64, native)
    up = jax.tree.map(lambda stack: stack[::-1], gate)
    narrow = stack_of(kind, 5, 64, native)
    apart = [np.asarray(matmul(x, weights, 2, 135, backend=native)) for weights in (gate, up, narrow)]
    np.testing.assert_array_equal(apart[0][130:135], matmul(x[130:135], gate, 2, backend=native))
    for got, wanted in zip(matmuls(x, [gate, up, narrow], 2, 135, backend=native), apart, strict=True):
        np.testing.assert_array_equal(got, wanted)
    gated = np.asarray(gated_matmul(x, gate, up, 2, 135, backend=native))
    np.testing.assert_allclose(gated, jax.nn.silu(apart[0]) * apart[1], rtol=2e-6)
    np.testing.assert_array_equal(gated[130:135], gated_matmul(x[130:135], gate, up, 2, backend=native))


def test_a_huge_input_spoils_only_its_own_group():
    x = normal(2, 70)
    x[0, 3] = 1e4
    error = np.abs(rounded_inputs(x) - x)
    assert error[0, :32].max() > 1
    assert max(error[0, 32:].max(), error[1].max()) < np.abs(x[:, 4:]).max() / 254 * 1.001


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_each_form_of_a_quantised_checkpoint_is_its_definition_whatever_the_other_tokens(native, form):
    x, weights = normal(11, 250), random_quantized(19, 250, *form, panel_for(native), jnp.float32)
    whole, expected = np.asarray(matmul(x, weights, 2, 11, backend=native)), np.asarray(matmul(x, weights, 2, 11))
    np.testing.assert_allclose(whole, expected, atol=1e-4 * np.abs(expected).max())
    for count in range(1, 11):
        np.testing.assert_array_equal(
            np.asarray(matmul(x[::-1], weights, 2, count, backend=native))[:count], whole[::-1][:count]
        )


def test_the_largest_group_cannot_overflow(native):
    weights = random_quantized(16, 128, 8, 128, "zeros", panel_for(native), jnp.float32)
    weights.values[...], weights.zeros[...] = -128, 127
    np.testing.assert_allclose(
        matmul(np.ones((1, 128)), weights, backend=native)[0], -255 * 128 * weights.scales[0, 0], 1e-6
    )


@pytest.mark.parametrize("kind", KINDS)
def test_nan_stays_in_its_token_and_indices_stay_in_range(native, kind):
    x, weights = normal(7, 45), stack_of(kind, 19, 45, native)
    expected = np.array(matmul(x, weights, 2, 7, backend=native))
    x[3, 44] = expected[3] = np.nan
    np.testing.assert_array_equal(matmul(x, weights, 99, 99, backend=native), expected)
    assert not np.any(matmul(x, weights, -5, -5, backend=native))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("panel", [1, 16])
def test_each_weight_is_within_a_level_of_its_own_group(bits, panel):
    weights = normal(19, 96) * np.repeat(np.float32([1000, 1, 0]), 32)
    quantized = jax.jit(quantize, static_argnums=(1, 2))(weights, bits, panel)
    level = np.repeat(np.abs(weights).reshape(19, 3, 32).max(-1), 32, axis=1) / 2 ** (bits - 1)
    error = np.abs(quantized.dequantized() - weights)
    assert (error <= 1.5 * level).all()
    assert error[:, 32:64].mean() < 0.3 * level[:, 32:64].mean()
    np.testing.assert_array_equal(quantized.rows(jnp.array([[18, 3]]))[0], np.asarray(quantized.dequantized())[[18, 3]])


@pytest.mark.parametrize(
    ("width", "dtype", "options"), [(3, "float32", {"centre": True}), (77, "bfloat16", {"offset": 1})]
)
def test_a_norm_is_its_definition(native, width, dtype, options):
    run = partial(normalise, normal(5, width) + 2, normal(3, width).astype(jnp.dtype(dtype)), 1, 4, eps=1e-3, **options)
    np.testing.assert_allclose(run(backend=native), run(), atol=1e-5)


def attend(backend, **inputs):
    return jax.jit(partial(tree_attention, backend=backend))(**inputs)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype"),
    [(9, 3, 64, "bfloat16"), (2, 2, 6, "float32"), (7, 1, 90, "bfloat16"), (2, 1, 512, "float32")],
)
@pytest.mark.parametrize("packed", [False, True])
def test_attention_is_its_definition(native, heads, kv_heads, head_dim, dtype, packed):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "dtype": dtype}
    inputs = attention_inputs([0, 1, 67, 131], **shape, width=7, slots=131)
    inputs["mask"][0, 0] = False
    if packed:
        inputs |= {
            "row_offsets": np.int32([0, 2, 2, 9, 14]),
            "window_start": np.arange(28, dtype=np.int32).reshape(4, 7) * 4,
        }
    (output, log_sum), expected = attend(native, **inputs), attend(REFERENCE, **inputs)
    np.testing.assert_allclose(output, expected[0], atol=1e-5 if dtype == "float32" else 1e-2)
    np.testing.assert_allclose(log_sum, expected[1], atol=1e-5)


def test_pages_change_no_bit_and_a_shared_block_is_its_definition(native):
    inputs, counts = small((5, 0, 70, 9, 3), slots=96), [2, 0, 4, 1, 0]
    np.testing.assert_array_equal(attend(native, **paged(inputs, 6))[0], attend(native, **inputs)[0])
    both = attend(native, **sharing_a_block(inputs, counts)), by_row_without_the_rest(inputs, counts)
    for got, wanted in zip(*both, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_write_is_its_definition_and_skips_lines_out_of_range(native):
    arguments = normal(3, 2, 4, 5).astype(jnp.bfloat16), np.array([23, -1, 0, 24, -7, 9]), normal(6, 5)
    np.testing.assert_array_equal(*(jax.jit(partial(pages.write, backend=x))(*arguments) for x in (native, REFERENCE)))


@pytest.mark.parametrize("start", [0, 30, 62])
def test_a_node_attends_alike_whether_its_ancestors_are_cached_or_in_the_tree(native, start):
    inputs = attention_inputs([61], heads=4, kv_heads=2, head_dim=40, width=9, slots=70, dtype="bfloat16")
    path = [0, 2, 3, 6, 8]  # at positions 61 to 65
    inputs["mask"][0, 8] = np.isin(np.arange(9), [node for i, node in enumerate(path) if 61 + i >= start])
    in_tree = attend(native, **inputs, window_start=np.full((1, 9), start))
    alone = {"queries": inputs["queries"][8:], "mask": np.ones((1, 1, 1), bool), "lengths": np.int32([65])}
    for name in ("keys", "values"):
        inputs[name][:, :, 61:66] = inputs[f"block_{name}"][:, :, path]
        alone |= {name: inputs[name], f"block_{name}": inputs[f"block_{name}"][:, :, 8:]}
    for got, wanted in zip(attend(native, **alone, window_start=np.full((1, 1), start)), in_tree, strict=True):
        np.testing.assert_array_equal(got[0], wanted[8])


def test_gradients_and_vmap_use_the_definition(native):
    x, weights = normal(4, 5, 45), normal(3, 19, 45)

    def loss(weights, backend):
        return jnp.square(jax.vmap(lambda x: matmul(x, weights, 1, backend=backend))(x)).sum()

    np.testing.assert_allclose(jax.grad(loss)(weights, native), jax.grad(loss)(weights, REFERENCE), rtol=1e-5)
    np.testing.assert_allclose(loss(weights, native), loss(weights, REFERENCE), rtol=1e-5)


@pytest.mark.installs
@pytest.mark.parametrize("target", ["this processor", pytest.param("emulated AVX-512", marks=pytest.mark.exhaustive)])
def test_all_of_this_under_the_address_sanitizer(target, tmp_path):
    built, source = tmp_path / "sanitized.so", Path(library.__file__).with_name("kernels.cc")
    flags = "-std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -fsanitize=address -shared -fPIC"
    emulated = ["-mavx2", "-mfma", "-Wno-psabi", "-include", Path(__file__).with_name("emulated.h")]
    choice = ["-march=native"] if target == "this processor" else emulated
    subprocess.run(["g++", *flags.split(), *choice, "-isystem", jax.ffi.include_dir(), source, "-o", built], check=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={x}"], text=True) for x in ("libasan.so", "libstdc++.so")
    ]
    settings = {"LD_PRELOAD": " ".join(map(str.strip, runtimes)), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qxs",
        __file__,
        "-k",
        "sanitized and (definition or range) and not 576 and not vmap",
    ]
    done = subprocess.run(
        command, env=os.environ | settings | {"SANITIZED_BUILD": str(built)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
