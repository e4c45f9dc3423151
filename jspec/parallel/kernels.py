"""Chooses the kernels' back end from the mesh's devices."""

import dataclasses
import functools
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jspec.parallel import hosts
from jspec.parallel.mesh import Placement
from jspec.runtime import disk_cache
from jspec.runtime.validation import first_line
from pallas_kernels import selfcheck
from pallas_kernels.backend import XLA, Backend
from pallas_kernels.native import library

log = logging.getLogger("jspec")

KERNELS = ("tree_attention", "block_verify")


def predates_ampere(device: jax.Device) -> bool:
    """Such a GPU (a T4, say) has neither bfloat16 nor Triton."""
    return device.platform == "gpu" and float(getattr(device, "compute_capability", 0)) < 8


@functools.cache
def native_backend(device: jax.Device) -> Backend:
    """The fastest build that this processor runs, if it matches the definitions. Otherwise it says why, once."""
    backend, cause = XLA, None
    # Builds round differently, so all processes take the same.
    lacking = hosts.anywhere(np.array([build not in library.runnable() for build in library.BUILDS]))
    try:
        if lacking.all():
            raise OSError("jspec was installed without its native kernels: install it again with a C++17 compiler")
        backend = library.load([*itertools.compress(library.BUILDS, ~lacking)][-1])
        built = library.installed()[backend.build]
        with ThreadPoolExecutor(1) as pool:  # the caller may be tracing, which another thread is not
            key = f"{built} of {built.stat().st_mtime} is right"
            pool.submit(disk_cache.measured, key, lambda: selfcheck.native(backend, device)).result()
    except Exception as error:  # jax may refuse a library in any way, and XLA still gives the right answer
        cause = first_line(error) or type(error).__name__
    if hosts.anywhere(np.array([cause is not None]))[0]:
        log.warning("Using XLA, which is several times slower on a CPU: %s.", cause or "another process has to")
        return XLA
    return backend


def describe(placement: Placement) -> str:
    """The devices and the kernels, for a person to read."""
    backend, count = placement.backend, placement.mesh.size
    kernels = {"native": f"native {backend.build}", "tpu": "Pallas", "gpu": "Pallas"}.get(backend.name, "XLA")
    kernels = "interpreted " * backend.interpret + kernels + " kernels"
    kernels += "".join(f", XLA for {name}" for name in backend.except_for)
    return f"{count} x " * (count > 1) + f"{placement.device.device_kind}, {kernels}"


@functools.cache
def choose_backend(
    kernels: str, device: jax.Device, *, heads: int, kv_heads: int, head_dim: int, dtype: DTypeLike
) -> Backend:
    """`pallas` never falls back. `auto` takes each kernel that is right and no slower here, else says why, once."""
    if kernels not in ("auto", "xla", "pallas"):
        raise ValueError(f"kernels={kernels!r} is unknown: use 'auto', 'xla' or 'pallas'")
    if kernels == "xla":
        return XLA
    if kernels == "auto" and device.platform == "cpu":
        return native_backend(device)
    if predates_ampere(device):
        reason = f"the Pallas kernels need an NVIDIA GPU from Ampere on, and this is a {device.device_kind}"
        if kernels == "pallas":
            raise ValueError(f"{reason}: use kernels='xla'")
        log.warning("Using XLA: %s.", reason)
        return XLA
    backend = Backend("gpu" if device.platform == "gpu" else "tpu", interpret=device.platform == "cpu")
    if kernels == "pallas":
        return backend
    shape: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "dtype": jnp.dtype(dtype)}
    slower: list[str] = []
    cause = None
    try:
        selfcheck.compare(backend, device, **shape)
        key = f"kernels slower than XLA on {device.device_kind} for {shape}"
        slower = disk_cache.measured(key, lambda: selfcheck.slower_than_xla(backend, device, **shape))
    except Exception as error:  # a compiler can fail in any way, and XLA still gives the right answer
        cause = first_line(error) or type(error).__name__
    failed, *losing = hosts.anywhere(np.array([cause is not None, *np.isin(KERNELS, slower)]))
    if failed:
        cause = cause or "on another process"
        log.warning("Using XLA: the Pallas kernels failed their check on %s (%s).", device.device_kind, cause)
        return XLA
    losers = tuple(itertools.compress(KERNELS, losing))
    if losers:
        log.warning("Using XLA for %s: it is faster on this %s.", " and ".join(losers), device.device_kind)
    return dataclasses.replace(backend, except_for=losers)
