"""By default a model holds the numbers that its checkpoint stores."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.checkpoints.lora import rounded_without_bias
from jspec.checkpoints.placing import _kernels_for_float16, choose_dtype, place
from jspec.checkpoints.stored import in_memory
from jspec.checkpoints.updating import Version
from jspec.models.weights import to_tensors
from jspec.parallel.kernels import choose_backend
from pallas_kernels.backend import XLA, Backend
from tests.helpers import full_logits, random_model, read_checkpoint, write_checkpoint, write_model
from tests.parallel.test_kernels import Device
from tests.parity import make, make_quantized

H100, TPU = Device("gpu", "NVIDIA H100", "9.0"), Device("tpu", "TPU v5 lite")
T4 = Device("gpu", "Tesla T4", "7.5")


def stored_as(folder, dtype, stated):
    config, tensors = read_checkpoint(write_model(folder))
    tensors = {name: x.astype(dtype) for name, x in tensors.items()}
    write_checkpoint(folder, config | {"dtype": stated}, tensors)
    return tensors


def assert_holds(model, tensors):
    for name, value in to_tensors(model).items():
        stored = tensors.get(name, tensors.get(f"model.{name}"))
        np.testing.assert_array_equal(value.astype(np.float32), stored.astype(np.float32), name)


@pytest.mark.parametrize(
    ("stored", "stated", "held"),
    [
        ("float16", "float16", "float32"),
        ("float16", "bfloat16", "float32"),
        ("float16", None, "float32"),
        ("float32", "bfloat16", "float32"),
        ("bfloat16", "float16", "bfloat16"),
        ("bfloat16", None, "bfloat16"),
        ("bfloat16", "float32", "float32"),
    ],
)
def test_the_tensors_values_are_kept_whatever_the_config_states(stored, stated, held, tmp_path, caplog):
    tensors = stored_as(tmp_path, jnp.dtype(stored), stated)
    model = jspec.load_model(tmp_path)
    assert model.dtype == held
    assert_holds(model, tensors)
    assert not caplog.messages


def test_bfloat16_may_be_asked_for(tmp_path):
    tensors = stored_as(tmp_path, np.float16, "float16")
    rounded = {name: x.astype(jnp.bfloat16) for name, x in tensors.items()}
    assert_holds(jspec.load_model(tmp_path, dtype="bfloat16"), rounded)


def test_a_gpu_keeps_float16s_values_and_a_tpu_says_what_it_takes(caplog):
    assert choose_dtype("auto", {"torch_dtype": "float16"}, H100) == jnp.float32
    assert not caplog.messages
    assert choose_dtype("auto", {"torch_dtype": "float16"}, TPU) == jnp.bfloat16
    [message] = caplog.messages
    assert "a TPU has no float16" in message


@pytest.mark.parametrize(("stored", "held"), [("bfloat16", "float16"), ("float16", "float16"), ("float32", "float32")])
def test_a_t4_takes_float16_for_16_bits(stored, held):
    assert choose_dtype("auto", {"dtype": stored}, T4) == held


def test_float16_runs_on_xla_and_its_drafter_takes_it_too(tmp_path, caplog):
    tensors = stored_as(tmp_path, np.float16, "float16")
    _kernels_for_float16.cache_clear()
    model = jspec.load_model(tmp_path, dtype="float16")
    assert (model.dtype, model.placement.backend) == ("float16", XLA)
    assert_holds(model, tensors)
    assert jspec.load_drafter(tmp_path, model).model.dtype == "float16"
    [message] = caplog.messages
    assert "take no float16" in message


def test_float16_is_refused_where_it_cannot_run():
    layer = random_model().config.layer
    with pytest.raises(ValueError, match="a TPU has no float16: use 'bfloat16'"):
        place(layer, "float16", SimpleNamespace(local_devices=[TPU]), "auto")
    with pytest.raises(ValueError, match="take no float16: use kernels='xla'"):
        place(layer, "float16", SimpleNamespace(local_devices=[H100]), "pallas")


@pytest.mark.parametrize("weight", [70144, -70144])
def test_a_weight_that_float16_cannot_hold_is_refused(weight, tmp_path):
    tensors = stored_as(tmp_path, jnp.bfloat16, "bfloat16")
    tensors["lm_head.weight"][5, 7] = weight
    write_checkpoint(tmp_path, read_checkpoint(tmp_path)[0], tensors)
    with pytest.raises(ValueError, match=r"70144, and float16 ends at 65504: use dtype='float32'"):
        jspec.load_model(tmp_path, dtype="float16", kernels="xla")


def test_an_adapters_small_change_survives_rounding_to_float16():
    exact = np.full((200, 200), 1.5 + 2e-4, np.float32)
    merged = rounded_without_bias(in_memory(exact), "name", np.float16).whole().astype(float)
    assert set(merged.ravel()) == {1.5, 1.5 + 2**-10}
    assert np.mean(merged - 1.5) == pytest.approx(2e-4, rel=0.2)


def test_a_gpu_with_kernels_runs_a_quantised_float16_checkpoint_in_bfloat16(monkeypatch, caplog):
    raw = {"torch_dtype": "float16", "quantization_config": {"quant_method": "awq"}}
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert choose_dtype("auto", raw, H100) == jnp.float32
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert choose_dtype("auto", raw, H100) == jnp.bfloat16
    [message] = caplog.messages
    assert "drops three bits" in message


def test_a_float16_awq_checkpoint_keeps_its_embedding_and_stays_narrow(tmp_path):
    make_quantized.write("awq", tmp_path)
    config, tensors = read_checkpoint(tmp_path)
    for name in [name for name in tensors if name.endswith(".weight")]:
        tensors[name] = (tensors[name].astype(np.float32) * 1.003).astype(np.float16)  # uses the last three bits
    model = jspec.load_model(write_checkpoint(tmp_path, config | {"dtype": "float16"}, tensors))
    np.testing.assert_array_equal(model.embed_tokens.weight[...], tensors["model.embed_tokens.weight"])
    matrix = model.layers.mlp.up_proj.weight[...]
    assert (matrix.bits, matrix.dtype, matrix.scales.dtype) == (4, jnp.float32, jnp.float32)


@pytest.mark.slow
def test_float32_norms_and_routers_in_a_bfloat16_file_stay_float32(tmp_path):
    config, tensors, _ = make.load("moe-qwen3")
    # With every expert chosen, rounding cannot change the choice.
    config["num_experts_per_tok"] = len(tensors["model.layers.0.mlp.gate.weight"])
    tensors = {
        name: x * np.float32(1.001) if "norm" in name or ".gate." in name else x.astype(jnp.bfloat16)
        for name, x in tensors.items()
    }
    model = jspec.load_model(write_checkpoint(tmp_path, config | {"dtype": "bfloat16"}, tensors))
    assert model.dtype == model.layers.mlp.up_proj.dtype == jnp.bfloat16
    for held in (model, Version.first(model, None, True).updated(tmp_path).target):
        np.testing.assert_array_equal(held.layers.mlp.router[0], tensors["model.layers.0.mlp.gate.weight"])
        np.testing.assert_array_equal(held.norm.weight[...], tensors["model.norm.weight"])
    expected = full_logits(jspec.load_model(tmp_path, dtype="float32"), np.arange(6))
    np.testing.assert_allclose(full_logits(model, np.arange(6)), expected, atol=0.05 * np.abs(expected).max())


def test_an_amd_gpu_runs_bfloat16_on_xla():
    amd = Device("gpu", "AMD Instinct MI300X", "gfx942")
    shape = {"heads": 8, "kv_heads": 2, "head_dim": 64, "dtype": jnp.bfloat16}
    assert choose_dtype("auto", {"dtype": "bfloat16"}, amd) == jnp.bfloat16
    assert choose_backend("auto", amd, **shape) == XLA
    with pytest.raises(ValueError, match=r"NVIDIA GPU .* MI300X: use kernels='xla'"):
        choose_backend("pallas", amd, **shape)
    with pytest.raises(ValueError, match="need an NVIDIA GPU"):
        Backend.pallas(amd)
