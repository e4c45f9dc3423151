"""Next-token prediction, which makes a small teacher from text, and no drafter."""

import numpy as np

from jspec.checkpoints.files import Checkpoint
from jspec.methods.method import Method
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Rows, Sums
from jspec.methods.shared.student import Student, pruned, random_weight
from jspec.methods.shared.vocabulary import chunked, cross_entropy
from jspec.models.transformer import Transformer


class LanguageModel(Method):
    name, settings = "lm", ("width", "vocab")

    def student(self, recipe: Recipe, base: Checkpoint, target: Transformer, rows: Rows, temperature: float) -> Student:
        """A recipe with a width is for a new model, and the checkpoint then gives only its shape."""
        student, random = pruned(base, target, recipe.layers), np.random.default_rng(recipe.seed)
        if recipe.width:
            student = student._replace(values={n: random_weight(n, x.shape, random) for n, x in student.values.items()})
        return student._replace(reads_target=False)

    def loss(self, model: Transformer, target: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
        hidden, weights = model(batch.rows.tokens, batch.rows.block()).hidden, anchors.valid[:, 0]
        inputs = anchors.take(hidden, 0), anchors.take(batch.rows.tokens, 1)
        each = chunked(lambda h, ids: cross_entropy(ids, model.logits(h)), model.config.vocab, *inputs)
        return {"loss": (weights * each).sum(), "weight": weights.sum()}
