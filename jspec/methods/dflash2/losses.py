"""DFlash 2, as speculators trains it: DFlash's cross-entropy, and the selector's among its candidates."""

import jax.numpy as jnp
from jaxtyping import Array

from jspec.methods.dflash.losses import blocks, labels_and_weights
from jspec.methods.dflash2.drafter import DFlash2Network
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Sums
from jspec.methods.shared.vocabulary import chunked, cross_entropy
from jspec.models.transformer import Transformer


def loss(network: DFlash2Network, target: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
    vocab, selector, scope = network.config.draft_vocab, network.candidate_selector, network.scope
    labels, weights = labels_and_weights(network, batch, anchors, recipe.loss_decay)

    def terms(hidden: Array, previous: Array, labels: Array) -> Sums:
        logits = network.head(target, hidden)
        ids = network.shortlist(logits)[1]
        # A label that is no candidate takes the place of the weakest.
        ids = ids.at[..., -1].set(jnp.where((ids == labels[..., None]).any(-1), ids[..., -1], labels))
        scores = jnp.take_along_axis(logits, ids, axis=-1)
        scores += selector(selector.keys(hidden, network.target_ids()[ids], scope), previous, scope)
        place = (ids == labels[..., None]).argmax(-1)
        return {"cross_entropy": cross_entropy(labels, logits), "selector": cross_entropy(place, scores)}

    previous = anchors.take(batch.rows.tokens, jnp.arange(labels.shape[1]))
    inputs = blocks(network, target, batch, anchors), previous, jnp.minimum(labels, vocab - 1)
    each = chunked(terms, labels.shape[1] * vocab, *inputs)
    sums = {name: (weights * (labels < vocab) * term).sum() for name, term in each.items()}
    return {"loss": sums["cross_entropy"] + sums["selector"], **sums, "weight": weights.sum()}
