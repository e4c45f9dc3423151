"""Many small arrays as one, so that a step uploads once and fetches once."""

import math
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

Tree = TypeVar("Tree")


class Message(Generic[Tree]):
    """The layout of a tree of booleans and 32-bit numbers in an array of words, with a line for each shard of the rows.

    The first axis of every array in the `template` is split evenly among the shards.
    """

    def __init__(self, template: Tree, shards: int) -> None:
        leaves, self._structure = jax.tree.flatten(template)
        self._shards = shards
        self._shapes = [(len(leaf) // shards, *leaf.shape[1:]) for leaf in leaves]
        self._dtypes = [np.dtype(leaf.dtype) for leaf in leaves]
        self._ends = np.cumsum([math.prod(shape) for shape in self._shapes]).tolist()
        self.shape = shards, self._ends[-1]

    def pack_on_host(self, tree: Tree) -> Int[np.ndarray, "shards words"]:
        parts = []
        for leaf, dtype in zip(jax.tree.leaves(tree), self._dtypes, strict=True):
            lines = np.asarray(leaf, dtype).reshape(self._shards, -1)
            parts.append(lines.astype(np.int32) if dtype == np.bool_ else lines.view(np.int32))
        return np.concatenate(parts, axis=1)

    def unpack_on_host(self, words: Int[np.ndarray, "shards words"]) -> Tree:
        leaves = []
        parts = np.split(words, self._ends[:-1], axis=1)
        for part, shape, dtype in zip(parts, self._shapes, self._dtypes, strict=True):
            whole = part.reshape(self._shards * shape[0], *shape[1:])
            leaves.append(whole != 0 if dtype == np.bool_ else whole.view(dtype))
        return jax.tree.unflatten(self._structure, leaves)

    def pack_on_device(self, tree: Any) -> Int[Array, "1 words"]:
        """Of one shard."""
        parts = []
        for leaf, dtype in zip(jax.tree.leaves(tree), self._dtypes, strict=True):
            line = leaf.astype(dtype).reshape(1, -1)
            parts.append(line.astype(jnp.int32) if dtype == np.bool_ else lax.bitcast_convert_type(line, jnp.int32))
        return jnp.concatenate(parts, axis=1)

    def unpack_on_device(self, words: Int[Array, "1 words"]) -> Tree:
        """Of one shard."""
        leaves = []
        for part, shape, dtype in zip(jnp.split(words[0], self._ends[:-1]), self._shapes, self._dtypes, strict=True):
            values = part != 0 if dtype == np.bool_ else lax.bitcast_convert_type(part, dtype)
            leaves.append(values.reshape(shape))
        return jax.tree.unflatten(self._structure, leaves)
