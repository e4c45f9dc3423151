"""The smallest drafter with a shared state, whose counts tell a test what it has been taught."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jspec import Draft, Drafter


class Table(NamedTuple):
    following: jax.Array  # [vocab]: the target's likeliest token after each, or -1
    salts: jax.Array  # [vocab, 2]: of the row that taught it
    nodes: jax.Array  # how many it has learned from
    accepted: jax.Array
    tokens: jax.Array  # how many of text it has been told


class Successors(Drafter):
    saved: Table | None = None
    draft_tokens: int = struct.field(default=3, kw_only=True, pytree_node=False)

    top_tokens = property(lambda self: 2)

    def start_shared(self, target):
        if self.saved is not None:
            return self.saved
        vocab, zero = target.config.vocab, jnp.int32(0)
        return Table(jnp.full(vocab, -1, jnp.int32), jnp.zeros((vocab, 2), jnp.uint32), zero, zero, zero)

    def learn(self, target, table, expected):
        last = jnp.where(expected.live, expected.endings(1)[:, 0], target.config.vocab)
        is_first = ~jnp.tril(last[:, None] == last, -1).any(1)
        slots = jnp.where(is_first, last, target.config.vocab)
        return table._replace(
            following=table.following.at[slots].set(expected.tokens[:, 0], mode="drop"),
            salts=table.salts.at[slots].set(expected.salts, mode="drop"),
            nodes=table.nodes + expected.live.sum(),
            accepted=table.accepted + expected.accepted.sum(),
        )

    def remember(self, target, table, memory, text):
        _, _, filled = text.places()
        return table._replace(tokens=table.tokens + filled.sum()), memory

    def propose(self, target, memory, context, depth):
        table, tokens = context.shared, [context.root]
        for _ in range(self.draft_tokens):
            is_own = (table.salts[tokens[-1]] == context.salts).all(1) & (tokens[-1] >= 0)
            tokens.append(jnp.where(is_own, table.following[tokens[-1]], -1))
        return Draft.chain(context.root, jnp.stack(tokens[1:], axis=1)), memory

    def without_salted(self, table):
        return table._replace(following=jnp.where(table.salts.any(1), -1, table.following), salts=table.salts * 0)
