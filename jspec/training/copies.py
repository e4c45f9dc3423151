"""Students that are whole models: some of the target's layers, a push-forward model, or a language model."""

import re

import numpy as np

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.kforcing import student_config
from jspec.checkpoints.model import STUDENT, canonical_tensors, stored_config
from jspec.checkpoints.tensors import check_tensors, fill
from jspec.checkpoints.tokenizer import check_same_tokenizer
from jspec.checkpoints.writing import Values, with_layers
from jspec.methods.kforcing import PushForward, PushForwardConfig
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from jspec.training.design import DEFAULT_DRAFT_TOKENS
from jspec.training.recipe import Recipe
from jspec.training.student import Student, blank, random_weight


def pruned(checkpoint: Checkpoint, target: Transformer, layers: int | None) -> Student:
    """Evenly spaced layers of a model, with its embedding and its head."""
    theirs = stored_config(checkpoint)
    if (layers := layers or theirs.num_layers) > theirs.num_layers:
        raise ValueError(f"layers={layers} is more than the {theirs.num_layers} of {checkpoint.name}")
    tensors = canonical_tensors(checkpoint, theirs)
    check_tensors(blank(Transformer, theirs, target), tensors, checkpoint.name)
    kept = np.linspace(0, theirs.num_layers - 1, layers).round().astype(int).tolist()
    raw = with_layers(checkpoint.config, kept)
    network = blank(Transformer, transformer_config(raw, theirs.source), target)
    origins = {n: re.sub(r"(?<=^layers\.)\d+", lambda m: str(kept[int(m[0])]), n) for n in tensor_shapes(network)}
    return Student(network, {name: tensors[origin].whole() for name, origin in origins.items()}, 1, raw)


def language_model(recipe: Recipe, checkpoint: Checkpoint, target: Transformer) -> Student:
    """A recipe with a width is for a new model, and the checkpoint then gives only its shape."""
    student, random = pruned(checkpoint, target, recipe.layers), np.random.default_rng(recipe.seed)
    if recipe.width:
        student = student._replace(values={n: random_weight(n, x.shape, random) for n, x in student.values.items()})
    return student._replace(reads_target=False)


def push_forward(recipe: Recipe, checkpoint: Checkpoint, target: Transformer, temperature: float) -> Student:
    """A copy of every tensor of what it starts from: the target, a smaller model, or the student that teaches it."""
    origin, teacher = Checkpoint(recipe.init) if recipe.init else checkpoint, None
    check_same_tokenizer(target.config.source, origin.folder, origin.name)
    if STUDENT in origin.config:
        if recipe.layers:
            raise ValueError(f"init keeps the shape of {origin.name}: leave out layers")
        theirs = student_config(origin)
        tensors, raw = canonical_tensors(origin, theirs), origin.config
        earlier = blank(PushForward, theirs, target)
        check_tensors(earlier, tensors, origin.name)
        values = {name: tensor.whole() for name, tensor in tensors.items()}
        teacher = fill(earlier, tensors, origin.name) if recipe.objective == "self-forcing" else None
        if teacher and theirs.objective == "marginals":
            raise ValueError(f"{origin.name} samples its positions apart, so it has no joint law to teach")
        if teacher and theirs.temperature != temperature:
            raise ValueError(f"{origin.name} was trained for temperature={theirs.temperature:g}, and teaches no other")
    else:
        backbone = pruned(origin, target, recipe.layers)
        values, raw = backbone.values, backbone.raw_config or {}

    config = PushForwardConfig(
        **vars(transformer_config(raw, str(origin.folder))),
        k=recipe.draft_tokens or DEFAULT_DRAFT_TOKENS,
        architecture=recipe.architecture,
        objective=recipe.objective,
        temperature=temperature,
    )
    network = blank(PushForward, config, target)
    reads_target = teacher is None and recipe.objective != "marginals"
    return Student(network, _completed(network, values, recipe.seed), config.k, raw, teacher, reads_target)


def _completed(network: PushForward, values: Values, seed: int) -> Values:
    """Encoded noise starts at the size of an embedding, and a further head as a copy of the first."""
    random, table = np.random.default_rng(seed), values["embed_tokens.weight"]
    size = network.config.embedding_scale * float(np.sqrt(np.square(table[:4096].astype(np.float32)).mean()))

    def new(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.startswith("further_heads."):
            return values.get("lm_head.weight", table)
        return random_weight(name, shape, random) * (1 if len(shape) == 1 or "up_proj" in name else size)

    return {name: values[name] if name in values else new(name, w.shape) for name, w in tensor_shapes(network).items()}
