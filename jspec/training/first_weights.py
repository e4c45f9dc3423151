"""A student's first weights: new ones, another drafter's, or a copy of a whole model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.drafter import load_drafter
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import from_layout
from jspec.checkpoints.model import canonical_tensors, stored_config
from jspec.checkpoints.writing import Values
from jspec.methods.dflash import DFlashNetwork
from jspec.methods.eagle import Eagle3Network
from jspec.methods.kforcing import KForcing
from jspec.methods.vanilla import Vanilla
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes, to_tensors
from jspec.parallel import hosts
from jspec.training import copies
from jspec.training.batches import Rows
from jspec.training.design import DEFAULT_DRAFT_TOKENS, NETWORKS, design, with_heads
from jspec.training.recipe import Recipe
from jspec.training.student import Student, blank, random_weight


def make_student(
    recipe: Recipe, checkpoint: Checkpoint, target: Transformer, rows: Rows, temperature: float = 1.0
) -> Student:
    if recipe.method == "kforcing":
        return copies.push_forward(recipe, checkpoint, target, temperature)
    if recipe.method == "lm":
        return copies.language_model(recipe, checkpoint, target)
    if recipe.init:
        return _warm(recipe, checkpoint, target)
    if recipe.method == "vanilla":
        draft_model = copies.pruned(checkpoint, target, recipe.layers or max(1, target.config.num_layers // 4))
        return draft_model._replace(draft_tokens=recipe.draft_tokens or DEFAULT_DRAFT_TOKENS)
    vocab = target.config.vocab
    config = design(recipe, target.config, np.bincount(rows.tokens.ravel(), minlength=vocab))
    network = blank(NETWORKS[recipe.method], config, target)
    frequent = np.argsort(-np.bincount(rows.tokens[rows.supervised], minlength=vocab), kind="stable")
    values = _fresh(network, checkpoint, target, np.sort(frequent[: config.draft_vocab]), recipe.seed)
    return Student(network, values, recipe.draft_tokens or DEFAULT_DRAFT_TOKENS)


def _fresh(network: Any, checkpoint: Checkpoint, target: Transformer, ids: np.ndarray, seed: int) -> Values:
    """Whatever maps to or from the vocabulary starts from the target's, since most tokens are seldom seen."""
    theirs, random = canonical_tensors(checkpoint, target.config), np.random.default_rng(seed)
    fused = isinstance(network, Eagle3Network)

    def read(name: str) -> np.ndarray:
        return theirs.get(name, theirs["embed_tokens.weight"]).whole().astype(np.float32)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name == "d2t":
            return (ids - np.arange(len(ids))).astype(np.int32)
        if name == "lm_head.weight":
            return _levelled(read(name)[ids])
        if name.endswith("markov_w1.weight"):
            table = read("embed_tokens.weight")
            projected = (table - table.mean(0)) @ random.standard_normal((table.shape[1], shape[1]), np.float32)
            return projected / projected.std()
        if name.endswith(("markov_w2.weight", "confidence_head.proj.weight")):
            return np.zeros(shape, np.float32)
        # EAGLE-3's `fc` is its residual stream, which the layer could not move if it started at full size.
        return random_weight(name, shape, random) * (0.2 if name == "fc.weight" and fused else 1)

    return {name: draw(name, weight.shape) for name, weight in tensor_shapes(network).items()}


def _levelled(head: np.ndarray) -> np.ndarray:
    """Centred, and with its strongest directions cut back, which would otherwise dominate every gradient."""
    centred = head - head.mean(0)
    variances, directions = np.linalg.eigh(centred.T @ centred)
    strengths = np.sqrt(variances.clip(1e-12))
    limit = 1.5 * np.median(strengths[-len(head) :])
    return centred @ (directions * np.minimum(1, limit / strengths)) @ directions.T


def _warm(recipe: Recipe, checkpoint: Checkpoint, target: Transformer) -> Student:
    """The shape and the vocabulary map are the drafter's own, whatever the new data would choose."""
    assert recipe.init is not None
    if given := [name for name in ("layers", "feature_layers", "draft_vocab") if getattr(recipe, name)]:
        raise ValueError(f"init keeps the shape of {recipe.init}: leave out {given[0]}")
    drafter = load_drafter(recipe.init, target, draft_tokens=recipe.draft_tokens)
    old: Any = drafter.model if isinstance(drafter, Vanilla) else getattr(drafter, "network", None)
    kind = NETWORKS.get(recipe.method, Transformer)
    if isinstance(drafter, KForcing) or not isinstance(old, DFlashNetwork if issubclass(kind, DFlashNetwork) else kind):
        raise ValueError(f"{recipe.init} is not a drafter that method={recipe.method!r} can start from")
    config = old.config
    if not isinstance(old, Transformer):  # loading drops copies of the target's own matrices
        own = {"own_embedding": old.embed_tokens is not None, "own_head": old.lm_head is not None}
        config = with_heads(dataclasses.replace(config, **own), recipe)
    network = blank(kind, config, target)
    shapes, loaded = tensor_shapes(network), to_tensors(old, hosts.to_host)
    values = {
        name: np.asarray(from_layout(value, shapes[name], config.layer.kv_heads))
        for name, value in loaded.items()
        if name in shapes
    }
    if values.keys() != shapes.keys():
        values = _fresh(network, checkpoint, target, np.arange(config.draft_vocab), recipe.seed) | values
    source = None
    if isinstance(old, Transformer):
        stored_config(origin := Checkpoint(recipe.init))
        source = origin.config
    return Student(network, values, drafter.draft_tokens, source)


@jax.jit
def feature_gains(features: jax.Array, supervised: jax.Array) -> jax.Array:
    """One over each channel's size. Channels can differ a thousandfold, which no one learning rate suits."""
    squares = jnp.where(supervised[..., None], jnp.square(features.astype(jnp.float32)), 0)
    mean_squares = squares.sum((0, 1)) / jnp.maximum(supervised.sum(), 1)
    return jax.lax.rsqrt(mean_squares + 1e-3 * jnp.median(mean_squares) + 1e-12)
