"""Chooses the kernels' back end from the mesh's devices."""

import functools
import logging

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import selfcheck
from pallas_kernels.backend import XLA, Backend

log = logging.getLogger("jspec")


def predates_ampere(device: jax.Device) -> bool:
    """Such a GPU (a T4, say) has neither bfloat16 nor Triton."""
    return device.platform == "gpu" and float(getattr(device, "compute_capability", 0)) < 8


@functools.cache
def choose_backend(
    kernels: str, device: jax.Device, *, heads: int, kv_heads: int, head_dim: int, dtype: DTypeLike
) -> Backend:
    """`pallas` never falls back. `auto` takes Pallas if it matches the definitions here, else says why, once."""
    if kernels not in ("auto", "xla", "pallas"):
        raise ValueError(f"kernels={kernels!r} is unknown: use 'auto', 'xla' or 'pallas'")
    if kernels == "xla" or (kernels == "auto" and device.platform == "cpu"):
        return XLA
    if predates_ampere(device):
        reason = f"the Pallas kernels need an NVIDIA GPU from Ampere on, and this is a {device.device_kind}"
        if kernels == "pallas":
            raise ValueError(f"{reason}: use kernels='xla'")
        log.warning("Using XLA: %s.", reason)
        return XLA
    backend = Backend("gpu" if device.platform == "gpu" else "tpu", interpret=device.platform == "cpu")
    if kernels == "auto":
        try:
            selfcheck.compare(
                backend, device, heads=heads, kv_heads=kv_heads, head_dim=head_dim, dtype=jnp.dtype(dtype)
            )
        except Exception as error:  # a compiler can fail in any way, and XLA still gives the right answer
            cause = str(error).strip().partition("\n")[0]
            log.warning("Using XLA: the Pallas kernels failed their check on %s (%s).", device.device_kind, cause)
            return XLA
    return backend
