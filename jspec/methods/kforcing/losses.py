"""K-Forcing: a window of k noises after every anchor, and the cross-entropy to the k tokens that they stand for."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.decoding.context import argmax
from jspec.decoding.sampling import pick
from jspec.methods.kforcing.drafter import PushForward
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Rows, Sums
from jspec.methods.shared.vocabulary import chunked, cross_entropy
from jspec.models.cache import with_length
from jspec.models.transformer import Transformer

Noise = Float[Array, "anchors k"]
Labels = Int[Array, "anchors k"]


def windows(network: PushForward, rows: Rows, anchors: Anchors) -> Callable[[Array, Noise], Array]:
    """Reads the rows once. The result runs some more tokens and then noise after every anchor, each window apart."""
    # Sliding windows are measured along the row. Rotary attention sees only differences, so positions may be too.
    index = jnp.broadcast_to(jnp.arange(rows.tokens.shape[1]), rows.tokens.shape)
    positions = index if network.config.rotary else index - rows.first
    entries = network(rows.tokens, rows.block().replace(positions=positions, key_positions=positions)).entries
    cache = anchors.model_cache(entries, network.placement)
    cache = with_length(cache, cache.length + 1)
    start = anchors.take(positions, 0) + 1
    return lambda tokens, z: network.push(tokens, jnp.full(len(z), tokens.shape[1]), z, start, cache)[0]


def self_forced(student: PushForward, teacher: Transformer, batch: Batch, anchors: Anchors, z: Noise) -> Labels:
    """The noise comes first, and the teacher labels it: the model for k = 1, and otherwise a student of k / 2."""
    vocab, temperature = min(student.config.vocab, teacher.config.vocab), student.config.temperature
    if not isinstance(teacher, PushForward):

        def sample(hidden: Array, z: Array) -> Array:
            logits = teacher.logits(hidden)[:, :vocab]
            return pick(logits / temperature, z) if temperature else argmax(logits)

        return chunked(sample, vocab, anchors.take(batch.hidden, 0), z[:, 0])[:, None]

    def choose(hidden: Array, z: Array) -> Array:
        return teacher.choose(teacher.window_logits(hidden)[..., :vocab], z)

    push, labels = windows(teacher, batch.rows, anchors), jnp.zeros((len(z), 0), jnp.int32)
    for half in jnp.split(z, 2, axis=1):
        labels = jnp.concatenate([labels, chunked(choose, half.shape[1] * vocab, push(labels, half), half)], axis=1)
    return labels


def inverted(teacher: Transformer, batch: Batch, u: Float[Array, "rows length"], temperature: float) -> Array:
    """For each position, the noise that samples the data's next token: a share u of the way through its interval."""

    def invert(hidden: Array, token: Array, u: Array) -> Array:
        p, ids = jax.nn.softmax(teacher.logits(hidden) / temperature), jnp.arange(teacher.config.vocab)
        return (p * jnp.where(ids == token[:, None], u[:, None], ids < token[:, None])).sum(-1)

    flat = (jax.lax.collapse(x, 0, 2) for x in (batch.hidden, jnp.roll(batch.rows.tokens, -1, 1), u))
    return chunked(invert, teacher.config.vocab, *flat).reshape(u.shape)


def loss(student: PushForward, teacher: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
    config, k = student.config, student.config.k

    def uniform(*shape: int) -> Array:
        return jax.vmap(lambda key: jax.random.uniform(key, shape))(batch.keys)

    z = uniform(anchors.positions.shape[1], k).reshape(-1, k)
    if config.objective == "self-forcing":
        labels = self_forced(student, teacher, batch, anchors, z)
        counted = jnp.broadcast_to(anchors.valid[:, :1], z.shape)  # the real continuation is never a label
    else:
        labels, counted = anchors.take(batch.rows.tokens, jnp.arange(k) + 1), anchors.valid
    if config.objective == "inversion":
        within = uniform(batch.rows.tokens.shape[1])
        z = anchors.take(inverted(teacher, batch, within, config.temperature), jnp.arange(k))

    def score(hidden: Array, labels: Array) -> tuple[Array, Array]:
        logits = student.window_logits(hidden)
        return cross_entropy(labels, logits), argmax(logits) == labels

    hidden = windows(student, batch.rows, anchors)(labels[:, :0], z)
    losses, right = chunked(score, k * config.vocab, hidden, labels)
    right &= counted
    accuracies = {f"accuracy_{j + 1}": right[:, j].sum() for j in range(k)} | {"all_right": right.all(1).sum()}
    return {"loss": (counted * losses).sum() / k, **accuracies, "weight": counted.sum() / k}
