from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import pytest

from jspec.checkpoints.placing import choose_dtype
from jspec.parallel.kernels import choose_backend
from pallas_kernels import selfcheck
from pallas_kernels.backend import XLA, Backend

choose = partial(choose_backend, heads=9, kv_heads=3, head_dim=64, dtype=jnp.float32)


@dataclass(frozen=True)
class Device:
    platform: str
    device_kind: str
    compute_capability: str = ""


def test_a_t4_gets_xla_and_float32_and_is_told_once(caplog):
    t4 = Device("gpu", "Tesla T4", "7.5")
    assert choose("auto", t4) == choose("auto", t4) == XLA
    assert choose_dtype("auto", {"torch_dtype": "bfloat16"}, t4) == jnp.float32
    assert [message.split(":")[0] for message in caplog.messages] == ["Using XLA", "Using float32"]
    with pytest.raises(ValueError, match="Ampere"):
        choose("pallas", t4)


def test_auto_falls_back_when_the_check_fails_and_pallas_never_does(monkeypatch, caplog):
    def compare(backend, device, **shape):
        assert device.device_kind != "broken", "tree_attention differs"

    monkeypatch.setattr(selfcheck, "compare", compare)
    monkeypatch.setattr(selfcheck, "slower_than_xla", lambda *_, **__: [])
    assert choose("auto", Device("gpu", "L4", "8.9")) == Backend("gpu")
    assert choose("auto", Device("tpu", "broken")) == XLA
    assert "tree_attention differs" in caplog.text
    assert choose("pallas", Device("tpu", "broken")) == Backend("tpu")


def test_auto_falls_back_when_the_check_fails_on_another_process(monkeypatch, caplog):
    monkeypatch.setattr(selfcheck, "compare", lambda *_, **__: None)
    monkeypatch.setattr(selfcheck, "slower_than_xla", lambda *_, **__: [])
    monkeypatch.setattr("jspec.parallel.hosts.anywhere", lambda flags: flags | [True, False, False])
    assert choose("auto", Device("tpu", "sound")) == XLA
    assert "on another process" in caplog.text


def test_auto_leaves_a_kernel_that_loses_to_xla(monkeypatch, caplog):
    monkeypatch.setattr(selfcheck, "compare", lambda *_, **__: None)
    monkeypatch.setattr(selfcheck, "slower_than_xla", lambda *_, **__: ["block_verify"])
    backend = choose("auto", Device("gpu", "A100", "8.0"))
    assert (backend.of("tree_attention").name, backend.of("block_verify").name) == ("gpu", "xla")
    assert "Using XLA for block_verify" in caplog.text


@pytest.mark.slow
def test_a_kernel_loses_by_its_time_against_xlas(monkeypatch):
    times = iter([{"own": 1.0, "xla": 1.0}, {"own": 2.0, "xla": 1.0}])
    monkeypatch.setattr(selfcheck, "race", lambda laps: all(lap() > 0 for lap in laps.values()) and next(times))
    shape = {"heads": 2, "kv_heads": 1, "head_dim": 8, "dtype": jnp.float32}
    assert selfcheck.slower_than_xla(XLA, jax.devices()[0], **shape) == ["block_verify"]
