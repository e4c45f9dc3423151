"""What every back end receives, once packing, head groups and positions have been resolved."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int


class Operands(NamedTuple):
    """A `line` is one query head of one token. The heads that share a KV head are consecutive lines."""

    queries: Float[Array, "rows kv_heads lines head_dim"]
    block_keys: Float[Array, "rows kv_heads block head_dim"]
    block_values: Float[Array, "rows kv_heads block head_dim"]
    mask: Bool[Array, "rows lines block"]
    keys: Float[Array, "cache_rows kv_heads slots head_dim"]
    values: Float[Array, "cache_rows kv_heads slots head_dim"]
    first: Int[Array, "rows lines"]  # a line sees the slots first <= s < end
    end: Int[Array, " rows"]
    lines: Int[Array, " rows"]  # later lines are padding, and their results are not read
    first_row: Int[Array, ""]  # row r reads cache row first_row + r


Attended = tuple[Float[Array, "rows kv_heads lines head_dim"], Float[Array, "rows kv_heads lines"]]
