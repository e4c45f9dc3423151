"""A small model with recurrent layers, whose states matter for many tokens."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jspec.models.config import Recurrence
from jspec.models.transformer import Transformer
from jspec.models.weights import initialise, map_weights
from tests.helpers import random_model
from tests.parallel.meshes import MOE, VOCAB


@functools.cache
def hybrid(kernels="auto", kinds="RRARRA", experts=False):
    plain = random_model(kernels=kernels, **MOE if experts else {"vocab_size": VOCAB})
    attention = dataclasses.replace(plain.config.layer, output_gate=True)
    sizes = Recurrence(key_heads=2, value_heads=4, key_dim=10, value_dim=6, taps=4)
    layers = tuple(dataclasses.replace(attention, recurrence=sizes if kind == "R" else None) for kind in kinds)
    config = dataclasses.replace(plain.config, layer=attention, unlike=layers, windows=(None,) * len(kinds))
    model = initialise(Transformer(config, plain.dtype, plain.placement), jax.random.key(0))
    slow_decays = jnp.linspace(-5, 0, sizes.value_heads)
    return map_weights(lambda name, w: w[...] * slow_decays if name.endswith("A_log") else w[...], model)
