"""EAGLE-1's feature regression, and EAGLE-3's training-time test."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jspec.methods.eagle.drafter import Eagle1Network, Eagle3Network
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Sums
from jspec.methods.shared.frontier import Frontier
from jspec.methods.shared.vocabulary import chunked, teacher
from jspec.models.transformer import Transformer

Network = Eagle1Network | Eagle3Network
TOKEN_WEIGHT = 0.1  # EAGLE-1's, beside a weight of 1 for its feature loss
STEP_DECAY = 0.8  # EAGLE-3's


def unroll(
    network: Network, target: Transformer, batch: Batch, anchors: Anchors, depth: int
) -> Float[Array, "anchors depth width"]:
    """Drafts a chain from every anchor. Each step takes the data's token, and the drafter's own output before."""
    tokens, count = batch.rows.tokens, len(anchors.valid)
    # Positions count from the start of the row, as anchors do. Rotary attention sees only their differences.
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    block = batch.rows.block().replace(positions=positions, key_positions=positions)
    embedded = network.embed(target, jnp.roll(tokens, -1, 1))
    views = network.views(block, network.empty_cache(len(tokens), 0))
    known, entries = network(embedded, network.fuse(batch.features.astype(jnp.float32)), views)

    cache, scratch = anchors.cache(entries, network.placement), network.empty_cache(count, 0).scratch(depth - 1)
    outputs = [anchors.take(known, -1)[:, None]]  # the row that holds the anchor is one position before it
    for level in range(1, depth):
        token = anchors.take(tokens, level)[:, None]
        ancestors = jnp.broadcast_to(jnp.arange(depth - 1) < level, (count, 1, depth - 1))
        block = Frontier(jnp.int32(level), token, token, ancestors).block(cache.length - 1)
        output, scratch = network(network.embed(target, token), outputs[-1], network.views(block, cache, scratch))
        outputs.append(output)
    return jnp.concatenate(outputs, axis=1)


def _token_losses(network: Network, target: Transformer, outputs: Array, hidden: Array) -> Float[Array, "*tokens"]:
    labels = teacher(target, network)

    def losses(outputs: Array, hidden: Array) -> Array:
        return optax.softmax_cross_entropy(network.logits(target, outputs), labels(hidden))

    return chunked(losses, outputs.shape[1] * network.config.draft_vocab, outputs, hidden)


def eagle1_loss(network: Eagle1Network, target: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
    noise = jax.vmap(lambda key: jax.random.uniform(key, batch.features.shape[1:], minval=-1))(batch.keys)
    noisy = batch._replace(features=batch.features + recipe.feature_noise * noise)
    outputs = unroll(network, target, noisy, anchors, 1)
    wanted, weights = anchors.take(batch.hidden, jnp.arange(1)), anchors.valid[:, :1]
    feature = (weights * optax.huber_loss(outputs, wanted).mean(-1)).sum()
    token = (weights * _token_losses(network, target, outputs, wanted)).sum()
    return {"loss": feature + TOKEN_WEIGHT * token, "feature": feature, "token": token, "weight": weights.sum()}


def eagle3_loss(network: Eagle3Network, target: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
    steps = jnp.arange(anchors.valid.shape[1])
    outputs = unroll(network, target, batch, anchors, len(steps))
    labels = network.draft_ids(anchors.take(batch.rows.tokens, steps + 1))
    counted = anchors.valid & (labels < network.config.draft_vocab)
    by_step = (counted * _token_losses(network, target, outputs, anchors.take(batch.hidden, steps))).sum(0)
    return {"loss": (by_step * STEP_DECAY**steps).sum(), "first": by_step[0], "weight": counted[:, 0].sum()}
