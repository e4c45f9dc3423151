from types import SimpleNamespace

import pytest

from jspec import generate
from jspec.methods.known import known_drafter
from jspec.runtime import host_memory
from jspec.suggestions import suggest
from tests.parallel.test_kernels import Device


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
        (Device("gpu", "Tesla T4", "7.5"), 11.8, "Qwen3-4B", "int4"),
        (Device("tpu", "TPU v5 lite"), 16.9, "Qwen3-8B", "int8"),
        (Device("gpu", "NVIDIA A100", "8.0"), 31.8, "Qwen3-14B", "int8"),
        (Device("gpu", "NVIDIA H100", "9.0"), 63.7, "Qwen3-14B", None),
    ],
)
def test_the_largest_model_follows_the_memory(device, gigabytes, model, quantize, monkeypatch):
    monkeypatch.setattr(host_memory, "total_bytes", lambda: gigabytes * 1e9)
    device = SimpleNamespace(**vars(device), memory_stats=lambda: {"bytes_limit": gigabytes * 1e9})
    choice = suggest(device, largest=True)
    assert (choice.model.split("/")[1], choice.settings.get("quantize")) == (model, quantize)
    assert known_drafter(choice.model) or "360M" in model


def test_the_published_drafters_are_those_of_the_presets():
    choice = suggest(Device("tpu", "TPU v5 lite"))
    for method in ("EAGLE-3", "DFlash", "DSpark"):
        preset = generate.parser().values(["--config", f"qwen3-4b-{method.replace('-', '').lower()}"])
        assert (preset["model"], preset["drafter"]) == (choice.model, choice.methods[method])
        assert preset["chat_template_kwargs"] == choice.options["chat_template_kwargs"]
