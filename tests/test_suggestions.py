import json
from types import SimpleNamespace

import jax
import pytest

from jspec import generate
from jspec.checkpoints.config import transformer_config
from jspec.interface.preparation import drafter_quantization
from jspec.methods.known import known_drafter
from jspec.methods.loading import DrafterSource
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement, make_mesh
from jspec.parallel.traits import BY_PLATFORM, CPU, GPU, TPU
from jspec.runtime import host_memory
from jspec.suggestions import suggest
from pallas_kernels.backend import OLDEST_JAX_FOR_GPU, XLA, Backend
from tests.helpers import TINY
from tests.parallel.test_kernels import Device


def with_memory(device, gigabytes):
    return SimpleNamespace(**vars(device), memory_stats=lambda: {"bytes_limit": gigabytes * 1e9})


@pytest.mark.parametrize(
    ("device", "size"),
    [
        (Device("cpu", "cpu"), "360M"),
        (Device("gpu", "Tesla T4", "7.5"), "1.7B"),
        (Device("gpu", "NVIDIA L4", "8.9"), "4B"),
        (Device("tpu", "TPU v5 lite"), "4B"),
    ],
)
def test_each_device_gets_a_model_that_it_can_hold(device, size):
    assert f"-{size}" in suggest(device).model


@pytest.mark.parametrize(
    ("device", "gigabytes", "model", "quantize"),
    [
        (Device("cpu", "cpu"), 4, "SmolLM2-360M-Instruct", None),
        (Device("cpu", "cpu"), 13, "SmolLM2-1.7B-Instruct", None),
        (Device("gpu", "Tesla T4", "7.5"), 11.8, "Qwen3-4B", None),
        (Device("gpu", "GTX 1080", "6.1"), 6.4, "SmolLM2-1.7B-Instruct", None),
        (Device("tpu", "TPU v5 lite"), 16.9, "Qwen3-4B", None),
        (Device("tpu", "TPU v6 lite"), 33.5, "Qwen3-8B", None),
        (Device("gpu", "AMD Radeon", "gfx1100"), 17.8, "Qwen3-4B", None),
        (Device("gpu", "NVIDIA L4", "8.9"), 17.8, "Qwen3-8B", "int8"),
        (Device("gpu", "NVIDIA RTX 4080", "8.9"), 12.7, "Qwen3-8B", "int4"),
        (Device("gpu", "NVIDIA A100", "8.0"), 31.8, "Qwen3-14B", "int8"),
        (Device("gpu", "NVIDIA H100", "9.0"), 63.7, "Qwen3-14B", None),
    ],
)
def test_the_largest_model_follows_the_memory(device, gigabytes, model, quantize, monkeypatch):
    monkeypatch.setattr(host_memory, "total_bytes", lambda: gigabytes * 1e9)
    monkeypatch.setattr(jax, "__version_info__", OLDEST_JAX_FOR_GPU)
    choice = suggest(with_memory(device, gigabytes), largest=True)
    assert (choice.model.split("/")[1], choice.settings.get("quantize")) == (model, quantize)
    assert known_drafter(choice.model) or "360M" in model


def test_a_jax_without_the_gpus_kernels_gets_nothing_quantised(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    choice = suggest(with_memory(Device("gpu", "NVIDIA L4", "8.9"), 17.8), largest=True)
    assert (choice.model, choice.settings["quantize"]) == ("Qwen/Qwen3-4B", None)


@pytest.mark.parametrize(
    ("backend", "dtype", "quantize"),
    [
        (Backend("native"), "bfloat16", "int8"),
        (Backend("gpu"), "bfloat16", "int8"),
        (Backend("gpu", except_for=("quantized_matmul",)), "bfloat16", None),
        (Backend("gpu"), "float32", None),
        (Backend("tpu"), "bfloat16", None),
        (XLA, "float16", None),
    ],
)
def test_a_drafter_is_quantised_only_where_a_kernel_makes_that_fast(backend, dtype, quantize):
    target = Transformer(transformer_config(TINY), dtype, Placement(make_mesh(), backend))
    assert drafter_quantization(target, "auto") == quantize


@pytest.mark.parametrize(
    ("traits", "layers", "chosen"), [(CPU, 3, "Vanilla"), (GPU, 2, "Vanilla"), (GPU, 3, "Recycle"), (TPU, 4, "Recycle")]
)
def test_auto_leaves_a_draft_model_as_deep_as_its_target_to_cpus(traits, layers, chosen, tmp_path, monkeypatch, caplog):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"num_hidden_layers": layers}))
    monkeypatch.setattr("jspec.methods.loading.known_drafter", lambda _: (str(tmp_path), "the table says so"))
    monkeypatch.setitem(BY_PLATFORM, "cpu", traits)
    target = Transformer(transformer_config(TINY | {"num_hidden_layers": 3}), "float32", Placement(make_mesh()))
    assert type(DrafterSource("auto").load(target, weights=False)).__name__ == chosen
    assert ("it would not pay" in caplog.text) == (chosen == "Recycle")


def test_the_published_drafters_are_those_of_the_presets():
    choice = suggest(Device("tpu", "TPU v5 lite"))
    for method in ("EAGLE-3", "DFlash", "DSpark"):
        preset = generate.parser().values(["--config", f"qwen3-4b-{method.replace('-', '').lower()}"])
        assert (preset["model"], preset["drafter"]) == (choice.model, choice.methods[method])
        assert preset["chat_template_kwargs"] == choice.options["chat_template_kwargs"]
