"""Settles where and how a model will run: its mesh, its kernels and the type of its weights."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jspec.checkpoints.stored import Stored
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.transformer import Transformer
from jspec.models.weights import Net, map_weights, named_weights, tensor_names
from jspec.parallel import hosts
from jspec.parallel.fit import check_mesh
from jspec.parallel.kernels import choose_backend, cuda_capability, objection, predates_ampere
from jspec.parallel.mesh import Placement, make_mesh
from jspec.runtime.validation import check_choice

log = logging.getLogger("jspec")


def mesh_for(
    config: TransformerConfig, sizes: Mapping[str, int] | None, devices: Sequence[jax.Device] | None = None
) -> jax.sharding.Mesh:
    """With several processes and no sizes, each device takes its own rows."""
    devices, several = devices or jax.devices(), jax.process_count() > 1
    sizes = {"data": len(devices)} if sizes is None and several else sizes
    hosts.check_compilation_cache()
    check_mesh(sizes, config.objection, len(devices), use_all=several)
    return make_mesh(sizes, devices)


def place(layer: LayerConfig, dtype: DTypeLike, mesh: jax.sharding.Mesh, kernels: str) -> Placement:
    device = mesh.local_devices[0]
    if jnp.dtype(dtype) == jnp.float16:
        kernels = _kernels_for_float16(kernels, device)
    heads: dict[str, Any] = {"heads": layer.heads, "kv_heads": layer.kv_heads, "head_dim": layer.head_dim}
    return Placement(mesh, choose_backend(kernels, device, **heads, dtype=jnp.dtype(dtype)))


@functools.cache  # so that it is said once
def _kernels_for_float16(kernels: str, device: jax.Device) -> str:
    """Only XLA multiplies float16. That loses nothing on a device that has no other kernels."""
    if device.platform == "tpu":
        raise ValueError("dtype='float16', but a TPU has no float16: use 'bfloat16' or 'float32'")
    if kernels == "pallas":
        raise ValueError("kernels='pallas' take no float16: use kernels='xla', or dtype='bfloat16'")
    if kernels != "auto" or objection(device):
        return kernels
    log.warning("Using XLA, which is slower: jspec's kernels take no float16. They take dtype='bfloat16'.")
    return "xla"


def choose_dtype(
    requested: DTypeLike, raw: dict[str, Any], device: jax.Device, tensors: Mapping[str, Stored] | None = None
) -> np.dtype:
    """Returns the type that a model runs in. "auto" keeps the checkpoint's values where the device has its type.

    The `tensors` are believed over the config, unless that asks for float32, which holds any of them.
    """
    if (name := _requested_name(requested)) != "auto":
        return jnp.dtype(name)
    stored = _stated_name(raw)
    if tensors and stored != "float32":
        stored = _commonest_name(tensors)
    if _unpacks_to_bfloat16(stored, raw, device):
        log.warning("Using bfloat16, which drops three bits: a GPU's kernel unpacks quantised weights only to that.")
        return jnp.dtype(jnp.bfloat16)
    chosen = _runs_in(stored or "float32", device)
    if stored == "float16" and chosen == jnp.bfloat16:
        log.warning("Using bfloat16, which drops three bits: a TPU has no float16. dtype='float32' keeps them.")
    return chosen


def expected_dtype(requested: DTypeLike, raw: dict[str, Any], device: jax.Device) -> np.dtype:
    """Returns what `choose_dtype` should give once the tensors are there: the narrower type, if nothing says."""
    if (name := _requested_name(requested)) != "auto":
        return jnp.dtype(name)
    if _unpacks_to_bfloat16(_stated_name(raw), raw, device):
        return jnp.dtype(jnp.bfloat16)
    return _runs_in(_stated_name(raw) or "bfloat16", device)


def _unpacks_to_bfloat16(stored: str | None, raw: dict[str, Any], device: jax.Device) -> bool:
    """AWQ and GPTQ checkpoints are float16. Held in float32, a GPU would expand their weights in every pass."""
    is_quantized = any(level.get("quantization_config") for level in (raw, raw.get("text_config") or {}))
    return stored == "float16" and is_quantized and cuda_capability(device) is not None and not objection(device)


def model_for(
    config: TransformerConfig,
    tensors: Mapping[str, Stored],
    raw: dict[str, Any],
    requested: DTypeLike,
    mesh: jax.sharding.Mesh,
    kernels: str,
) -> Transformer:
    """Returns the empty model for these tensors.

    With "auto", a weight that is stored more precisely than most, as some norms and routers are, is float32.
    """
    dtype = choose_dtype(requested, raw, mesh.devices.flat[0], tensors)
    model = Transformer(config, dtype, place(config.layer, dtype, mesh, kernels))
    if _requested_name(requested) != "auto" or dtype == jnp.float32:
        return model
    usual = ("bfloat16", _commonest_name(tensors))
    precise = {name for name, tensor in tensors.items() if not tensor.coding and tensor.dtype.name not in usual}

    def typed(name: str, weight: nnx.Variable) -> jax.ShapeDtypeStruct:
        is_precise = not precise.isdisjoint(tensor_names(name, weight))
        return jax.ShapeDtypeStruct(weight.shape, jnp.float32 if is_precise else weight.dtype)

    return map_weights(typed, model)


def typed_like(empty: Net, loaded: Net) -> Net:
    """Returns an empty network whose weights have the types of a loaded one's, which `model_for` may have widened."""
    held = named_weights(loaded)
    return map_weights(lambda name, weight: jax.ShapeDtypeStruct(weight.shape, held.get(name, weight).dtype), empty)


def _requested_name(requested: DTypeLike) -> str:
    name = requested if isinstance(requested, str) else jnp.dtype(requested).name
    check_choice("dtype", name, ("auto", "float32", "bfloat16", "float16"))
    return name


def _stated_name(raw: dict[str, Any]) -> str | None:
    stated = (level.get(key) for level in (raw, raw.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    return next((name for name in stated if name in ("float32", "float16", "bfloat16")), None)


def _commonest_name(tensors: Mapping[str, Stored]) -> str:
    """Returns the type of most of the numbers that are not quantised."""
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        if not tensor.coding:
            counts[tensor.dtype.name] += math.prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default="float32")


def _runs_in(stored: str, device: jax.Device) -> np.dtype:
    """Before Ampere, tensor cores take only float16. Later GPUs and CPUs hold it in float32, which cannot overflow."""
    if stored in ("bfloat16", "float16") and predates_ampere(device):
        return jnp.dtype(jnp.float16)
    if stored == "bfloat16":
        return jnp.dtype(jnp.bfloat16)
    if stored == "float16" and device.platform == "tpu":
        return jnp.dtype(jnp.bfloat16)
    return jnp.dtype(jnp.float32)
