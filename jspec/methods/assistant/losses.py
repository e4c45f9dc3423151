"""An assistant learns the target's distribution at each step of a chain on its own states, as EAGLE-3 does."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jspec.methods.assistant.drafter import AssistantNetwork
from jspec.methods.eagle.losses import STEP_DECAY
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Rows, Sums
from jspec.methods.shared.vocabulary import chunked
from jspec.models.transformer import Transformer


def unroll(
    network: AssistantNetwork, target: Transformer, rows: Rows, anchors: Anchors
) -> tuple[Float[Array, "anchors depth width"], Float[Array, "anchors depth target_width"]]:
    """What its head reads, and what the target's does. The target runs here, since batches keep no keys and values."""
    block, steps = rows.block(), jnp.arange(anchors.valid.shape[1])
    out = target(rows.tokens, block)
    entries = jax.tree.map(lambda x: x.astype(network.dtype), out.entries)  # no gradient may pass through float16
    cache = anchors.model_cache(entries, network.placement)
    state, outputs = anchors.take(out.hidden, -1)[:, None], []
    for step in range(len(steps)):
        y, state = network(
            target, anchors.take(rows.tokens, step)[:, None], state, cache, anchors.take(block.positions, 0)
        )
        outputs.append(y)
    return jnp.concatenate(outputs, axis=1), anchors.take(out.hidden, steps)


def loss(network: AssistantNetwork, target: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
    def terms(y: Array, hidden: Array) -> Sums:
        p = jax.nn.softmax(target.logits(hidden))
        found = {"token": optax.softmax_cross_entropy(network.head(target, y), p)}
        if (clusters := network.masked_embedding) is not None:
            masses = p[..., clusters.members].sum(-1)
            found["cluster"] = optax.softmax_cross_entropy(clusters.centroids(y, network.scope), masses)
        return found

    depth = anchors.valid.shape[1]
    each = chunked(terms, depth * network.config.vocab, *unroll(network, target, batch.rows, anchors))
    weights = anchors.valid * STEP_DECAY ** jnp.arange(depth)
    sums = {name: (weights * term).sum() for name, term in each.items()}
    return {"loss": jnp.stack(list(sums.values())).sum(), **sums, "weight": weights.sum()}
