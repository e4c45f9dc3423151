"""A hashed store of earlier answers, as the passage that followed each few tokens."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int, UInt32

from jspec.methods.recycle.hashing import Salts, address, winners

PASSAGE = 32  # tokens, and so the longest chain
CUES = (4, 16)  # how many tokens before a passage find it. The longer cue tells apart places that end alike
CUE_PATTERNS = tuple(tuple(range(length)) for length in CUES)
PASSAGES = 2**16


def last_tokens(
    text: Int[Array, "rows slots"], ends: Int[Array, "rows places"], count: int
) -> Int[Array, "rows places count"]:
    """The tokens before each end, the nearest first, and -1 where the text has not begun."""
    places = ends[..., None] - 1 - jnp.arange(count)
    return jnp.where(places >= 0, jnp.take_along_axis(text[:, None], places, axis=2, mode="clip"), -1)


def following_tokens(
    text: Int[Array, "rows slots"], lengths: Int[Array, " rows"], starts: Int[Array, "rows places"], count: int
) -> Int[Array, "rows places count"]:
    """The tokens from each start on, and -1 outside the text."""
    places = starts[..., None] + jnp.arange(count)
    inside = (places >= 0) & (places < lengths[:, None, None])
    return jnp.where(inside, jnp.take_along_axis(text[:, None], places, axis=2, mode="clip"), -1)


class PassageStore(struct.PyTreeNode):
    """A slot holds the latest passage whose cue falls there. Where its answer ended, it is padded with -1."""

    tags: UInt32[Array, "passages 2"]
    tokens: Int[Array, "passages length"]

    @classmethod
    def empty(cls, passages: int = PASSAGES) -> Self:
        return cls(tags=jnp.zeros((passages, 2), jnp.uint32), tokens=jnp.zeros((passages, PASSAGE), jnp.int32))

    def read(
        self, salts: Salts, text: Int[Array, "rows slots"], lengths: Int[Array, " rows"]
    ) -> Int[Array, "rows cues length"]:
        """What followed each text's ending before, by each cue. A passage that is not held is all -1."""
        slots, tags = address(salts, last_tokens(text, lengths[:, None], max(CUES)), CUE_PATTERNS, len(self.tags))
        found = (self.tags[slots] == tags).all(-1, keepdims=True)
        return jnp.where(found, self.tokens[slots], -1)[:, 0]

    def teach(
        self,
        salts: Salts,
        text: Int[Array, "rows slots"],
        lengths: Int[Array, " rows"],
        answer_starts: Int[Array, " rows"],
        added: Int[Array, " rows"],
        most_added: int,
    ) -> Self:
        """Writes every passage of the answers that holds one of their last `added` tokens. The latest wins a slot."""
        size = len(self.tags)
        distances = 1 + jnp.arange(PASSAGE - 1 + most_added)
        starts = lengths[:, None] - distances
        changed = (added[:, None] > 0) & (distances < PASSAGE + added[:, None]) & (starts >= answer_starts[:, None])
        slots, tags = address(salts, last_tokens(text, starts, max(CUES)), CUE_PATTERNS, size)
        slots = jnp.where(changed[..., None], slots, size).reshape(-1)
        slots = jnp.where(winners(slots, jnp.arange(len(slots)), size), slots, size)
        passages = following_tokens(text, lengths, starts, PASSAGE).reshape(-1, PASSAGE)
        return self.replace(
            tags=self.tags.at[slots].set(tags.reshape(-1, 2), mode="drop"),
            tokens=self.tokens.at[slots].set(jnp.repeat(passages, len(CUES), axis=0), mode="drop"),
        )
