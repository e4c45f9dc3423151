"""A hashed table of what the target has predicted after a text's last few tokens."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jspec.methods.recycle.hashing import Pattern, Salts, address, winners

ORDER = 4  # the most tokens in a key
# The empty key holds the commonest tokens, for when nothing else is known. The last key skips the last token: what
# the target expected after a rejected guess often also follows the token that took its place.
KEYS: tuple[Pattern, ...] = ((), (0,), (0, 1), (0, 1, 2), (0, 1, 2, 3), (1, 2))
TOP = 8  # tokens in an entry
ENTRIES = 2**18
MOST_WEIGHT = 32.0  # of an entry, so that old predictions fade


class Entries(NamedTuple):
    """What the table holds for each of a node's keys. A key that it does not hold has the weight 0."""

    weights: Float[Array, "rows nodes keys"]
    tokens: Int[Array, "rows nodes keys top"]
    probabilities: Float[Array, "rows nodes keys top"]

    def or_heavier(self, others: "Entries") -> "Entries":
        """For each key, the entry that has seen more."""
        keeps = (self.weights >= others.weights)[..., None]
        return Entries(
            weights=jnp.maximum(self.weights, others.weights),
            tokens=jnp.where(keeps, self.tokens, others.tokens),
            probabilities=jnp.where(keeps, self.probabilities, others.probabilities),
        )


class PredictionTable(struct.PyTreeNode):
    """An entry is the weighted mean of the predictions made after its key, cut to the likeliest tokens."""

    tags: UInt32[Array, "entries 2"]
    weights: Float[Array, " entries"]
    tokens: Int[Array, "entries top"]
    probabilities: Float[Array, "entries top"]

    @classmethod
    def empty(cls, entries: int = ENTRIES) -> Self:
        return cls(
            tags=jnp.zeros((entries, 2), jnp.uint32),
            weights=jnp.zeros(entries, jnp.float32),
            tokens=jnp.zeros((entries, TOP), jnp.int32),
            probabilities=jnp.zeros((entries, TOP), jnp.float32),
        )

    def read(self, salts: Salts, last: Int[Array, "rows nodes order"]) -> Entries:
        """`last` holds each node's last tokens, its own first."""
        slots, tags = address(salts, last, KEYS, len(self.tags))
        found = (self.tags[slots] == tags).all(-1)
        return Entries(
            weights=jnp.where(found, self.weights[slots], 0),
            tokens=jnp.where(found[..., None], self.tokens[slots], 0),
            probabilities=jnp.where(found[..., None], self.probabilities[slots], 0),
        )

    def teach(
        self,
        salts: Salts,
        last: Int[Array, "nodes order"],
        tokens: Int[Array, "nodes some"],
        probabilities: Float[Array, "nodes some"],
        weights: Float[Array, " nodes"],
    ) -> Self:
        """Adds each node's prediction under all its keys, with a weight from 0, which teaches nothing, to 1.

        Of the nodes that want one slot, those of full weight come first, and then the earliest. A slot that holds
        another key loses the node's weight, and changes hands once none is left. So rare keys spare common ones.
        """
        size = len(self.tags)
        slots, tags = address(salts, last[:, None], KEYS, size)
        slots = slots.reshape(-1)
        tags = tags.reshape(-1, 2)
        node = jnp.arange(len(slots)) // len(KEYS)
        added = weights[node]
        ranks = jnp.arange(len(slots)) + jnp.where(added < 1, len(slots), 0)
        wins = winners(jnp.where(added > 0, slots, size), ranks, size)

        held = self.weights[slots]
        is_same_key = (self.tags[slots] == tags).all(-1)
        only_wears = ~is_same_key & (held > added)
        total = jnp.where(is_same_key, held, 0) + added
        share = (added / jnp.maximum(total, 1e-9))[:, None]
        merged_tokens, merged_probabilities = _likeliest_of_both(
            self.tokens[slots],
            self.probabilities[slots] * (1 - share),
            tokens[node],
            probabilities[node] * share,
        )
        new_weights = jnp.where(only_wears, held - added, jnp.minimum(total, MOST_WEIGHT))

        def write(old: Array, new: Array, wanted: Bool[Array, " writers"]) -> Array:
            return old.at[jnp.where(wanted, slots, size)].set(new, mode="drop")

        rewrites = wins & ~only_wears
        return self.replace(
            tags=write(self.tags, tags, rewrites),
            weights=write(self.weights, new_weights, wins),
            tokens=write(self.tokens, merged_tokens, rewrites),
            probabilities=write(self.probabilities, merged_probabilities, rewrites),
        )


def sum_by_token(tokens: Int[Array, "*batch many"], values: Float[Array, "*batch many"]) -> Float[Array, "*batch many"]:
    """The total of each token's values at its first place, and 0 at its others."""
    same = tokens[..., :, None] == tokens[..., None, :]
    totals = jnp.where(same, values[..., None, :], 0).sum(-1)
    is_repeat = (same & jnp.tri(tokens.shape[-1], k=-1, dtype=bool)).any(-1)
    return jnp.where(is_repeat, 0, totals)


def _likeliest_of_both(
    old_tokens: Array, old_probabilities: Array, new_tokens: Array, new_probabilities: Array
) -> tuple[Int[Array, "writers top"], Float[Array, "writers top"]]:
    tokens = jnp.concatenate([old_tokens, new_tokens], axis=-1)
    totals = sum_by_token(tokens, jnp.concatenate([old_probabilities, new_probabilities], axis=-1))
    probabilities, places = lax.top_k(totals, TOP)
    return jnp.take_along_axis(tokens, places, axis=-1), probabilities
