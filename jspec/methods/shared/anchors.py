"""Training drafts from many positions of a row at once. Each such anchor is the root of one round of decoding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache, SharedPrefix
from jspec.models.model_cache import ModelCache, ModelEntries
from jspec.parallel.mesh import Placement
from pallas_kernels.span_attention import Spans

Sums = dict[str, Array]


class Rows(NamedTuple):
    tokens: Int[Array, "rows length"]
    supervised: Bool[Array, "rows length"]
    first: Int[Array, "rows length"]  # where the position's document starts

    def block(self) -> Block:
        """Causal within each document, whose positions start from 0."""
        index = jnp.arange(self.tokens.shape[1])
        spans = Spans.causal(jnp.asarray(self.first))
        return Block.tree(index - self.first, spans.visible(index)).replace(spans=spans)


class Batch(NamedTuple):
    rows: Rows
    features: Float[Array, "rows length features"]
    hidden: Float[Array, "rows length width"]  # what the target's head reads: its logits are never stored
    keys: Any = None  # a random key for each row, which the trainer adds
    temperature: Any = None  # at which the drafter will be used, which it adds too


class Anchors(NamedTuple):
    """The anchors of all rows, in one list. Proposal k, from 0, is for the token at the anchor's position + 1 + k."""

    positions: Int[Array, "rows count"]
    first: Int[Array, " anchors"]
    valid: Bool[Array, "anchors depth"]  # until a label is unsupervised, or in another document

    @classmethod
    def at(cls, rows: Rows, positions: Int[Array, "rows count"], depth: int, *, alone: bool = False) -> "Anchors":
        """A root is a generated token. But a network that runs `alone` gives the first token too, from the prompt."""
        steps = jnp.arange(depth + 1)
        first = _take(rows.first, positions, steps)
        good = _take(rows.supervised, positions, steps) & (first == first[:, :1])
        good &= positions.reshape(-1, 1) + steps < rows.tokens.shape[1]
        good = good | (steps == 0) if alone else good & (positions.reshape(-1, 1) > first)
        return cls(positions, first[:, 0], jnp.cumprod(good, axis=1)[:, 1:] > 0)

    @classmethod
    def draw(cls, rows: Rows, keys: Array, count: int, depth: int, *, alone: bool = False) -> "Anchors":
        """Uniformly among those with something to learn. Where they are too few, the rest are invalid."""
        everywhere = jnp.broadcast_to(jnp.arange(rows.tokens.shape[1]), rows.tokens.shape)
        eligible = cls.at(rows, everywhere, 1, alone=alone).valid.reshape(everywhere.shape)
        luck = jax.vmap(lambda key: jax.random.uniform(key, everywhere.shape[1:]))(keys)
        return cls.at(rows, jnp.sort(jnp.argsort(luck - eligible)[:, :count]), depth, alone=alone)

    def take(self, x: Array, offsets: ArrayLike) -> Array:
        """From [rows, length, ...] to [anchors, *offsets, ...]."""
        return _take(x, self.positions, offsets)

    def cache(self, entries: Entries, placement: Placement) -> KVCache:
        """As decoding would have it: each anchor sees the entries of its document that are strictly before it."""
        return KVCache(SharedPrefix(entries, self.first), self.positions.reshape(-1), placement)  # type: ignore[arg-type]

    def model_cache(self, entries: ModelEntries, placement: Placement) -> ModelCache:
        """As `cache`, for every stack of a model that has keys and values."""
        parts = (self.cache(part, placement) if isinstance(part, Entries) else None for part in entries)
        return ModelCache(tuple(parts))


def _take(x: Array, positions: Array, offsets: ArrayLike) -> Array:
    taken = jax.vmap(lambda row, where: row.at[jnp.add.outer(where, jnp.asarray(offsets))].get(mode="clip"))
    return jax.lax.collapse(taken(x, positions), 0, 2)
