"""What recurrent layers remember of the committed tokens. It cannot be rewound, so a pass leaves it alone."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jspec.models.config import Recurrence
from jspec.models.packing import Packing
from jspec.parallel.mesh import Placement


class Updates(NamedTuple):
    """What each token of a block would do to a state, S <- exp(g) S + k u^T. They are laid out as `Entries` are."""

    keys: Float[Array, "*layers rows heads slots key_dim"]
    values: Float[Array, "*layers rows heads slots value_dim"]  # u
    decays: Float[Array, "*layers rows heads slots 1"]  # g
    inputs: Float[Array, "*layers rows 1 slots channels"]  # of the convolution


def later_sums(decays: Float[Array, "*batch tokens"]) -> Float[Array, "*batch tokens"]:
    """For each token, the sum of g over the tokens after it.

    The difference of two sums from the start would lose more digits the longer the pass is.
    """
    following = jnp.concatenate([decays[..., 1:], jnp.zeros_like(decays[..., :1])], axis=-1)
    return lax.cumsum(following, decays.ndim - 1, reverse=True)


class RecurrentState(struct.PyTreeNode):
    """Of the tokens that the model's `KVCache` holds."""

    matrices: Float[Array, "rows layers heads key_dim value_dim"]
    inputs: Float[Array, "rows layers taps-1 channels"]  # the convolution's last, the newest at the end

    @classmethod
    def empty(cls, sizes: Recurrence, layers: int, rows: int, placement: Placement) -> "RecurrentState":
        """This device's share."""
        key_heads, heads = (count // placement.size("tensor") for count in (sizes.key_heads, sizes.value_heads))
        channels = 2 * key_heads * sizes.key_dim + heads * sizes.value_dim
        matrices = jnp.zeros((rows, layers, heads, sizes.key_dim, sizes.value_dim), jnp.float32)
        return cls(matrices, jnp.zeros((rows, layers, sizes.taps - 1, channels), jnp.float32))

    def scratch(self, slots: int) -> Updates:
        rows, layers, heads, key_dim, value_dim = self.matrices.shape
        shapes = (heads, key_dim), (heads, value_dim), (heads, 1), (1, self.inputs.shape[-1])
        return Updates._make(jnp.zeros((layers, rows, count, slots, size), jnp.float32) for count, size in shapes)

    def append(
        self,
        block: Updates,
        count: Int[ArrayLike, "*rows"],
        path: Int[Array, "rows steps"] | None = None,
        *,
        striped: bool = False,
        packing: Packing | None = None,
    ) -> "RecurrentState":
        """As `KVCache.append`. Every context shard has all the updates, `striped` or not.

        With G the running sum of g, and a the last token that is kept:
        S <- exp(G_a) S + sum over those kept of exp(G_a - G_j) k_j u_j^T.
        """
        row = jnp.arange(len(self.matrices))[:, None]
        count = jnp.broadcast_to(count, len(row))
        if path is not None:
            block = Updates._make(jnp.take_along_axis(x, path[None, :, None, :, None], 3, mode="clip") for x in block)
        slots = block.keys.shape[3]
        packing = packing or Packing.regular(len(row), slots)
        owner, step = packing.owners(jnp.arange(slots)[None])
        kept = ((owner == row) & (step < count[:, None]))[:, None]

        decays = jnp.where(kept, block.decays[..., 0], 0)
        last = decays.sum(-1, keepdims=True)
        weights = jnp.where(kept, jnp.exp(later_sums(decays)), 0)
        added = jnp.einsum(
            "lrhtk,lrhtv->rlhkv", weights[..., None] * block.keys, block.values, precision=lax.Precision.HIGHEST
        )
        matrices = jnp.exp(last).swapaxes(0, 1)[..., None] * self.matrices + added

        held = self.inputs.shape[2]
        source = count[:, None] - held + jnp.arange(held)  # among the new, or counting back from the end of the old
        new = block.inputs[:, :, 0].at[:, *packing.locate(row, source)].get(mode="clip")
        old = jnp.take_along_axis(self.inputs, (source + held)[:, None, :, None], 2, mode="clip")
        inputs = jnp.where((source >= 0)[:, None, :, None], new.swapaxes(0, 1), old)
        return RecurrentState(matrices, inputs)
