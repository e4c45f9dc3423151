"""DSpark: cross-entropy, the L1 distance to the target, and the confidence in the acceptance.

That is 1 - L1 / 2 at the data's temperature, and for greedy data whether the two argmaxes agree. The paper takes it at
temperature 1 always.
"""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from jspec.methods.dflash.losses import blocks, labels_and_weights
from jspec.methods.dspark.drafter import DSparkNetwork
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Sums
from jspec.methods.shared.vocabulary import chunked, cross_entropy, teacher
from jspec.models.transformer import Transformer

WEIGHTS = {"cross_entropy": 0.1, "distance": 0.9, "confidence": 1.0}
# A greedy target is certain. The distance to that has no gradient where the drafter is most wrong.
GREEDY_WEIGHTS = {"cross_entropy": 1.0, "distance": 0.0, "confidence": 1.0}


def teacher_forced(
    network: DSparkNetwork, target: Transformer, hidden: Float[Array, "anchors depth width"], previous: Array
) -> tuple[Float[Array, "anchors depth draft_vocab"], Float[Array, "anchors depth"]]:
    """Each proposal's logits and the logit of its confidence, given the data's token before it."""
    state = jnp.zeros((len(hidden), network.config.rank))
    if network.config.head == "rnn":
        steps = []
        for k in range(hidden.shape[1]):
            *step, state = network.step(hidden[:, k], previous[:, k], state)
            steps.append(step)
        bias, confidence = jax.tree.map(lambda *x: jnp.stack(x, 1), *steps)
    else:
        bias, confidence, _ = network.step(hidden, previous, state)
    return network.head(target, hidden) + bias, confidence


def loss(network: DSparkNetwork, target: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
    vocab, steps = network.config.draft_vocab, jnp.arange(anchors.valid.shape[1])
    temperature = 1.0 if batch.temperature is None else batch.temperature
    greedy, temperature = temperature == 0, jnp.where(temperature == 0, 1, temperature)
    distribution = teacher(target, network, temperature)
    labels, weights = labels_and_weights(network, batch, anchors, recipe.loss_decay)

    def terms(hidden: Array, previous: Array, labels: Array, target_hidden: Array) -> dict[str, Array]:
        logits, confidence = teacher_forced(network, target, hidden, previous)
        q, p = jax.nn.softmax(logits / temperature), distribution(target_hidden)
        distance, draftable = jnp.abs(q - p).sum(-1), labels < vocab
        acceptance = jnp.where(greedy, q.argmax(-1) == p.argmax(-1), (1 - distance / 2).clip(0, 1))
        acceptance = lax.stop_gradient(draftable * acceptance)
        return {
            "cross_entropy": draftable * cross_entropy(labels, logits),
            "distance": draftable * distance,
            "confidence": optax.sigmoid_binary_cross_entropy(confidence, acceptance),
        }

    inputs = blocks(network, target, batch, anchors), anchors.take(batch.rows.tokens, steps), labels
    each = chunked(terms, len(steps) * vocab, *inputs, anchors.take(batch.hidden, steps))
    sums = {name: (weights * term).sum() for name, term in each.items()}
    shares = {name: jnp.where(greedy, GREEDY_WEIGHTS[name], WEIGHTS[name]) for name in sums}
    return {"loss": sum(shares[name] * sums[name] for name in sums), **sums, "weight": weights.sum()}  # type: ignore[dict-item]
