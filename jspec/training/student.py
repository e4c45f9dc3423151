"""The network that is trained."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jspec.checkpoints.config import Raw
from jspec.checkpoints.dflash import block_drafter
from jspec.checkpoints.layout import as_drafter
from jspec.checkpoints.writing import Values
from jspec.decoding.drafter import Drafter
from jspec.methods.dflash import DFlashNetwork
from jspec.methods.eagle import Eagle
from jspec.methods.kforcing import KForcing, PushForward
from jspec.methods.vanilla import Vanilla
from jspec.models.transformer import Transformer
from pallas_kernels.backend import REFERENCE


class Student(NamedTuple):
    network: Any  # shapes alone, in the canonical layout
    values: Values
    draft_tokens: int
    raw_config: Raw | None = None  # a whole model's config.json
    teacher: PushForward | None = None  # labels in place of the target
    reads_target: bool = True  # whether the loss needs the target's pass over the data

    @property
    def feature_layers(self) -> tuple[int, ...] | None:
        if not self.reads_target:
            return None
        return () if isinstance(self.network, Transformer) else self.network.config.feature_layers

    def is_frozen(self, name: str) -> bool:
        return name == "d2t" or (name == "embed_tokens.weight" and not isinstance(self.network, Transformer))

    def drafter(self, network: Any) -> Drafter:
        if isinstance(network, DFlashNetwork):
            return block_drafter(network).resized(draft_tokens=self.draft_tokens)
        if isinstance(network, PushForward):
            return KForcing(network, draft_tokens=self.draft_tokens)
        return (Vanilla if isinstance(network, Transformer) else Eagle)(network, draft_tokens=self.draft_tokens)


def blank(kind: Any, config: Any, target: Transformer) -> Any:
    network = as_drafter(kind(config, target.dtype, target.placement))
    axes = tuple(axis for axis in network.placement.axes if axis != "context")  # training has no cache to split
    return network.replace(placement=dataclasses.replace(network.placement, axes=axes, backend=REFERENCE))


def random_weight(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Preserves variance, except that what adds to the residual stream starts small."""
    if len(shape) == 1:
        return np.full(shape, not name.endswith("bias"), np.float32)
    scale = shape[1] ** -0.5 * (0.1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1)
    return np.float32(scale) * random.standard_normal(shape, np.float32)
