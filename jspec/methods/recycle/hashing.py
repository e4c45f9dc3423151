"""Where a salt and a few tokens are kept in a hashed store, and which of several writers gets a slot."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

# A key is the tokens at these distances from a text's end. The last token is at 0.
Pattern = tuple[int, ...]
Salts = UInt32[Array, "rows 2"]  # zeros for a row without a salt
Store = TypeVar("Store")
Words = TypeVar("Words", Array, np.ndarray)

LANES = 3  # independent hashes of 32 bits: one for the slot, and two for the tag
GOLDEN = np.uint32(0x9E3779B9)


class Address(NamedTuple):
    slots: Int[Array, "rows places patterns"]
    tags: UInt32[Array, "rows places patterns 2"]  # the first word is odd for a salt, and the second is 0 in an empty slot


def address(salts: Salts, last: Int[Array, "rows places back"], patterns: tuple[Pattern, ...], size: int) -> Address:
    """`last[..., i]` is the token at distance i from the end of a text, or -1 if the text is too short."""
    back = last.shape[-1]
    of_salt = _scramble(salts[:, None, None, None, :] + _seeds(1, LANES, 2)).sum(-1)
    of_tokens = _scramble(last.astype(jnp.uint32)[:, :, None, None, :] + _seeds(2, LANES, back))
    in_pattern = np.array([[distance in pattern for distance in range(back)] for pattern in patterns])
    of_patterns = jnp.where(in_pattern[:, None, :], of_tokens, 0).sum(-1)
    hashes = _scramble(of_salt + of_patterns)
    is_salted = salts.any(-1)[:, None, None]
    tags = jnp.stack([hashes[..., 1] << 1 | is_salted, hashes[..., 2] | 1], axis=-1)
    return Address((hashes[..., 0] % size).astype(jnp.int32), tags)


def without_salted(tags: UInt32[Array, "slots 2"], store: Store) -> Store:
    """Zeroes the slots that rows with a salt have written, in every array of a store."""
    is_salted = tags[:, 0] % 2 == 1
    return jax.tree.map(lambda array: jnp.where(is_salted, 0, array.T).T, store)


def winners(slots: Int[Array, " writers"], ranks: Int[Array, " writers"], size: int) -> Bool[Array, " writers"]:
    """For each slot, the writer of the lowest rank. A scatter alone would leave the choice to the device.

    Ranks must differ. A writer whose slot is `size` stays out.
    """
    lowest = jnp.full(size, jnp.iinfo(jnp.int32).max).at[slots].min(ranks, mode="drop")
    return (slots < size) & (lowest.at[slots].get(mode="clip") == ranks)


def _seeds(stream: int, *shape: int) -> UInt32[np.ndarray, "..."]:
    """Fixed for good: a saved store is only readable with the same ones."""
    numbers = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape) + np.uint32(stream << 16)
    return _scramble(numbers * GOLDEN)


def _scramble(words: Words) -> Words:
    """MurmurHash3's finaliser: a bijection in which every bit depends on every other."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)
