"""Loads a language model from a Hugging Face checkpoint."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.names import canonical_names
from jspec.checkpoints.stored import Stored
from jspec.checkpoints.tensors import fill, open_tensors
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.transformer import Transformer
from jspec.parallel.fit import check_mesh
from jspec.parallel.kernels import choose_backend, predates_ampere
from jspec.parallel.mesh import Placement, make_mesh
from jspec.validation import check_choice

log = logging.getLogger("jspec")

STUDENT = "jspec_kforcing"  # the key of config.json that marks a K-Forcing student


def load_model(
    source: Source, *, dtype: DTypeLike = "auto", mesh: Mapping[str, int] | None = None, kernels: str = "auto"
) -> Transformer:
    """Loads a hub id or a folder as a pytree, in the canonical and differentiable layout.

    `dtype="auto"` keeps a float32 checkpoint in float32, and holds any other in bfloat16.
    """
    checkpoint = Checkpoint(source)
    return read_model(checkpoint, empty_model(checkpoint, dtype, mesh, kernels))


def empty_model(checkpoint: Checkpoint, dtype: DTypeLike, mesh: Mapping[str, int] | None, kernels: str) -> Transformer:
    """From the config alone."""
    if STUDENT in checkpoint.config:
        raise ValueError(
            f"{checkpoint.name} is a K-Forcing student: give it as the drafter, and its teacher as the model"
        )
    config = read_config(checkpoint)
    devices = mesh_for(config, mesh)
    chosen = choose_dtype(dtype, checkpoint.config, devices.devices.flat[0])
    return Transformer(config, chosen, place(config.layer, chosen, devices, kernels))


@contextlib.contextmanager
def blaming(checkpoint: Checkpoint) -> Iterator[None]:
    """Says which checkpoint a complaint about a config is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{checkpoint.name}: {error}") from error
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(f"{checkpoint.name}: config.json is malformed ({error!r})") from error


def read_config(checkpoint: Checkpoint) -> TransformerConfig:
    with blaming(checkpoint):
        return transformer_config(checkpoint.config, str(checkpoint.folder))


def mesh_for(
    config: TransformerConfig, sizes: Mapping[str, int] | None, devices: Sequence[jax.Device] | None = None
) -> jax.sharding.Mesh:
    """With several processes and no sizes, each device takes its own rows."""
    devices, several = devices or jax.devices(), jax.process_count() > 1
    sizes = {"data": len(devices)} if sizes is None and several else sizes
    check_mesh(sizes, config.layer.divisible(config.depth), len(devices), use_all=several)
    return make_mesh(sizes, devices)


def place(layer: LayerConfig, dtype: DTypeLike, mesh: jax.sharding.Mesh, kernels: str) -> Placement:
    heads: dict[str, Any] = {"heads": layer.heads, "kv_heads": layer.kv_heads, "head_dim": layer.head_dim}
    return Placement(mesh, choose_backend(kernels, mesh.local_devices[0], **heads, dtype=jnp.dtype(dtype)))


def choose_dtype(requested: DTypeLike, raw: dict[str, Any], device: jax.Device) -> np.dtype:
    name = requested if isinstance(requested, str) else jnp.dtype(requested).name
    check_choice("dtype", name, ("auto", "float32", "bfloat16"))
    if name == "auto":
        name = "float32" if (raw.get("dtype") or raw.get("torch_dtype") or "float32") == "float32" else "bfloat16"
        if name == "bfloat16" and predates_ampere(device):
            log.warning("Using float32: a %s has no bfloat16, and float16 can overflow.", device.device_kind)
            name = "float32"
    return jnp.dtype(name)


def read_model(checkpoint: Checkpoint, empty: Transformer) -> Transformer:
    return fill(empty, canonical_tensors(checkpoint, empty.config), checkpoint.name)


def canonical_tensors(checkpoint: Checkpoint, config: TransformerConfig) -> dict[str, Stored]:
    stored = open_tensors(checkpoint)
    with blaming(checkpoint):
        tensors = canonical_names(stored, checkpoint.config["model_type"], config)
    if config.tied and "lm_head.weight" in tensors:
        _drop_tied_copy(tensors, checkpoint.name)
    return tensors


def fingerprint(checkpoint: Checkpoint) -> str:
    """Tells a model from its fine-tunes, wherever it is kept, by a corner of each tensor. Runs and data store it."""
    read_config(checkpoint)  # refuses an unsupported model before its weights are downloaded
    digest = hashlib.sha256()
    for name, tensor in sorted(open_tensors(checkpoint).items()):
        corner = tensor.read(tuple(slice(0, min(size, 16)) for size in tensor.shape))
        digest.update(f"{name}{tensor.shape}".encode() + np.asarray(corner, "<f4").tobytes())
    return digest.hexdigest()[:16]


def _drop_tied_copy(tensors: dict[str, Stored], owner: str) -> None:
    """A tied matrix may be stored under either name, or under both."""
    head = tensors.pop("lm_head.weight")
    table = tensors.setdefault("embed_tokens.weight", head)
    if table is not head and not np.array_equal(head.whole(), table.whole()):
        raise ValueError(f"{owner} sets tie_word_embeddings, but its lm_head.weight differs from its embedding")
