"""Writes checkpoints, and whole models as transformers stores them."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike
from safetensors.numpy import save

from jspec.checkpoints.config import Raw, transformer_config
from jspec.checkpoints.files import SMALL_FILES, write_whole
from jspec.checkpoints.names import published_names
from jspec.models.config import TransformerConfig

Values = dict[str, np.ndarray]


def write_model(
    folder: Path, raw: Raw, config: TransformerConfig, values: Values, dtype: DTypeLike, verbatim: Values | None = None
) -> None:
    """With the tokenizer of the checkpoint that the model came from. `verbatim` tensors keep their names and types."""
    raw = _text_model(raw)
    for name in SMALL_FILES:
        if name != "config.json" and config.source and (file := Path(config.source) / name).is_file():
            write_whole(folder / name, file.read_bytes())
    write_checkpoint(folder, raw, published_names(values, raw["model_type"]), dtype, verbatim)


def with_layers(raw: Raw, kept: Sequence[int]) -> Raw:
    """A model's config with only these of its layers."""
    raw, windows = _text_model(raw), transformer_config(raw).windows
    changes: Raw = {"n_layer" if raw["model_type"] == "gpt2" else "num_hidden_layers": len(kept)}
    if "layer_types" in raw or len(set(windows)) > 1:
        changes["layer_types"] = ["sliding_attention" if windows[index] else "full_attention" for index in kept]
    return raw | changes


def _text_model(raw: Raw) -> Raw:
    if raw["model_type"] != "gemma3":
        return raw
    return raw["text_config"] | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}


def write_checkpoint(folder: Path, raw: Raw, values: Values, dtype: DTypeLike, verbatim: Values | None = None) -> None:
    tensors = {name: np.ascontiguousarray(x, x.dtype if x.dtype.kind in "ib" else dtype) for name, x in values.items()}
    tensors |= {name: np.ascontiguousarray(x) for name, x in (verbatim or {}).items()}
    write_whole(folder / "model.safetensors", save(tensors, {"format": "pt"}))
    write_json(folder / "config.json", raw | dict.fromkeys(("dtype", "torch_dtype"), np.dtype(dtype).name))


def write_json(path: Path, content: Raw) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())
