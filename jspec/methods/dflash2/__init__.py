"""DFlash 2's entry. Its checkpoints come in the z-lab and speculators formats, with the same tensors."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.keys import Raw, size
from jspec.checkpoints.writing import Values
from jspec.decoding.drafter import Drafter
from jspec.methods.dflash import DFlashMethod
from jspec.methods.dflash.drafter import DFlashConfig
from jspec.methods.dflash2 import losses
from jspec.methods.dflash2.drafter import DFlash2, DFlash2Config, DFlash2Network
from jspec.methods.recipe import Recipe
from jspec.methods.shared.formats import KIND, flattened
from jspec.methods.shared.student import Student, projected
from jspec.models.config import TransformerConfig
from jspec.models.transformer import Transformer

ARCHITECTURE = "DFlash2DraftModel"
KEYS = {"taps": "conv_kernel_size", "group_size": "conv_group_size", "rank": "selector_rank"}
KEYS |= {"candidates": "selector_top_k"}
RELEASED = {"taps": 2, "group_size": 16, "rank": 256, "candidates": 16}


class DFlash2Method(DFlashMethod):
    name, network, drafter, always_z_lab = "dflash2", DFlash2Network, DFlash2, True
    settings, own_keys = (*DFlashMethod.settings, "rank"), tuple(KEYS.values())
    loss = staticmethod(losses.loss)

    def design(self, recipe: Recipe, target: TransformerConfig, occurrences: np.ndarray) -> DFlash2Config:
        return _extended(super().design(recipe, target, occurrences), recipe)

    def adapted(self, network: Any, recipe: Recipe) -> Any:
        if isinstance(network, DFlash2Network):
            return network.config
        return (backbone := super().adapted(network, recipe)) and _extended(backbone, recipe)

    def first_weight(self, name: str, shape: tuple[int, ...], random: Any, theirs: Callable[[str], Any]) -> np.ndarray:
        """The convolutions start as the identity and the selector as nothing, which leaves DFlash."""
        if name.endswith("base_kernel"):
            return np.zeros(shape, np.float32) + (np.arange(shape[1]) == 0)[:, None]
        if name.endswith(("kernel_projection.weight", "successor_codebook.weight")):
            return np.zeros(shape, np.float32)
        if name.endswith("predecessor_codebook.weight"):
            return projected(theirs("embed_tokens.weight"), shape[1], random)
        return super().first_weight(name, shape, random, theirs)

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        return raw.get(KIND) == self.name or ARCHITECTURE in (raw.get("architectures") or ())

    def read_config(self, raw: Raw, names: Collection[str], target: Transformer) -> DFlash2Config:
        # speculators has defaults for these keys, and z-lab has none.
        defaults = {KEYS[name]: x for name, x in RELEASED.items()} | {"sliding_window_non_causal": True}
        flat = (defaults if KIND in raw else {}) | flattened(raw)
        backbone = super().read_config(raw | {key: flat[key] for key in defaults if key in flat}, names, target)
        own: Raw = {name: size(flat, key) for name, key in KEYS.items()}
        config = DFlash2Config(**vars(backbone), **own)
        if config.layer.width % config.group_size:
            raise ValueError(
                f"conv_group_size ({config.group_size}) does not divide hidden_size ({config.layer.width})"
            )
        return config

    def read(self, checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> Drafter:
        named = {name + ".weight" * name.endswith("_codebook"): x for name, x in tensors.items()}
        return super().read(checkpoint, named, target)

    def own_values(self, config: DFlash2Config) -> Raw:
        return {key: getattr(config, name) for name, key in KEYS.items()}

    def config_keys(self, config: Any, common: Raw) -> Raw:
        return super().config_keys(config, common) | {"architectures": [ARCHITECTURE]}

    def write(self, folder: Path, student: Student, values: Values, target: Checkpoint, figures: Raw) -> None:
        named = {name.replace("_codebook.weight", "_codebook"): x for name, x in values.items()}
        super().write(folder, student, named, target, figures)


def _extended(backbone: DFlashConfig, recipe: Recipe) -> DFlash2Config:
    own: Raw = RELEASED | {"rank": recipe.rank, "group_size": math.gcd(RELEASED["group_size"], backbone.layer.width)}
    own["candidates"] = min(RELEASED["candidates"], backbone.draft_vocab)
    return DFlash2Config(**vars(backbone), **own)
