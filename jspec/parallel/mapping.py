"""Runs one device's program on every device of a mesh."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh


def shard_map(function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`jax.shard_map` with every axis manual, and with no operand of size 0.

    On jax 0.11.2, such an operand crashes the process while XLA's partitioner reads the program. It may be an argument,
    or a constant of `function`, which `jax.shard_map` would turn into an argument.
    """

    def mapped(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = [jnp.shape(leaf) for leaf in leaves]

        @jax.jit  # which keeps the constants inside
        def on_device(*shares: Any) -> Any:
            restored = map(_emptied, jax.tree.leaves(shares), shapes)
            return function(*jax.tree.unflatten(structure, restored))

        operands = jax.tree.unflatten(structure, [_filled(leaf, mesh.size) for leaf in leaves])
        return jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(*operands)

    return mapped


def _filled(array: jax.Array, devices: int) -> jax.Array:
    """Replaces an empty array with zeros, whose new dimensions any axes of the mesh can split."""
    if 0 not in jnp.shape(array):
        return array
    return jnp.zeros([size or devices for size in array.shape], array.dtype)


def _emptied(share: jax.Array, whole_shape: tuple[int, ...]) -> jax.Array:
    """Undoes `_filled` for one device's share."""
    if 0 not in whole_shape:
        return share
    shape = [size if whole else 0 for size, whole in zip(share.shape, whole_shape, strict=True)]
    return jnp.zeros(shape, share.dtype)
