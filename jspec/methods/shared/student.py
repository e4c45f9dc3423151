"""The network that is trained."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import as_drafter
from jspec.checkpoints.model import canonical_tensors, stored_config
from jspec.checkpoints.tensors import check_tensors
from jspec.checkpoints.writing import Values, with_layers
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from pallas_kernels.backend import REFERENCE
from pallas_kernels.float16 import widened

MOST_COPIES = 16  # of a model's stack of layers, in a deepened one
# The tensors through which a layer adds to the residual stream.
OUTPUT_MATRICES = re.compile(r"\.(o_proj|down_proj|down_bias)\b")
OUTPUT_NORMS = re.compile(r"\.(attention|mlp)_output_norm\.")


class Student(NamedTuple):
    network: Any  # shapes alone, in the canonical layout
    values: Values
    draft_tokens: int
    raw_config: Any = None  # a whole model's config.json
    teacher: Transformer | None = None  # labels in place of the target
    reads_target: bool = True  # whether the loss needs the target's pass over the data

    @property
    def feature_layers(self) -> tuple[int, ...] | None:
        return getattr(self.network.config, "feature_layers", ()) if self.reads_target else None

    def is_frozen(self, name: str) -> bool:
        borrowed = name == "embed_tokens.weight" and not isinstance(self.network, Transformer)
        return borrowed or self.values[name].dtype.kind == "i"


def blank(kind: Any, config: Any, target: Transformer) -> Any:
    network = as_drafter(kind(config, widened(target.dtype), target.placement))
    axes = tuple(axis for axis in network.placement.axes if axis != "context")  # training has no cache to split
    return network.replace(placement=dataclasses.replace(network.placement, axes=axes, backend=REFERENCE))


def pruned(checkpoint: Checkpoint, target: Transformer, layers: int | None) -> Student:
    """Evenly spaced layers of a model, with its embedding and its head."""
    theirs = stored_config(checkpoint)
    if (layers := layers or theirs.num_layers) > theirs.num_layers:
        raise ValueError(f"layers={layers} is more than the {theirs.num_layers} of {checkpoint.name}")
    return _of_layers(checkpoint, target, np.linspace(0, theirs.num_layers - 1, layers).round().astype(int).tolist())


def deepened(checkpoint: Checkpoint, target: Transformer, layers: int) -> Student:
    """A model with further layers that add nothing yet, so its logits are the same. They repeat its own, in order.

    They go on top. A position sees another only through the layer below, so nowhere else could it read what the
    model's last layer makes of the context.
    """
    config = stored_config(checkpoint)
    if config.unlike or config.side_vocab:
        raise ValueError(
            f"layers={layers} is more than the {config.num_layers} of {checkpoint.name}, which cannot be deepened "
            "because its layers are unlike or have inputs of their own: ask for fewer"
        )
    if layers > MOST_COPIES * config.num_layers:
        raise ValueError(
            f"layers={layers} is more than {MOST_COPIES} times the {config.num_layers} of {checkpoint.name}: "
            f"ask for at most {MOST_COPIES * config.num_layers}"
        )
    student = _of_layers(checkpoint, target, [layer % config.num_layers for layer in range(layers)])
    # A norm would blow the first small step of a zero matrix up to full size. So where one follows, its scale is zero.
    outputs = OUTPUT_NORMS if config.layer.output_norms else OUTPUT_MATRICES
    zero = -1 if config.layer.output_norms and config.layer.norm == "rms+1" else 0
    values = dict(student.values)
    for name, value in student.values.items():
        if outputs.search(name) and int(name.split(".")[1]) >= config.num_layers:
            values[name] = np.full_like(value, zero)
    return student._replace(values=values)


def _of_layers(checkpoint: Checkpoint, target: Transformer, kept: list[int]) -> Student:
    """Copies of these layers of a model, with its embedding and its head."""
    theirs = stored_config(checkpoint)
    tensors = canonical_tensors(checkpoint, theirs)
    check_tensors(blank(Transformer, theirs, target), tensors, checkpoint.name)
    raw = with_layers(checkpoint.config, kept)
    network = blank(Transformer, transformer_config(raw, theirs.source), target)
    origins = {n: re.sub(r"(?<=^layers\.)\d+", lambda m: str(kept[int(m[0])]), n) for n in tensor_shapes(network)}
    return Student(network, {name: tensors[origin].whole() for name, origin in origins.items()}, 1, raw)


def random_weight(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Preserves variance, except that what adds to the residual stream starts small."""
    if len(shape) == 1:
        return np.full(shape, not name.endswith("bias"), np.float32)
    scale = shape[-1] ** -0.5 * (0.1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1)
    return np.float32(scale) * random.standard_normal(shape, np.float32)


def projected(table: np.ndarray, rank: int, random: np.random.Generator) -> np.ndarray:
    """A narrow embedding of unit variance, in which tokens are as alike as in `table`."""
    narrow = (table - table.mean(0)) @ random.standard_normal((table.shape[1], rank), np.float32)
    return narrow / narrow.std()
