"""How the tokens of one pass relate to each other. Only attention looks at this."""

import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jspec.models.packing import Packing
from jspec.parallel.mesh import Placement


class Block(struct.PyTreeNode):
    """Each token sees its row's cached prefix, and those of the block's keys that `mask` allows.

    The keys are the tokens' own, unless a drafter is growing a tree. Then they are a scratch area that holds the
    earlier levels, and the tokens' own go into it at `scratch_slot`.
    """

    positions: Int[Array, "rows width"]
    mask: Bool[Array, "rows width keys"]
    key_positions: Int[Array, "rows keys"]
    scratch_slot: ArrayLike = 0
    # If set, the block has one row, in which the tokens of the cache's rows lie end to end. Row r's begin here.
    offsets: Int[Array, " rows+1"] | None = None
    # A chunk of a prompt is long enough for devices to share out its tokens. It starts on context shard 0.
    prefill: bool = struct.field(pytree_node=False, default=False)
    # If set, the pass takes and returns tokens as `pack` lays them out. The block and the entries stay by row.
    packing: Packing | None = None
    count: ArrayLike | None = None  # if set, later tokens of the whole pass are padding, and their results are not read

    @classmethod
    def tree(cls, positions: Int[Array, "rows width"], mask: Bool[Array, "*rows width width"]) -> "Block":
        return cls(positions, jnp.broadcast_to(mask, (*positions.shape, positions.shape[1])), positions)

    @classmethod
    def causal(cls, start: Int[Array, " rows"], width: int, counts: Int[Array, " rows"] | None = None) -> "Block":
        """With `counts`, the rest of each row is padding."""
        block = cls.tree(start[:, None] + jnp.arange(width), jnp.tri(width, dtype=bool))
        if counts is None:
            return block
        return block.replace(count=jnp.where(counts > 0, width * jnp.arange(len(start)) + counts, 0).max())

    @classmethod
    def packed(cls, start: Int[Array, " rows"], counts: Int[Array, " rows"], width: int, multiple: int) -> "Block":
        """Chunks of several prompts, each of which begins at a `multiple` of places."""
        offsets = jnp.pad(jnp.cumsum(-(-counts // multiple) * multiple), (1, 0))
        row, step = owners(offsets, jnp.arange(width))
        block = cls.tree((start[row] + step)[None], jnp.tri(width, dtype=bool) & (row[:, None] == row))
        return block.replace(offsets=offsets, count=offsets[-1], prefill=True)

    def live(self, placement: Placement) -> ArrayLike | None:
        """How many of the pass's tokens must be computed, where skipping the rest saves time."""
        if not placement.backend.skips_dead_tokens or placement.split_tokens or self.is_striped(placement):
            return None
        if self.prefill and not placement.backend.is_native:
            return None  # chunks are mostly full, and XLA's product is tuned for that
        return self.count if self.packing is None else self.packing.end()

    def is_striped(self, placement: Placement) -> bool:
        """Whether each context shard runs, and returns the entries of, only the positions that it will cache."""
        return self.prefill and placement.size("context") > 1

    def within(
        self, window: ArrayLike | None
    ) -> tuple[Bool[Array, "rows width keys"], Int[Array, "rows width"] | None]:
        """The mask, and the first position that each token sees. Windows count positions, not slots."""
        if window is None:
            return self.mask, None
        start = self.positions - window + 1
        return self.mask & (self.key_positions[:, None] >= start[..., None]), start


def owners(offsets: Int[Array, " rows+1"], places: Int[Array, "*places"]) -> tuple[Array, Array]:
    """The row of each place in a packed block, and which of its tokens that is. The last row takes what is left."""
    row = (places[..., None] >= offsets[1:-1]).sum(-1)
    return row, places - offsets[row]
