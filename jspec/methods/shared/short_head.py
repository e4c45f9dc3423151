"""Cuts a drafter's head to the frequent tokens (FR-Spec, arXiv 2502.14856). It can then propose no others.

The lowest ids stand in for a count: a byte-pair tokenizer numbers its merges from the most frequent down.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jspec.methods.shared.network import DraftNetwork, Offsets
from jspec.models.linear import Linear, Table
from jspec.models.transformer import Transformer
from jspec.models.weights import Network, map_weights
from pallas_kernels.backend import round_up


def shorten_head(network: Network, target: Transformer, tokens: int) -> Network:
    size = round_up(tokens, network.placement.size("tensor"))

    def copy_of(old: Linear, kind: type[Linear], count: int) -> Linear:
        rows = old.lookup(jnp.arange(count)).astype(target.dtype)
        new = kind(rows.shape[1], min(count, old.outputs), target.dtype, ("vocab", "width"))
        return map_weights(lambda _, weight: jax.device_put(rows, network.sharding(weight)), new)

    if not isinstance(network, DraftNetwork) and type(network) is not Transformer:
        raise ValueError(f"drafter_vocab={tokens} does not suit this drafter, whose head cannot be cut: leave it out")
    if isinstance(network, Transformer):
        if size >= network.config.vocab:
            return network
        whole = round_up(network.config.vocab, network.placement.size("tensor"))
        table = copy_of(network.embed_tokens, Table, whole) if network.config.tied else network.embed_tokens
        return network.replace(embed_tokens=table, lm_head=copy_of(network.head, Linear, size))

    if size >= network.config.draft_vocab:
        return network
    offsets = (network.target_ids()[:size] - jnp.arange(size)).astype(jnp.int32)
    return network.with_head(lambda old: copy_of(old, Linear, size), target).replace(
        config=dataclasses.replace(network.config, draft_vocab=size, own_head=True),
        d2t=Offsets(jax.device_put(offsets, network.placement.sharding(("ids",))), dims=("ids",)),
    )
