"""Writes checkpoints, and whole models as transformers stores them."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike
from safetensors.numpy import save

from jspec.checkpoints.config import text_model, transformer_config, with_defaults
from jspec.checkpoints.families import family_of
from jspec.checkpoints.families.family import Values
from jspec.checkpoints.files import small_files, write_whole
from jspec.checkpoints.keys import FULL, SLIDING, Raw
from jspec.checkpoints.names import published_names
from jspec.models.config import TransformerConfig


def write_model(
    folder: Path, raw: Raw, config: TransformerConfig, values: Values, dtype: DTypeLike, verbatim: Values | None = None
) -> None:
    """With the tokenizer of the checkpoint that the model came from. `verbatim` tensors keep their names and types."""
    raw = {key: x for key, x in text_model(raw).items() if key != "quantization_config"}  # the values are plain
    for name, file in small_files(config.source).items() if config.source else ():
        if name != "config.json":
            write_whole(folder / name, file.read_bytes())
    write_checkpoint(folder, raw, published_names(values, raw["model_type"], config), dtype, verbatim)


def with_layers(raw: Raw, kept: Sequence[int]) -> Raw:
    """A model's config with only these of its layers."""
    family, whole, windows = family_of(raw["model_type"]), with_defaults(raw), transformer_config(raw).windows
    spelling = {ours: theirs for theirs, ours in family.aliases.items()}
    changes: Raw = {spelling.get("num_hidden_layers", "num_hidden_layers"): len(kept)}
    if "layer_types" in whole or len(set(windows)) > 1:
        kinds = whole.get("layer_types") or [SLIDING if window else FULL for window in windows]
        changes["layer_types"] = [kinds[index] for index in kept]
    return text_model(raw) | changes | family.pruned(whole, kept)


def write_checkpoint(folder: Path, raw: Raw, values: Values, dtype: DTypeLike, verbatim: Values | None = None) -> None:
    tensors = {name: np.ascontiguousarray(x, x.dtype if x.dtype.kind in "ib" else dtype) for name, x in values.items()}
    tensors |= {name: np.ascontiguousarray(x) for name, x in (verbatim or {}).items()}
    write_whole(folder / "model.safetensors", save(tensors, {"format": "pt"}))
    write_json(folder / "config.json", raw | dict.fromkeys(("dtype", "torch_dtype"), np.dtype(dtype).name))


def write_json(path: Path, content: Raw) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())
