"""Distillation: a smaller model learns the target's next-token distribution on the target's own text."""

import jax
from jaxtyping import Array

from jspec.models.transformer import Transformer
from jspec.training.anchors import Anchors
from jspec.training.batches import Batch
from jspec.training.recipe import Recipe
from jspec.training.vocabulary import chunked, soft_cross_entropy


def loss(
    student: Transformer, target: Transformer, batch: Batch, anchors: Anchors, keys: Array, recipe: Recipe
) -> dict[str, Array]:
    vocab = min(student.config.vocab, target.config.vocab)  # they may pad their tables differently

    def losses(own: Array, theirs: Array) -> Array:
        return soft_cross_entropy(jax.nn.softmax(target.logits(theirs)[:, :vocab]), student.logits(own)[:, :vocab])

    hidden, weights = student(batch.rows.tokens, batch.rows.block()).hidden, anchors.valid[:, 0]
    each = chunked(losses, vocab, anchors.take(hidden, 0), anchors.take(batch.hidden, 0))
    return {"loss": (weights * each).sum(), "weight": weights.sum()}
