"""Loads a language model from a Hugging Face checkpoint."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax.typing import DTypeLike

from jspec.checkpoints import lora
from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.layout import abstract
from jspec.checkpoints.memory import check_config_fits
from jspec.checkpoints.names import canonical_names
from jspec.checkpoints.placing import choose_dtype, expected_dtype, mesh_for, model_for, place
from jspec.checkpoints.quantized import decoder_for, fewest_bits
from jspec.checkpoints.stored import Stored
from jspec.checkpoints.tensors import blaming, check_tensors, fill, open_tensors
from jspec.models.config import TransformerConfig
from jspec.models.transformer import Transformer
from jspec.parallel.kernels import check_kernels


def load_model(
    source: Source,
    *,
    revision: str | None = None,
    adapter: Source | None = None,
    dtype: DTypeLike = "auto",
    mesh: Mapping[str, int] | None = None,
    kernels: str = "auto",
) -> Transformer:
    """Loads a hub id or a folder as a pytree, in the canonical and differentiable layout.

    `dtype="auto"` keeps the checkpoint's values where the device can: a T4 takes float16, and a TPU never does. The
    matrices of a quantised checkpoint stay quantised. They have no gradient, and nor do float16 weights.

    `revision` is a branch, a tag or a commit on the hub. `adapter` is a LoRA that peft saved, which is merged into
    the weights. One that `source` holds is merged without being named.
    """
    checkpoint = Checkpoint(source, revision, adapter)
    return read_model(checkpoint, model_to_read(checkpoint, dtype, mesh, kernels))


def model_to_read(
    checkpoint: Checkpoint, dtype: DTypeLike, mesh: Mapping[str, int] | None, kernels: str, quantize: str | None = None
) -> Transformer:
    """Returns the empty model for a checkpoint's tensors. A mistake does not have to wait for their download."""
    device = jax.devices()[0]
    check_kernels(kernels, device)
    expected = empty_model(checkpoint, expected_dtype(dtype, checkpoint.config, device), mesh, "xla")
    check_config_fits(expected, checkpoint.name, quantize, fewest_bits(checkpoint))
    config = stored_config(checkpoint)
    stored = open_tensors(checkpoint)
    with blaming(checkpoint):
        tensors = renamed(stored, checkpoint.config["model_type"], config)
    return model_for(config, tensors, checkpoint.config, dtype, expected.placement.mesh, kernels)


def empty_model(checkpoint: Checkpoint, dtype: DTypeLike, mesh: Mapping[str, int] | None, kernels: str) -> Transformer:
    """From the config alone."""
    if any(key.startswith("jspec_") for key in checkpoint.config):  # only drafters' configs have keys of ours
        raise ValueError(f"{checkpoint.name} is no language model: give it as the drafter, and its target as the model")
    config = read_config(checkpoint)
    if checkpoint.adapter:
        lora.config_of(checkpoint.adapter)
    devices = mesh_for(config, mesh)
    chosen = choose_dtype(dtype, checkpoint.config, devices.devices.flat[0])
    return Transformer(config, chosen, place(config.layer, chosen, devices, kernels))


def read_config(checkpoint: Checkpoint) -> TransformerConfig:
    with blaming(checkpoint):
        decoder_for(checkpoint)
        return transformer_config(checkpoint.config, checkpoint.origin)


def stored_config(checkpoint: Checkpoint) -> TransformerConfig:
    """Corrects the checkpoint's config by its tensors.

    A fine-tune may have left it tied, with a head of its own, and an adapter may bring an embedding with more tokens.
    """
    config = read_config(checkpoint)
    if not config.tied and not checkpoint.adapter:
        return config
    stored = merged_tensors(checkpoint)
    with blaming(checkpoint):
        tensors = canonical_names(stored, checkpoint.config["model_type"], config)
    changes: dict[str, bool | int] = {}
    if config.tied and has_own_head(tensors):
        changes["tie_word_embeddings"] = False
    if checkpoint.adapter and "embed_tokens.weight" in tensors:
        changes["vocab_size"] = tensors["embed_tokens.weight"].shape[0]
    for section in (checkpoint.config, checkpoint.config.get("text_config", {})):
        section.update(changes)
    return read_config(checkpoint)


def has_own_head(tensors: dict[str, Stored]) -> bool:
    """Whether there are both a head and an embedding, and they differ."""
    head, table = tensors.get("lm_head.weight"), tensors.get("embed_tokens.weight")
    if head is None or table is None:
        return False
    return head.shape != table.shape or not all(map(_same_numbers, head.pieces(), table.pieces()))


def _same_numbers(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype != b.dtype:
        return np.array_equal(a.astype(np.float32), b.astype(np.float32))
    return a.tobytes() == b.tobytes()


def read_model(checkpoint: Checkpoint, empty: Transformer) -> Transformer:
    return fill(empty, canonical_tensors(checkpoint, empty.config, empty.dtype), checkpoint.name)


@contextlib.contextmanager
def reading(
    checkpoint: Checkpoint, empty: Transformer, quantize: str | None = None
) -> Iterator[tuple[Transformer, Future[Transformer]]]:
    """The model's shapes, and the model from a thread that ends with this context. Faulty files are raised at once."""
    tensors = canonical_tensors(checkpoint, empty.config, empty.dtype)
    left = threading.Event()
    check_tensors(empty, tensors, checkpoint.name)

    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(fill, empty, tensors, checkpoint.name, quantize, left)
            yield abstract(empty, tensors, quantize), future
        finally:
            left.set()


def merged_tensors(checkpoint: Checkpoint, dtype: DTypeLike = np.float32) -> dict[str, Stored]:
    """Returns the tensors by their stored names, with the checkpoint's adapter merged for a model of this type."""
    if checkpoint.adapter is None:
        return open_tensors(checkpoint)
    adapter = lora.Lora.read(checkpoint.adapter)
    as_stored = checkpoint.base.json("config.json")  # `stored_config` may have untied the other, for this adapter
    with blaming(checkpoint):
        tied = transformer_config(as_stored).tied
    return lora.merged(open_tensors(checkpoint), adapter, checkpoint.config["model_type"], tied, dtype)


def canonical_tensors(
    checkpoint: Checkpoint, config: TransformerConfig, dtype: DTypeLike = np.float32
) -> dict[str, Stored]:
    stored = merged_tensors(checkpoint, dtype)
    with blaming(checkpoint):
        return renamed(stored, checkpoint.config["model_type"], config)


def renamed(stored: dict[str, Stored], model_type: str, config: TransformerConfig) -> dict[str, Stored]:
    tensors = canonical_names(stored, model_type, config)
    if config.tied and "lm_head.weight" in tensors:
        tensors.setdefault("embed_tokens.weight", tensors.pop("lm_head.weight"))  # it may have either name, or both
    return tensors
