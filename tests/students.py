"""Untrained push-forward models, and an oracle that runs one window alone under a plain causal mask."""

import jax
import jax.numpy as jnp
import numpy as np

from jspec.methods.kforcing import KForcing, PushForward, PushForwardConfig
from jspec.models.block import Block
from jspec.models.weights import initialise


def random_student(target, k=4, seed=1, **settings):
    config = PushForwardConfig(**vars(target.config), k=k, **settings)
    network = initialise(PushForward(config, target.dtype, target.placement), jax.random.key(seed))
    return KForcing(network, draft_tokens=k)


def window_alone(network, context, z):
    """The logits of the k tokens after `context`."""
    padded = np.pad(context, (0, 64 - len(context)))
    return np.array(_window(network, padded, len(context), jnp.asarray(z, jnp.float32)))


@jax.jit
def _window(network, tokens, length, z):
    noise = network.noise_encoder(z[None], network.config.temperature, network.scope)
    x = jax.lax.dynamic_update_slice_in_dim(network.embed(tokens[None]), noise, length, 1)
    hidden = network(x, Block.causal(jnp.zeros(1, jnp.int32), len(tokens))).hidden
    return network.window_logits(jax.lax.dynamic_slice_in_dim(hidden, length, noise.shape[1], 1))[0]
