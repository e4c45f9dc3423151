"""Lays the pairs of a token and an expert out in tiles, each of one expert, with no sort and no loop."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Tiles(NamedTuple):
    experts: Int[Array, " tiles"]  # negative for a tile that is not needed
    tokens: Int[Array, "tiles tile"]  # a spare place repeats some token
    places: Int[Array, "tokens k"]  # of each pair, counting through the tiles; past their end if it has no expert here


def most_tiles(pairs: int, experts: int, tile: int) -> int:
    """That any routing needs. The worst leaves a single pair in the last tile of every expert."""
    return (pairs + min(pairs, experts) * (tile - 1)) // tile


def of_first_experts(chosen: Int[Array, "tokens k"], experts: int, most: int) -> Bool[Array, "tokens k"]:
    """Which choices are of the first `most` experts that any token has chosen. One that is out of range is not."""
    matches = chosen[..., None] == jnp.arange(experts)
    is_first = jnp.cumsum(matches.any((0, 1))) <= most
    return (matches & is_first).any(-1)


def in_tiles(chosen: Int[Array, "tokens k"], experts: int, tile: int, most_used: int | None = None) -> Tiles:
    """A choice that is out of range is left out. Fewer tiles do if the others name no more than `most_used` experts."""
    (tokens, k), here = chosen.shape, (chosen >= 0) & (chosen < experts)
    if tokens == 1:  # its experts all differ
        places = jnp.where(here, jnp.arange(k), k) * tile
        return Tiles(jnp.where(here, chosen, -1)[0], jnp.zeros((k, tile), jnp.int32), places)
    used = most_used or experts
    count = most_tiles(tokens * min(k, used), used, tile)
    member = (chosen[..., None] == jnp.arange(experts)).any(1)
    so_far = jnp.cumsum(member, axis=0)
    needed = -(-so_far[-1] // tile)
    ends = jnp.cumsum(needed)
    places = jnp.take_along_axis((ends - needed) * tile + so_far - 1, chosen, axis=1, mode="clip")
    places = jnp.where(here, places, count * tile)
    owners = (jnp.arange(count)[:, None] >= ends).sum(1)
    sources = jnp.zeros(count * tile, jnp.int32).at[places].set(jnp.arange(tokens)[:, None], mode="drop")
    return Tiles(jnp.where(owners < experts, owners, -1), sources.reshape(count, tile), places)
