"""Chooses the kernels' back end from the mesh's devices."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jspec.parallel import hosts
from jspec.parallel.mesh import Placement
from jspec.runtime import disk_cache
from jspec.runtime.validation import first_line
from pallas_kernels import selfcheck
from pallas_kernels.backend import OLDEST_JAX_FOR_GPU, XLA, Backend
from pallas_kernels.native import library

log = logging.getLogger("jspec")


def cuda_capability(device: jax.Device) -> float | None:
    """None for anything but an NVIDIA GPU. AMD's give the name of an architecture instead, such as gfx942."""
    try:
        return float(device.compute_capability) if device.platform == "gpu" else None
    except (AttributeError, ValueError):
        return None


def predates_ampere(device: jax.Device) -> bool:
    """Such a GPU (a T4, say) has neither bfloat16 nor asynchronous copies."""
    capability = cuda_capability(device)
    return capability is not None and capability < 8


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


def check_kernels(kernels: str, device: jax.Device) -> None:
    """Refuses kernels that this device could run for no model."""
    if kernels not in ("auto", "xla", "pallas"):
        raise ValueError(f"kernels={kernels!r} is unknown: use 'auto', 'xla' or 'pallas'")
    if kernels == "pallas" and (reason := objection(device)):
        raise ValueError(f"{reason}: use kernels='xla'")


@functools.cache
def choose_backend(
    kernels: str, device: jax.Device, *, heads: int, kv_heads: int, head_dim: int, dtype: DTypeLike
) -> Backend:
    """`pallas` never falls back. `auto` takes each kernel that is right and no slower here, else says why, once."""
    check_kernels(kernels, device)
    if kernels == "xla":
        return XLA
    if kernels == "auto" and device.platform == "cpu":
        return native_backend(device)
    if reason := objection(device):
        log.warning("Using XLA: %s.", reason)
        return XLA
    backend, shape = Backend.pallas(device), selfcheck.Shape(heads, kv_heads, head_dim, jnp.dtype(dtype))
    if kernels == "pallas":
        return backend
    names = [name for name, check in selfcheck.CHECKS.items() if backend.name in check.backends]
    faults = {name: fault for name in names if (fault := _fault(name, backend, device, shape))}
    return without_faulty(backend, faults, device)


def without_faulty(backend: Backend, faults: Mapping[str, str], device: jax.Device) -> Backend:
    """Leaves to XLA each kernel that has a fault on any process, and says why."""
    names = list(selfcheck.CHECKS)
    dropped = tuple(itertools.compress(names, hosts.anywhere(np.array([name in faults for name in names]))))
    for name in dropped:
        cause = faults.get(name, "another process does")
        log.warning("Using XLA for %s on this %s: %s.", name, device.device_kind, cause)
    return dataclasses.replace(backend, except_for=(*backend.except_for, *dropped))


def objection(device: jax.Device) -> str | None:
    """Why no Pallas kernel can be built for this device."""
    if device.platform == "gpu" and (cuda_capability(device) is None or predates_ampere(device)):
        return f"the Pallas kernels need an NVIDIA GPU from Ampere on, and this is a {device.device_kind}"
    if device.platform == "gpu" and jax.__version_info__ < OLDEST_JAX_FOR_GPU:
        oldest = ".".join(map(str, OLDEST_JAX_FOR_GPU))
        return f"the GPU kernels need jax {oldest} or later, on Python 3.12 or later, and this is jax {jax.__version__}"
    return None


def _fault(name: str, backend: Backend, device: jax.Device, shape: selfcheck.Shape) -> str | None:
    try:
        selfcheck.compare(name, backend, device, shape)
        key = f"{name} is slower than XLA on {device.device_kind} for {shape}"
        slower = disk_cache.measured(key, lambda: selfcheck.slower_than_xla(name, backend, device, shape))
    except Exception as error:  # a compiler can fail in any way, and XLA still gives the right answer
        return f"the kernel failed its check ({first_line(error) or type(error).__name__})"
    return "the kernel is slower" if slower else None
