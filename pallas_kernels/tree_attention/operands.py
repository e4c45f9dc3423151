"""What the definition and the XLA version receive, once packing, head groups and positions have been resolved."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.pages import line_numbers


class Operands(NamedTuple):
    """A `line` is one query head of one token. The heads that share a KV head are consecutive lines."""

    queries: Float[Array, "rows kv_heads lines head_dim"]
    block_keys: Float[Array, "rows kv_heads block head_dim"]
    block_values: Float[Array, "rows kv_heads block head_dim"]
    mask: Bool[Array, "rows lines block"]
    keys: Float[Array, "pages kv_heads page vector"]
    values: Float[Array, "pages kv_heads page head_dim"] | None  # None if they lie beside their keys
    table: Int[Array, "rows columns"]  # the page that holds each run of a row's slots
    first: Int[Array, "rows lines"]  # a line sees the slots first <= s < end
    end: Int[Array, " rows"]
    lines: Int[Array, " rows"]  # later lines are padding, and their results are not read

    @property
    def slots(self) -> int:
        return self.table.shape[1] * self.keys.shape[2]

    def read(self, slot: Int[Array, " count"]) -> list[Float[Array, "rows kv_heads count head_dim"]]:
        """Keys and values. Those that no line sees are zero, since a weight of zero does not hide a NaN."""
        held = (slot >= self.first.min(1, keepdims=True)) & (slot < self.end[:, None])
        return read_slots(self.keys, self.values, self.table, slot, held)


Attended = tuple[Float[Array, "rows kv_heads lines head_dim"], Float[Array, "rows kv_heads lines"]]


def read_slots(
    keys: Float[Array, "pages kv_heads page vector"],
    values: Float[Array, "pages kv_heads page head_dim"] | None,
    table: Int[Array, "rows columns"],
    slot: Int[Array, " count"],
    held: Bool[Array, "rows count"],
) -> list[Float[Array, "rows kv_heads count head_dim"]]:
    """Returns each row's keys and values at these slots, with zero for those that are not `held`."""
    page = max(1, keys.shape[2])
    lines = line_numbers(keys, table.at[:, slot // page].get(mode="clip"), slot % page)

    def read(pool: Array) -> Array:
        return jnp.where(held[:, None, :, None], lax.collapse(pool, 0, 3).at[lines].get(mode="clip"), 0)

    if values is None:
        return jnp.split(read(keys), 2, axis=3)
    return [read(keys), read(values)]
