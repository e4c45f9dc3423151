"""Settles where and how a model will run: its mesh, its kernels and the type of its weights."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jspec.models.config import LayerConfig, TransformerConfig
from jspec.parallel.fit import check_mesh
from jspec.parallel.kernels import choose_backend, predates_ampere
from jspec.parallel.mesh import Placement, make_mesh
from jspec.runtime.validation import check_choice

log = logging.getLogger("jspec")


def mesh_for(
    config: TransformerConfig, sizes: Mapping[str, int] | None, devices: Sequence[jax.Device] | None = None
) -> jax.sharding.Mesh:
    """With several processes and no sizes, each device takes its own rows."""
    devices, several = devices or jax.devices(), jax.process_count() > 1
    sizes = {"data": len(devices)} if sizes is None and several else sizes
    check_mesh(sizes, config.objection, len(devices), use_all=several)
    return make_mesh(sizes, devices)


def place(layer: LayerConfig, dtype: DTypeLike, mesh: jax.sharding.Mesh, kernels: str) -> Placement:
    heads: dict[str, Any] = {"heads": layer.heads, "kv_heads": layer.kv_heads, "head_dim": layer.head_dim}
    return Placement(mesh, choose_backend(kernels, mesh.local_devices[0], **heads, dtype=jnp.dtype(dtype)))


def choose_dtype(requested: DTypeLike, raw: dict[str, Any], device: jax.Device) -> np.dtype:
    name = requested if isinstance(requested, str) else jnp.dtype(requested).name
    check_choice("dtype", name, ("auto", "float32", "bfloat16"))
    if name == "auto":
        stated = (level.get(key) for level in (raw, raw.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
        name = "float32" if next(filter(None, stated), "float32") == "float32" else "bfloat16"
        if name == "bfloat16" and predates_ampere(device):
            log.warning("Using float32: a %s has no bfloat16, and float16 can overflow.", device.device_kind)
            name = "float32"
    return jnp.dtype(name)
