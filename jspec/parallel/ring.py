"""Context parallelism. Position p lives on device p mod C, so the shares are even at every length."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jspec.parallel.mesh import Placement
from pallas_kernels.tree_attention import merge

Partial = tuple[Array, Array]  # attention over some of the keys, and its log-sum-exp


def stripe(x: Array, axis: int, owner: ArrayLike, placement: Placement) -> Array:
    """The entries of an axis that belong to one device, given that the first belongs to device 0."""
    by_owner = x.reshape(*x.shape[:axis], -1, placement.size("context"), *x.shape[axis + 1 :])
    return lax.dynamic_index_in_dim(by_owner, jnp.asarray(owner), axis + 1, keepdims=False)


def unstripe(x: Array, axis: int, placement: Placement) -> Array:
    if not x.size:
        return jnp.repeat(x, placement.size("context"), axis)
    interleaved = placement.gather(jnp.expand_dims(x, axis + 1), "context", axis + 1)
    return interleaved.reshape(*x.shape[:axis], x.shape[axis] * placement.size("context"), *x.shape[axis + 1 :])


def merge_shards(partial: Partial, placement: Placement) -> Array:
    """For decoding, where every device has all the queries. One gather has less latency than a max and a sum."""
    output, log_sum = partial
    if placement.size("context") == 1:
        return output
    both = placement.gather(jnp.concatenate([output, log_sum[..., None]], axis=-1)[None], "context", 0)
    return merge(both[..., :-1], both[..., -1])[0]


def ring_attention(attend: Callable[[Array, ArrayLike], Partial], queries: Array, placement: Placement) -> Array:
    """For prefill, where each device has its own queries. `attend(queries, owner)` uses this device's keys.

    The queries travel and the cache stays, since a chunk is much smaller than the cache that it reads. Each block of
    queries is followed, one hop behind, by its result so far. Both transfers run beside the current block's work.
    """
    devices, here = placement.size("context"), placement.index("context")

    def step(hops: Array, carry: tuple[Array, Partial]) -> tuple[Array, Partial]:
        following, so_far = placement.shift(carry, "context")
        own = attend(carry[0], (here - hops) % devices)
        return following, merge(*jax.tree.map(lambda a, b: jnp.stack([a, b]), so_far, own))

    first = placement.shift(queries, "context"), attend(queries, here)
    _, (output, _) = lax.fori_loop(1, devices, step, first)
    return placement.shift(output, "context")  # the last hop leads home
