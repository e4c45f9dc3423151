"""What a drafter with a shared state is told: the target's expectations after each pass, and each row's new text.

Both are flat lists of places, so that their cost follows the tokens of a pass and not its rows times its width.
"""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.models.packing import owners


class Expectations(struct.PyTreeNode):
    """What the target expects after each node that it has scored, the root and rejected nodes included.

    Place p is node `nodes[p]` of row `rows[p]`. A place that is not `live` holds nothing, and none from `end` on is.
    """

    context: Context  # the text before the pass, which ends with the draft's root
    draft: Draft
    rows: Int[Array, " places"]
    nodes: Int[Array, " places"]
    live: Bool[Array, " places"]
    accepted: Bool[Array, " places"]  # the root, and the nodes that the target has agreed with
    end: Int[Array, ""]
    tokens: Int[Array, "places top"]  # the likeliest first
    probabilities: Float[Array, "places top"]  # the model's own, before the row's settings and constraint

    @property
    def salts(self) -> UInt32[Array, "places 2"]:
        assert self.context.salts is not None
        return self.context.salts[self.rows]

    def endings(self, width: int) -> Int[Array, "places width"]:
        """The last tokens of the text that leads to each place, its node's own last, with -1 before the text's start."""
        node = self.nodes
        position = self.context.lengths[self.rows] - 1  # of the root, until the walk has reached it
        latest_first = []
        for _ in range(width):
            in_text = jnp.where(position >= 0, self.context.tokens[self.rows, position.clip(0)], -1)
            latest_first.append(jnp.where(node > 0, self.draft.tokens[self.rows, node], in_text))
            position -= node == 0
            node = self.draft.parents[self.rows, node].clip(0)
        return jnp.stack(latest_first[::-1], axis=1)


class NewText(struct.PyTreeNode):
    """Row r's `count[r]` tokens from position `start[r]` on: a chunk of its prompt, or what a round has committed.

    A row that has gone back to the queue is told from its start again, or from the end of its cached prefix.
    """

    context: Context  # which holds them
    start: Int[Array, " rows"]
    count: Int[Array, " rows"]
    most: int = struct.field(pytree_node=False)  # tokens, over all rows
    prefill: bool = struct.field(pytree_node=False)

    def places(self) -> tuple[Int[Array, " most"], Int[Array, " most"], Bool[Array, " most"]]:
        """Lays the tokens end to end. Returns the row and the position of each place, and whether it is filled."""
        offsets = jnp.pad(jnp.cumsum(self.count), (1, 0))
        place = jnp.arange(self.most)
        rows, steps = owners(offsets, place)
        is_filled = place < offsets[-1]
        return rows, jnp.where(is_filled, self.start[rows] + steps, 0), is_filled
