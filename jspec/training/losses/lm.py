"""Next-token prediction, which makes a small teacher from text."""

from jaxtyping import Array

from jspec.models.transformer import Transformer
from jspec.training.anchors import Anchors
from jspec.training.batches import Batch
from jspec.training.recipe import Recipe
from jspec.training.vocabulary import chunked, cross_entropy


def loss(
    model: Transformer, target: Transformer, batch: Batch, anchors: Anchors, keys: Array, recipe: Recipe
) -> dict[str, Array]:
    hidden, weights = model(batch.rows.tokens, batch.rows.block()).hidden, anchors.valid[:, 0]
    inputs = anchors.take(hidden, 0), anchors.take(batch.rows.tokens, 1)
    each = chunked(lambda h, ids: cross_entropy(ids, model.logits(h)), model.config.vocab, *inputs)
    return {"loss": (weights * each).sum(), "weight": weights.sum()}
