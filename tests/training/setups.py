import functools

import jax
import numpy as np

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.methods import method_named
from jspec.methods.shared.student import blank
from jspec.trainer.batches import Batches, Document, pack
from jspec.trainer.trainer import Trainer
from jspec.training.recipe import Recipe
from tests.fixtures import target_folder

FOLDER = target_folder("dspark")


def documents(*lengths, vocab=128):
    random = np.random.default_rng(0)
    return [Document(random.integers(0, vocab, length), [(3, length)]) for length in lengths]


@functools.cache
def target_at(folder, **mesh):
    return jspec.load_model(folder, mesh=mesh)


def make_student(recipe, checkpoint, target, rows):
    return method_named(recipe.method).student(recipe, checkpoint, target, rows, 1.0)


def designed(recipe, target):
    method = method_named(recipe.method)
    return blank(method.network, method.design(recipe, target.config, np.zeros(target.config.vocab)), target)


def trainer_for(method, folder=FOLDER, mesh=None, rows=None, **settings):
    """A trainer, its batches, and a first state in which no weight is zero."""
    small = {"draft_tokens": 3} | ({"rank": 8} if method == "dspark" else {})
    target, recipe = target_at(folder, **mesh or {}), Recipe(method, **small | settings)
    rows = pack(documents(9, 14, 20, 11, 24, 7, 12, vocab=target.config.vocab), 24) if rows is None else rows
    student = make_student(recipe, Checkpoint(folder), target, rows)
    random = np.random.default_rng(0)
    noisy = {n: x if n == "d2t" else x + 0.05 * random.standard_normal(x.shape) for n, x in student.values.items()}
    trainer = Trainer(student._replace(values=noisy), target, recipe)
    return trainer, Batches(target, rows, student.feature_layers, recipe.batch_size or 1, 0), trainer.start({})


def assert_close(actual, expected, tolerance=1e-4):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance), actual, expected)
