"""How the tokens of one pass relate to each other."""

import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, Shaped

from jspec.models.packing import Packing
from jspec.parallel.mesh import Placement
from jspec.parallel.ring import stripe, unstripe
from pallas_kernels.span_attention import Spans


class Block(struct.PyTreeNode):
    """What every pass is given beside its flat list of tokens: their positions, a mask, and the rows' offsets.

    Each token sees its row's cached prefix, and those of the block's keys that `mask` allows. The keys are the tokens'
    own, unless a drafter is growing a tree. Then they are a scratch area that holds the earlier levels, and the tokens'
    own go into it at `scratch_slot`.
    """

    positions: Int[Array, "masks width"]
    mask: Bool[Array, "masks width keys"]
    key_positions: Int[Array, "masks keys"]
    packing: Packing
    scratch_slot: ArrayLike = 0
    # A chunk of a prompt is long enough for devices to share out its tokens. It starts on context shard 0.
    prefill: bool = struct.field(pytree_node=False, default=False)
    # The same as the mask, where that is causal. A long pass with no cache reads these, and the mask is never made.
    spans: Spans | None = None

    @classmethod
    def tree(
        cls,
        positions: Int[Array, "masks width"],
        mask: Bool[Array, "*masks width width"],
        packing: Packing | None = None,
    ) -> "Block":
        """By default the list holds every token of every row."""
        masks, width = positions.shape
        mask = jnp.broadcast_to(mask, (masks, width, width))
        return cls(positions, mask, positions, packing or Packing.regular(masks, width))

    @classmethod
    def causal(cls, start: Int[Array, " rows"], width: int, packing: Packing | None = None) -> "Block":
        block = cls.tree(start[:, None] + jnp.arange(width), jnp.tri(width, dtype=bool), packing)
        return block.replace(spans=Spans.causal(jnp.zeros_like(block.positions))) if packing is None else block

    @classmethod
    def chunks(cls, start: Int[Array, " rows"], counts: Int[Array, " rows"], width: int, multiple: int) -> "Block":
        """Chunks of several prompts, each of which begins at a `multiple` of places."""
        packing = Packing.chunks(counts, width, multiple)
        row, step = packing.owners(jnp.arange(width)[None])
        mask = jnp.tri(width, dtype=bool) & (row == row.T)
        return cls.tree(start[row] + step, mask, packing).replace(prefill=True)

    def live(self, placement: Placement) -> ArrayLike | None:
        """How many of the pass's tokens must be computed, where skipping the rest saves time."""
        if not placement.backend.skips_dead_tokens or placement.split_tokens or self.is_striped(placement):
            return None
        if self.prefill and not placement.backend.is_native:
            return None  # chunks are mostly full, and XLA's product is tuned for that
        return self.packing.end

    def is_striped(self, placement: Placement) -> bool:
        """Whether each context shard runs, and returns the entries of, only the positions that it will cache."""
        return self.prefill and placement.size("context") > 1

    def share_here(self, x: Shaped[Array, "places *rest"], placement: Placement) -> Shaped[Array, "share *rest"]:
        """Returns the part of the list that this context shard runs."""
        if not self.is_striped(placement):
            return x
        return stripe(x, 0, placement.index("context"), placement)

    def join_shares(self, x: Shaped[Array, "share *rest"], placement: Placement) -> Shaped[Array, "places *rest"]:
        """The inverse of `share_here`."""
        if not self.is_striped(placement):
            return x
        return unstripe(x, 0, placement)

    def row_offsets(self, placement: Placement) -> Int[ArrayLike, " rows+1"] | None:
        """The rows' offsets in this context shard's share, as `tree_attention` takes them."""
        if self.packing.is_regular:
            return None  # which lets the kernel reshape where it would gather
        offsets = self.packing.offsets[0]
        if self.is_striped(placement):
            return offsets // placement.size("context")
        return offsets

    def within(
        self, window: ArrayLike | None
    ) -> tuple[Bool[Array, "masks width keys"], Int[Array, "masks width"] | None]:
        """The mask, and the first position that each token sees. Windows count positions, not slots."""
        if window is None:
            return self.mask, None
        start = self.positions - window + 1
        return self.mask & (self.key_positions[:, None] >= start[..., None]), start
