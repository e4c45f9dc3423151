"""The rows' state before any row has begun."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jspec.parallel import hosts
from jspec.parallel.mesh import Placement, Tree


def zeros_by_row(shapes: Tree, placement: Placement) -> Tree:
    """An accelerator makes its own, since some are as wide as the vocabulary. A CPU needs no program for that."""
    if placement.traits.is_host:
        zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
        return hosts.to_devices(zeros, placement.sharding(("rows",)))
    leaves, structure = jax.tree.flatten(shapes)
    make_zeros = _program(tuple(leaves), placement.sharding(("rows",)))
    return jax.tree.unflatten(structure, make_zeros())


@functools.lru_cache
def _program(shapes: tuple[jax.ShapeDtypeStruct, ...], sharding: jax.NamedSharding) -> Callable[[], list[jax.Array]]:
    def zeros() -> list[jax.Array]:
        return [jnp.zeros(like.shape, like.dtype) for like in shapes]

    return jax.jit(zeros, out_shardings=sharding)
