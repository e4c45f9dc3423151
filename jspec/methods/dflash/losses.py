"""DFlash: a masked block at every anchor, with a cross-entropy that decays along the block."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.methods.dflash.drafter import DFlashNetwork
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Sums
from jspec.methods.shared.vocabulary import chunked, cross_entropy
from jspec.models.transformer import Transformer


def blocks(
    network: DFlashNetwork, target: Transformer, batch: Batch, anchors: Anchors
) -> Float[Array, "anchors depth width"]:
    entries = network.inject(batch.features, jnp.zeros(len(batch.features), jnp.int32))
    hidden = network(target, anchors.take(batch.rows.tokens, 0), anchors.cache(entries, network.placement))
    return hidden[:, : anchors.valid.shape[1]]


def labels_and_weights(
    network: DFlashNetwork, batch: Batch, anchors: Anchors, decay: float
) -> tuple[Int[Array, "anchors depth"], Float[Array, "anchors depth"]]:
    steps = jnp.arange(anchors.valid.shape[1])
    return network.draft_ids(anchors.take(batch.rows.tokens, steps + 1)), anchors.valid * jnp.exp(-steps / decay)


def loss(network: DFlashNetwork, target: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
    hidden, vocab = blocks(network, target, batch, anchors), network.config.draft_vocab
    labels, weights = labels_and_weights(network, batch, anchors, recipe.loss_decay)
    size = labels.shape[1] * vocab
    losses = chunked(lambda h, ids: cross_entropy(ids, network.head(target, h)), size, hidden, labels)
    return {"loss": (weights * (labels < vocab) * losses).sum(), "weight": weights.sum()}
