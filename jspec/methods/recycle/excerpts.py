"""The text that a round looks in. Its size is fixed, so a node's lookup costs the same in any context."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.methods.recycle.passages import PASSAGE, following_tokens, last_tokens

RECENT = 512  # tokens, in which every node looks anew
DISTANT = 4  # passages from further back, after the best matches of the root
COMPARED = 16  # of the root's last tokens
LONGEST = 32  # a longer match says no more
VOTERS = 8

# For each node and each place in the excerpts, how many of the node's last tokens end there.
Matched = Int[Array, "rows nodes size"]


class Voters(NamedTuple):
    """A node's best matches, the longest first and the latest among equals. One of length 0 is no match."""

    tokens: Int[Array, "rows nodes voters"]  # that followed them
    lengths: Int[Array, "rows nodes voters"]
    distances: Int[Array, "rows nodes voters"]  # from the end of the excerpts


class Excerpts(NamedTuple):
    """Passages of earlier answers, distant passages of the row's own text, and its recent text, set apart by -1."""

    tokens: Int[Array, "rows size"]

    @classmethod
    def gather(
        cls,
        text: Int[Array, "rows slots"],
        lengths: Int[Array, " rows"],
        passages: Int[Array, "rows passages length"],
        matches: tuple[int, ...],
    ) -> tuple[Self, Matched]:
        """Returns the excerpts, and how the root matches them. Each passage goes on from a match of a given length."""
        rows, slots = text.shape
        matched = _match_lengths(text, lengths)
        passage_matches = jnp.broadcast_to(jnp.array(matches), passages.shape[:2])
        recent = min(RECENT, slots)
        if slots > recent:
            is_distant = jnp.arange(slots) < (lengths - recent)[:, None]
            distant_matches, ends = _best_places(jnp.where(is_distant, matched, 0), DISTANT)
            distant = jnp.where(distant_matches[..., None] > 0, following_tokens(text, lengths, ends + 1, PASSAGE), -1)
            passages = jnp.concatenate([passages, distant], axis=1)
            passage_matches = jnp.concatenate([passage_matches, distant_matches], axis=1)

        # A passage's match ends in the gap before it.
        gapped = jnp.pad(passages, ((0, 0), (0, 0), (1, 0)), constant_values=-1).reshape(rows, -1)
        gapped_matches = jnp.pad(passage_matches[..., None], ((0, 0), (0, 0), (0, PASSAGE))).reshape(rows, -1)
        start = (lengths - recent)[:, None]
        gap = jnp.full((rows, 1), -1)
        tokens = [gapped, gap, following_tokens(text, lengths, start, recent)[:, 0]]
        at_root = [gapped_matches, gap, following_tokens(matched, lengths, start, recent)[:, 0]]
        return cls(jnp.concatenate(tokens, axis=1)), jnp.concatenate(at_root, axis=1).clip(0)[:, None]

    def advance(self, matched: Matched, tokens: Int[Array, "rows nodes"]) -> Matched:
        """From each node's matches to those of a child with this token."""
        before = jnp.pad(matched[..., :-1], ((0, 0), (0, 0), (1, 0)))
        return jnp.where(self.tokens[:, None] == tokens[..., None], jnp.minimum(before + 1, LONGEST), 0)

    def voters(self, matched: Matched) -> Voters:
        following = jnp.pad(self.tokens[:, 1:], ((0, 0), (0, 1)), constant_values=-1)[:, None]
        lengths, places = _best_places(jnp.where(following >= 0, matched, 0), VOTERS)
        tokens = jnp.take_along_axis(following, places, axis=2, mode="clip")
        return Voters(tokens.clip(0), lengths, self.tokens.shape[1] - places)

    def continuation(
        self, matched: Int[Array, "rows size"], path: Int[Array, "rows steps"], count: int
    ) -> tuple[Int[Array, "rows count"], Float[Array, "rows count"]]:
        """What followed the best match of the node at the end of `path`, and the chance of each token after the last.

        A continuation that runs into the present repeats itself, as the text then would.
        """
        text = jnp.concatenate([self.tokens, path], axis=1)
        has_more = jnp.pad(self.tokens[:, 1:] >= 0, ((0, 0), (0, 1)))
        length, end = _best_places(jnp.where(has_more, matched, 0), 1)
        period = jnp.maximum(text.shape[1] - 1 - end, 1)
        tokens = jnp.take_along_axis(text, end + 1 + jnp.arange(count) % period, axis=1, mode="clip")
        lengths = length + jnp.arange(count)
        chances = jnp.where((tokens >= 0) & (length > 0), lengths / (lengths + 1.5), 0)
        return tokens.clip(0), chances


def _match_lengths(text: Int[Array, "rows slots"], lengths: Int[Array, " rows"]) -> Int[Array, "rows slots"]:
    """At each place of a text, how many of its last tokens end there."""
    last = last_tokens(text, lengths[:, None], COMPARED)[:, 0]
    padded = jnp.pad(text, ((0, 0), (COMPARED, 0)), constant_values=-2)
    matching = jnp.ones_like(text, bool)
    matched = jnp.zeros_like(text)
    for back in range(COMPARED):
        matching &= lax.slice_in_dim(padded, COMPARED - back, padded.shape[1] - back, axis=1) == last[:, back, None]
        matched += matching
    return matched


def _best_places(matched: Int[Array, "*batch size"], count: int) -> tuple[Array, Array]:
    """The lengths and the places of the longest matches, the latest among equals."""
    size = matched.shape[-1]
    # XLA has a fast top-k only for a matrix of floats, and gives ties to the first place.
    lengths, distances = lax.top_k(matched[..., ::-1].astype(jnp.float32).reshape(-1, size), count)
    shape = (*matched.shape[:-1], count)
    return lengths.astype(jnp.int32).reshape(shape), size - 1 - distances.reshape(shape)
