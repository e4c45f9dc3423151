"""K-Forcing's entry. Its format is ours: the backbone as transformers stores it, and its own tensors beside."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.keys import Raw
from jspec.checkpoints.layout import as_drafter
from jspec.checkpoints.model import blaming, canonical_tensors, stored_config
from jspec.checkpoints.tensors import check_tensors, fill
from jspec.checkpoints.tokenizer import check_same_tokenizer
from jspec.checkpoints.writing import Values, write_model
from jspec.decoding.drafter import MAX_DEPTH
from jspec.methods.kforcing import distance, losses, sequential
from jspec.methods.kforcing.drafter import KForcing, PushForward, PushForwardConfig, WindowModel
from jspec.methods.kforcing.sequential import SequentialStudent
from jspec.methods.method import Method
from jspec.methods.recipe import ARCHITECTURES, OBJECTIVES, Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Rows, Sums
from jspec.methods.shared.student import Student, blank, deepened, pruned, random_weight
from jspec.models.config import TransformerConfig
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from jspec.runtime.validation import check_choice, check_integer, check_number

SECTION = "jspec_kforcing"  # of config.json
SETTINGS = ("k", "architecture", "objective", "temperature")
# A student is written in the version that brought its architecture, so that every release that can run it opens it.
VERSIONS = {"causal": 1, "heads": 1, "sequential": 2}
NEWEST_VERSION = max(VERSIONS.values())


class KForcingMethod(Method):
    name, drafter, settings = "kforcing", KForcing, ("architecture", "objective")
    in_blocks = taped = True
    learning_rate, rate_by_width = 0.1, True  # about the paper's 0.0001 at its width of 768
    least_steps = 2000  # every epoch has new noise, so a few of little data are not enough
    calibrate = staticmethod(distance.measure)
    verdict = staticmethod(distance.verdict)

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        return SECTION in raw

    def outline(self, raw: Raw, names: Collection[str], target: Transformer) -> KForcing:
        config = _config(raw)
        network = _network_type(config)(config, target.dtype, target.placement)
        return KForcing(as_drafter(network), draft_tokens=config.k)

    def write(self, folder: Path, student: Student, values: Values, target: Checkpoint, figures: Raw) -> None:
        config, dtype = student.network.config, student.network.dtype
        own = {name: x for name, x in values.items() if name.startswith("noise_encoder.")}  # they stay in float32
        own |= {n: x.astype(dtype) for n, x in values.items() if n.startswith(("further_heads.", "recurrent_head."))}
        section = {"version": VERSIONS[config.architecture]} | {name: getattr(config, name) for name in SETTINGS}
        raw = student.raw_config | {SECTION: section}
        write_model(folder, raw, config, {name: x for name, x in values.items() if name not in own}, dtype, own)

    def student(self, recipe: Recipe, base: Checkpoint, target: Transformer, rows: Rows, temperature: float) -> Student:
        """A copy of every tensor of what it starts from: the target, a smaller model, or the stage before."""
        base, teacher = Checkpoint(recipe.init) if recipe.init else base, None
        check_same_tokenizer(target.config.source, base.folder, base.name)
        if theirs := _stored_config(base):
            recipe.refuse_shape()
            tensors = canonical_tensors(base, theirs)
            raw = base.config
            earlier = blank(_network_type(theirs), theirs, target)
            check_tensors(earlier, tensors, base.name)
            values = {name: tensor.whole() for name, tensor in tensors.items()}
            teacher = fill(earlier, tensors, base.name) if _is_staged(recipe) else None
            if teacher and theirs.objective == "marginals":
                raise ValueError(f"{base.name} samples its positions apart, so it has no joint law to teach")
            if teacher and theirs.temperature != temperature:
                raise ValueError(f"{base.name} was trained for temperature={theirs.temperature:g}, and no other")
        else:
            backbone = _backbone(base, target, recipe.layers)
            values = backbone.values
            raw = backbone.raw_config
        own: Raw = {"architecture": recipe.architecture, "objective": recipe.objective, "temperature": temperature}
        config = PushForwardConfig(**vars(transformer_config(raw, str(base.folder))), k=recipe.depth, **own)
        network = blank(_network_type(config), config, target)
        reads_target = teacher is None and recipe.objective != "marginals"
        return Student(network, _completed(network, values, recipe.seed), config.k, raw, teacher, reads_target)

    def loss(self, network: Any, target: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
        if isinstance(network, SequentialStudent):
            return sequential.loss(network, target, batch, anchors)
        return losses.loss(network, target, batch, anchors, recipe)

    def stages(self, recipe: Recipe) -> list[int]:
        """Progressive self-forcing: from the model to k = 1, then doubling."""
        _check_objective(recipe.architecture, recipe.objective)
        if not _is_staged(recipe):
            return []
        earlier = _stored_config(Checkpoint(recipe.init)) if recipe.init else None
        if earlier and earlier.architecture == "sequential":
            raise ValueError(f"{recipe.init} has no stages to go on from: train it with architecture='sequential'")
        first = 2 * earlier.k if earlier else 1
        ks = [first << doublings for doublings in range(6) if first << doublings <= recipe.depth]
        if recipe.depth not in ks:
            raise ValueError(
                f"self-forcing doubles k at each stage, so draft_tokens={recipe.depth} is out of reach: "
                f"use {first}, {2 * first}, {4 * first} and so on"
            )
        return ks

    def obstacles(self, config: Any, target: TransformerConfig) -> dict[str, list[str]]:
        return {"vLLM or SGLang": ["neither has K-Forcing"]}


def _network_type(config: PushForwardConfig) -> type[WindowModel]:
    return SequentialStudent if config.architecture == "sequential" else PushForward


def _is_staged(recipe: Recipe) -> bool:
    return recipe.objective == "self-forcing" and recipe.architecture != "sequential"


def _check_objective(architecture: str, objective: str) -> None:
    if architecture == "sequential" and objective != "self-forcing":
        raise ValueError(
            f"architecture='sequential' has no use for objective={objective!r}, because it learns the model's "
            "distributions: leave one of them out"
        )


def _config(raw: Raw) -> PushForwardConfig:
    backbone, own = transformer_config(raw), dict(raw[SECTION])
    if (version := own.pop("version", None)) not in VERSIONS.values():
        raise ValueError(f"{SECTION} has version {version!r}, and this jspec reads versions 1 to {NEWEST_VERSION}")
    if own.keys() != set(SETTINGS):
        raise ValueError(f"{SECTION} must set exactly {', '.join(SETTINGS)}, not {', '.join(own)}")
    check_integer("k", own["k"], 1, MAX_DEPTH)
    check_choice("architecture", own["architecture"], ARCHITECTURES)
    check_choice("objective", own["objective"], OBJECTIVES)
    _check_objective(own["architecture"], own["objective"])
    check_number("temperature", own["temperature"], 0, above=own["objective"] != "self-forcing")
    return PushForwardConfig(**vars(backbone), **own)


def _stored_config(checkpoint: Checkpoint) -> PushForwardConfig | None:
    with blaming(checkpoint):
        return _config(checkpoint.config) if SECTION in checkpoint.config else None


def _backbone(model: Checkpoint, target: Transformer, layers: int | None) -> Student:
    if layers and layers > stored_config(model).num_layers:
        return deepened(model, target, layers)
    return pruned(model, target, layers)


def _completed(network: WindowModel, values: Values, seed: int) -> Values:
    """Encoded noise starts at the size of an embedding, and a further head as a copy of the first."""
    random, table = np.random.default_rng(seed), values["embed_tokens.weight"]
    size = network.config.embedding_scale * float(np.sqrt(np.square(table[:4096].astype(np.float32)).mean()))

    def new(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.startswith("further_heads."):
            return values.get("lm_head.weight", table)
        if name.startswith("recurrent_head."):
            return random_weight(name, shape, random)
        return random_weight(name, shape, random) * (1 if len(shape) == 1 or "up_proj" in name else size)

    return {name: values[name] if name in values else new(name, w.shape) for name, w in tensor_shapes(network).items()}
