"""DSpark's entry: DFlash's, with the keys of the two heads, and their calibration in a file beside."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import CALIBRATION, Checkpoint
from jspec.checkpoints.keys import Raw
from jspec.checkpoints.writing import Values, write_json
from jspec.decoding.drafter import Drafter
from jspec.methods.dflash import DFlashMethod
from jspec.methods.dspark import calibration, losses
from jspec.methods.dspark.drafter import DSpark, DSparkConfig, DSparkNetwork
from jspec.methods.recipe import HEADS, Recipe
from jspec.methods.shared.formats import flattened, layer_ids
from jspec.methods.shared.student import Student, projected
from jspec.models.config import TransformerConfig
from jspec.models.transformer import Transformer
from jspec.runtime.validation import check_choice, check_integer, check_number

CALIBRATION_VERSION = 1
# ModelOpt keeps the modules of both heads at the top.
MODELOPT_MODULES = {name: f"markov_head.{name}" for name in ("markov_w1", "markov_w2", "gate_proj", "joint_proj")}
MODELOPT_MODULES["confidence_proj"] = "confidence_head.proj"


class DSparkMethod(DFlashMethod):
    name, network, drafter, predicts_next = "dspark", DSparkNetwork, DSpark, True
    settings = (*DFlashMethod.settings, "head", "rank")
    loss = staticmethod(losses.loss)
    calibrate = staticmethod(calibration.calibrate)

    def design(self, recipe: Recipe, target: TransformerConfig, occurrences: np.ndarray) -> DSparkConfig:
        return _with_heads(super().design(recipe, target, occurrences), recipe)

    def adapted(self, network: Any, recipe: Recipe) -> Any:
        return _with_heads(network.config, recipe) if super().adapted(network, recipe) else None

    def first_weight(self, name: str, shape: tuple[int, ...], random: Any, theirs: Callable[[str], Any]) -> np.ndarray:
        if name.endswith("markov_w1.weight"):  # from the target's embedding, since most tokens are seldom seen
            return projected(theirs("embed_tokens.weight"), shape[1], random)
        if name.endswith(("markov_w2.weight", "confidence_head.proj.weight")):
            return np.zeros(shape, np.float32)
        return super().first_weight(name, shape, random, theirs)

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        heads = "markov_rank", "enable_confidence_head"
        return super().recognises(raw, names) and any(map(flattened(raw).get, heads))

    def read_config(self, raw: Raw, names: Collection[str], target: Transformer) -> DSparkConfig:
        backbone, flat = super().read_config(raw, names, target), flattened(raw)
        rank = check_integer("markov_rank", flat.get("markov_rank") or 0, 0)
        heads: Raw = {"rank": rank, "head": str(flat.get("markov_head_type") or "vanilla").lower()}
        check_choice("markov_head_type", heads["head"], HEADS)
        if flat.get("enable_confidence_head", flat.get("use_confidence_head")):
            heads["confidence"] = "hidden+token" if rank and flat.get("confidence_head_with_markov", True) else "hidden"
        return DSparkConfig(**vars(backbone), **heads)

    def read(self, checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> Drafter:
        named = {_our_name(name): tensor for name, tensor in tensors.items()}
        drafter = super().read(checkpoint, named, target)
        if stored := checkpoint.json(CALIBRATION):
            return drafter.replace(temperatures=_temperatures(stored, drafter.draft_tokens, checkpoint.name))
        return drafter

    def config_keys(self, config: Any, common: Raw) -> Raw:
        return super().config_keys(config, common) | {
            "architectures": ["DSparkDraftModel"],
            "markov_rank": config.rank,
            "markov_head_type": config.head,
            "enable_confidence_head": config.confidence is not None,
            "confidence_head_with_markov": config.confidence == "hidden+token",
        }

    def write(self, folder: Path, student: Student, values: Values, target: Checkpoint, figures: Raw) -> None:
        (folder / CALIBRATION).unlink(missing_ok=True)
        super().write(folder, student, values, target, figures)
        if temperatures := figures.get("temperatures"):
            write_json(folder / CALIBRATION, {"version": CALIBRATION_VERSION, "temperatures": list(temperatures)})

    def obstacles(self, config: Any, target: TransformerConfig) -> dict[str, list[str]]:
        causes = super().obstacles(config, target)
        layers = list(layer_ids(config.feature_layers, target.num_layers))
        if not config.rank:
            return causes
        if config.head != "vanilla":
            causes["vLLM"].append(f"it builds only the vanilla Markov head, and this one is {config.head}")
        needs = {
            "the whole vocabulary": config.draft_vocab == config.vocab,
            "the target's width": config.layer.width == target.layer.width,
            "feature layers that rise, from 1 or more": layers == sorted(set(layers)) and layers[0] >= 1,
        }
        return causes | {"SGLang": [f"it needs {need}" for need, met in needs.items() if not met]}


def _our_name(tensor_name: str) -> str:
    module, dot, rest = tensor_name.partition(".")
    return MODELOPT_MODULES.get(module, module) + dot + rest


def _with_heads(config: Any, recipe: Recipe) -> DSparkConfig:
    """Adds those that a backbone lacks."""
    config = config if isinstance(config, DSparkConfig) else DSparkConfig(**vars(config), rank=0)
    markov: Raw = {} if config.rank else {"rank": recipe.rank, "head": recipe.head}
    return replace(config, **markov, confidence=config.confidence or "hidden+token")


def _temperatures(stored: Raw, proposals: int, owner: str) -> np.ndarray:
    version, values = stored.get("version"), stored.get("temperatures")
    if version != CALIBRATION_VERSION:
        raise ValueError(f"{CALIBRATION} of {owner} has version {version!r}, and jspec reads {CALIBRATION_VERSION}")
    if not isinstance(values, list) or len(values) > proposals:
        raise ValueError(f"{CALIBRATION} of {owner} must list at most {proposals} temperatures")
    checked = [check_number(f"a temperature of {owner}", value, 0, above=True) for value in values]
    return np.array(checked + [1] * (proposals - len(values)), np.float32)
