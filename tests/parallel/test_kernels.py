from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.checkpoints.placing import choose_dtype
from jspec.parallel.kernels import choose_backend
from pallas_kernels import selfcheck
from pallas_kernels.backend import OLDEST_JAX_FOR_GPU, XLA, Backend

choose = partial(choose_backend, heads=9, kv_heads=3, head_dim=64, dtype=jnp.float32)


@dataclass(frozen=True)
class Device:
    platform: str
    device_kind: str
    compute_capability: str = ""


def test_a_t4_gets_xla_and_float16_and_is_told_once(caplog):
    t4 = Device("gpu", "Tesla T4", "7.5")
    assert choose("auto", t4) == choose("auto", t4) == XLA
    assert choose_dtype("auto", {"torch_dtype": "bfloat16"}, t4) == jnp.float16
    assert [message.split(":")[0] for message in caplog.messages] == ["Using XLA"]
    with pytest.raises(ValueError, match="Ampere"):
        choose("pallas", t4)


@pytest.fixture
def sound(monkeypatch):
    """Every kernel passes, on a jax that is new enough."""
    monkeypatch.setattr(jax, "__version_info__", OLDEST_JAX_FOR_GPU)
    monkeypatch.setattr(selfcheck, "compare", lambda *_: None)
    monkeypatch.setattr(selfcheck, "slower_than_xla", lambda *_: False)


def test_an_old_jax_gets_xla_on_a_gpu_and_is_told_once(monkeypatch, caplog):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    gpu = Device("gpu", "H100 on an old jax", "9.0")
    assert choose("auto", gpu) == choose("auto", gpu) == XLA
    [message] = caplog.messages
    assert "need jax 0.1" in message
    with pytest.raises(ValueError, match="need jax"):
        choose("pallas", gpu)


@pytest.mark.parametrize(
    ("capability", "instruction"), [("8.0", "mma"), ("8.9", "mma"), ("9.0", "wgmma"), ("12.0", "mma")]
)
def test_the_instruction_follows_the_device(sound, capability, instruction):
    backend = choose("auto", Device("gpu", "any", capability))
    assert (backend.name, backend.instruction, backend.except_for) == ("gpu", instruction, ())


@pytest.mark.parametrize("error", [AssertionError("it differs"), NotImplementedError("no lowering\nat length")])
def test_auto_drops_only_the_kernel_that_fails_and_pallas_drops_none(sound, monkeypatch, caplog, error):
    def compare(name, *_):
        if name == "tree_attention":
            raise error

    monkeypatch.setattr(selfcheck, "compare", compare)
    device = Device("tpu", type(error).__name__)
    assert choose("auto", device) == Backend("tpu", except_for=("tree_attention",))
    [message] = caplog.messages
    assert message.startswith("Using XLA for tree_attention")
    assert message.endswith(f"({str(error).splitlines()[0]}).")
    assert choose("pallas", device) == Backend("tpu")


def test_auto_drops_a_kernel_that_fails_on_another_process(sound, monkeypatch, caplog):
    monkeypatch.setattr("jspec.parallel.hosts.anywhere", lambda flags: flags | (np.arange(len(flags)) == 0))
    assert choose("auto", Device("tpu", "sound")).except_for == ("tree_attention",)
    assert "another process" in caplog.text


def test_auto_leaves_a_kernel_that_loses_to_xla(sound, monkeypatch, caplog):
    monkeypatch.setattr(selfcheck, "slower_than_xla", lambda name, *_: name == "block_verify")
    backend = choose("auto", Device("gpu", "A100", "8.0"))
    assert (backend.of("tree_attention").name, backend.of("block_verify").name) == ("gpu", "xla")
    assert "Using XLA for block_verify" in caplog.text


@pytest.mark.slow
def test_a_kernel_loses_by_its_time_against_xlas(monkeypatch):
    times = iter([{"own": 1.0, "xla": 1.0}, {"own": 2.0, "xla": 1.0}])
    monkeypatch.setattr(selfcheck, "race", lambda laps: all(lap() > 0 for lap in laps.values()) and next(times))
    where = XLA, jax.devices()[0], selfcheck.Shape(2, 1, 8, jnp.float32)
    assert [selfcheck.slower_than_xla(name, *where) for name in ("tree_attention", "block_verify")] == [False, True]
