"""Opens a checkpoint's tensors, and checks them strictly against a network."""

import contextlib
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import distribute
from jspec.checkpoints.pickles import open_pickle
from jspec.checkpoints.quantized import decoder_for
from jspec.checkpoints.quantized.coded import FP8
from jspec.checkpoints.stored import SAFETENSORS_TYPES, FileSpan, Stored
from jspec.models.weights import Net, tensor_shapes

# Buffers that old versions of transformers saved, which follow from the config, and the value head that TRL leaves.
LEFTOVERS: tuple[str, ...] = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
LEFTOVERS += ("v_head.summary.weight", "v_head.summary.bias")
# What only the parts of a quantised module are stored as. A power of two is read as its exponent's byte.
PART_TYPES = {"I8": np.dtype(np.int8), "F8_E4M3": FP8} | dict.fromkeys(("U8", "F8_E8M0"), np.dtype(np.uint8))
TYPES = SAFETENSORS_TYPES | PART_TYPES


@contextlib.contextmanager
def blaming(checkpoint: Checkpoint) -> Iterator[None]:
    """Says which checkpoint a complaint about a config is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{checkpoint.name}: {error}") from error
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(f"{checkpoint.name}: config.json is malformed ({error!r})") from error


def open_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    with blaming(checkpoint):
        decode = decoder_for(checkpoint)
    tensors: dict[str, Stored] = {}
    for path in checkpoint.weight_files():
        tensors |= (_open_safetensors if path.suffix == ".safetensors" else open_pickle)(path, checkpoint.name)
    with blaming(checkpoint):
        tensors = decode({name: tensor for name, tensor in tensors.items() if not name.endswith(LEFTOVERS)})
    for name, tensor in tensors.items():
        if tensor.dtype in PART_TYPES.values():
            cause = "config.json has no quantization_config that explains it"
            raise ValueError(f"{checkpoint.name} stores {name} as {tensor.dtype}, but {cause}")
    return tensors


def _open_safetensors(path: Path, owner: str) -> dict[str, Stored]:
    """The library checks the file. Its own reads would copy each tensor twice, and hold Python's lock."""

    def describe(name: str, entry: dict[str, Any]) -> Stored:
        if entry["dtype"] not in TYPES:
            raise ValueError(
                f"{owner} stores {name} as {entry['dtype']}, which is not implemented: use another checkpoint"
            )
        shape, dtype = tuple(entry["shape"]), TYPES[entry["dtype"]]
        offset = 8 + header_bytes + entry["data_offsets"][0]
        return Stored(shape, dtype, FileSpan(path, offset, shape, dtype))

    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
            masks = {name for name, x in header.items() if name.endswith(".attn.bias") and x["dtype"] == "U8"}  # GPT-2
            return {name: describe(name, header[name]) for name in checked.keys() if name not in masks}  # noqa: SIM118
    except SafetensorError as error:
        raise OSError(f"{path.name} of {owner} is damaged ({error}): download it again") from error


def fill(
    network: Net,
    tensors: dict[str, Stored],
    owner: str,
    quantize: str | None = None,
    stop: threading.Event | None = None,
) -> Net:
    """Gives each weight the tensor of its name. Every name and shape is checked before anything is read."""
    check_tensors(network, tensors, owner)
    return distribute(network, tensors, owner, quantize, stop)


def check_tensors(network: Net, tensors: dict[str, Stored], owner: str) -> None:
    def listed(names: set[str]) -> str:
        return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    expected, found = (weights := tensor_shapes(network)).keys(), set(tensors)
    if any(tensor.coding for tensor in tensors.values()):  # AutoGPTQ gave every module a bias, if only of zeros
        found -= {name for name in found - expected if name.endswith(".bias") and not tensors[name].whole().any()}
    problems = [f"lacks {listed(expected - found)}"] if expected - found else []
    problems += [f"has unknown tensors: {listed(found - expected)}"] if found - expected else []
    if problems:
        raise ValueError(f"{owner} does not match its config: it {', and '.join(problems)}")
    for name, weight in weights.items():
        if (shape := tensors[name].shape) != weight.shape:
            raise ValueError(f"{name} of {owner} has shape {shape}, but its config implies {weight.shape}")
