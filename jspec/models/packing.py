"""A pass that is smaller than its rows: each row brings as many tokens as it needs, and they lie end to end."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Int, Shaped

from pallas_kernels.backend import Backend


class Packing(struct.PyTreeNode):
    """Row r brings its first `counts[r]` tokens of `width`. Each `group_rows` rows share `capacity` places.

    A group is a micro-batch of the pipeline. Without a pipeline, all the rows of a device are one group.
    """

    counts: Int[Array, " rows"]
    width: int = struct.field(pytree_node=False)
    group_rows: int = struct.field(pytree_node=False)
    capacity: int = struct.field(pytree_node=False)

    @property
    def groups(self) -> int:
        return len(self.counts) // self.group_rows

    def offsets(self) -> Int[Array, "groups group_rows+1"]:
        """Where each row starts in its group."""
        return jnp.pad(jnp.cumsum(self.counts.reshape(self.groups, -1), axis=1), ((0, 0), (1, 0)))

    def end(self) -> Int[Array, ""]:
        """One past the last place that is filled."""
        return (self.groups - 1) * self.capacity + self.counts[-self.group_rows :].sum()

    def sources(self) -> tuple[Int[Array, " places"], Int[Array, " places"]]:
        """The row and the token at each place. A spare place repeats some token, and its results are not read."""
        offsets, place = self.offsets(), jnp.arange(self.capacity)
        method = "compare_all" if self.group_rows <= 256 else "scan"  # a loop, where comparing all would be quadratic
        row = jax.vmap(lambda starts: jnp.searchsorted(starts, place, "right", method=method))(offsets[:, 1:-1])
        token = jnp.minimum(place - jnp.take_along_axis(offsets, row, axis=1), self.width - 1)
        return (row + self.group_rows * jnp.arange(self.groups)[:, None]).reshape(-1), token.reshape(-1)

    def places(self) -> Int[Array, "rows width"]:
        """The inverse. A token that was left out gets the place of another."""
        within = jnp.minimum(self.offsets()[:, :-1, None] + jnp.arange(self.width), self.capacity - 1)
        return (within + self.capacity * jnp.arange(self.groups)[:, None, None]).reshape(-1, self.width)


def pack(x: Shaped[Array, "rows width *rest"], packing: Packing | None) -> Shaped[Array, "places 1 *rest"]:
    return x if packing is None else x.at[packing.sources()].get(mode="promise_in_bounds")[:, None]


def unpack(x: Shaped[Array, "places 1 *rest"], packing: Packing | None) -> Shaped[Array, "rows width *rest"]:
    return x if packing is None else x[:, 0].at[packing.places()].get(mode="promise_in_bounds")


def reduce_filled(
    reduce: Callable[[Array], Array], x: Shaped[Array, "places 1 vocab"], packing: Packing | None, backend: Backend
) -> Shaped[Array, "places 1"]:
    """On the native kernels most places may be empty, and a sweep of the vocabulary is worth skipping."""
    if packing is None or not backend.is_native:
        return reduce(x)
    empty = jax.eval_shape(reduce, x)

    def one(place: Array, results: Array) -> Array:
        own = reduce(lax.dynamic_slice_in_dim(x, place, 1))
        return lax.dynamic_update_slice_in_dim(results, own, place, 0)

    return lax.fori_loop(0, packing.end(), one, jnp.zeros(empty.shape, empty.dtype))
