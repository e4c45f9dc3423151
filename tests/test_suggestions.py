import pytest

from jspec import generate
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


def test_the_published_drafters_are_those_of_the_presets():
    choice = suggest(Device("tpu", "TPU v5 lite"))
    for method in ("EAGLE-3", "DFlash", "DSpark"):
        preset = generate.parser().values(["--config", f"qwen3-4b-{method.replace('-', '').lower()}"])
        assert (preset["model"], preset["drafter"]) == (choice.model, choice.methods[method])
        assert preset["chat_template_kwargs"] == choice.options["chat_template_kwargs"]
