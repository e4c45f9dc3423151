"""Where each row's tokens lie in the flat list of tokens that a pass runs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, Shaped

from jspec.parallel.mesh import Placement
from jspec.parallel.pipeline import micro_batches


class Gathers(NamedTuple):
    """The indices that lead from the rows to the list and back, where the list leaves tokens out."""

    rows: Int[Array, " places"]  # a spare place repeats some token, and its results are not read
    tokens: Int[Array, " places"]
    places: Int[Array, "rows width"]  # a token that was left out gets the place of another


class Packing(struct.PyTreeNode):
    """Row r's tokens begin at `offsets[r]` in the list. Build one with `regular`, `ragged` or `chunks`.

    The list is in groups of `capacity` places, each with offsets of its own. A group is a micro-batch of the pipeline,
    and without a pipeline there is one.

    An array has one of three shapes. Flat, it is [places, ...], as the layers take it. By mask, it is
    [masks, width, ...], as positions, masks and entries are: each row has a mask, unless all share one. Packed, it is
    [runs, length, ...]: the list cut into equal runs, each of which has one mask. Unless the list leaves tokens
    out, a run is a whole mask's tokens, and to go from one shape to another is a reshape.
    """

    offsets: Int[Array | np.ndarray, "groups group_rows+1"]
    end: ArrayLike | None  # one past the last place that is filled, or None if every place must be computed
    width: int = struct.field(pytree_node=False)
    capacity: int = struct.field(pytree_node=False)
    shares_mask: bool = struct.field(pytree_node=False, default=False)
    gathers: Gathers | None = None

    @classmethod
    def regular(cls, rows: int, width: int, counts: Int[Array, " rows"] | None = None) -> "Packing":
        """Each row has `width` places. With `counts`, the rest of each row is padding."""
        offsets = width * np.arange(rows + 1)
        end = None
        if counts is not None:
            end = jnp.where(counts > 0, offsets[:-1] + counts, 0).max()
        return cls(offsets[None], end, width, rows * width)

    @classmethod
    def ragged(cls, counts: Int[Array, " rows"], width: int, group_rows: int, capacity: int) -> "Packing":
        """Row r brings its first `counts[r]` tokens of `width`, and each `group_rows` rows share `capacity` places."""
        groups = len(counts) // group_rows
        offsets = jnp.pad(jnp.cumsum(counts.reshape(groups, -1), axis=1), ((0, 0), (1, 0)))
        end = (groups - 1) * capacity + offsets[-1, -1]
        return cls(offsets, end, width, capacity, gathers=_gathers(offsets, width, capacity))

    @classmethod
    def chunks(cls, counts: Int[Array, " rows"], width: int, multiple: int = 1) -> "Packing":
        """The rows share `width` places and one mask, so any may fill the pass. Each begins at a `multiple`."""
        padded_counts = -(-counts // multiple) * multiple
        offsets = jnp.pad(jnp.cumsum(padded_counts), (1, 0))
        return cls(offsets[None], offsets[-1], width, width, shares_mask=True)

    @property
    def groups(self) -> int:
        return len(self.offsets)

    @property
    def rows(self) -> int:
        return self.groups * (self.offsets.shape[1] - 1)

    @property
    def runs(self) -> int:
        if self.gathers is not None:
            return self.groups * self.capacity
        return 1 if self.shares_mask else self.rows

    @property
    def is_regular(self) -> bool:
        return self.gathers is None and not self.shares_mask

    def pack(self, x: Shaped[Array, "masks width *rest"]) -> Shaped[Array, "runs length *rest"]:
        if self.gathers is None:
            return x
        return x.at[self.gathers.rows, self.gathers.tokens].get(mode="promise_in_bounds")[:, None]

    def unpack(self, x: Shaped[Array, "runs length *rest"]) -> Shaped[Array, "masks width *rest"]:
        if self.gathers is None:
            return x
        return x[:, 0].at[self.gathers.places].get(mode="promise_in_bounds")

    def flatten(self, x: Shaped[Array, "masks width *rest"]) -> Shaped[Array, "places *rest"]:
        return lax.collapse(self.pack(x), 0, 2)

    def in_runs(self, x: Shaped[Array, "places *rest"]) -> Shaped[Array, "runs length *rest"]:
        return x.reshape(self.runs, len(x) // self.runs, *x.shape[1:])

    def by_mask(self, x: Shaped[Array, "places *rest"]) -> Shaped[Array, "masks width *rest"]:
        return self.unpack(self.in_runs(x))

    def for_runs(self, x: Shaped[Array, "masks *rest"]) -> Shaped[Array, "runs *rest"]:
        """Gives each run the value of its mask."""
        return x if self.gathers is None else x[self.gathers.rows]

    def has_place(self) -> Bool[Array, "rows width"]:
        """The tokens that the list does not leave out."""
        return jnp.arange(self.width) < jnp.diff(self.offsets).reshape(-1, 1)

    def owners(self, slots: Int[Array, "1 slots"]) -> tuple[Array, Array]:
        """Returns the row of these slots of every mask, and which of the row's tokens each is."""
        if self.shares_mask:
            return owners(jnp.asarray(self.offsets[0]), slots)
        return jnp.arange(self.rows)[:, None], slots

    def locate(self, row: Array, step: Array) -> tuple[Array | int, Array]:
        """The inverse of `owners`: returns the mask and the slot of a row's token."""
        if self.shares_mask:
            return 0, jnp.asarray(self.offsets)[0, row] + step
        return row, step

    def pipeline_cut(self, places: int, placement: Placement) -> tuple[int, int]:
        """Returns the axis of a packed array along which to cut micro-batches, and how many to cut."""
        assert not self.shares_mask, "chunks of prompts go through the stages in `read_in_stretches`"
        if self.gathers is not None:
            return 0, self.groups
        by_rows = micro_batches(self.runs, places, placement)
        by_tokens = micro_batches(places // self.runs, places, placement)
        if by_rows >= by_tokens:
            return 0, by_rows
        return 1, by_tokens

    def of_rows(self, index: ArrayLike, parts: int) -> "Packing":
        """The packing of one of `parts` equal groups of rows."""
        if self.gathers is not None:
            counts = jnp.diff(jnp.asarray(self.offsets)[index])
            return Packing.ragged(counts, self.width, len(counts), self.capacity)
        return Packing.regular(self.rows // parts, self.width)

    def of_tokens(self, parts: int) -> "Packing":
        """The packing of one of `parts` equal stretches of every row's tokens."""
        return Packing.regular(self.rows, self.width // parts)

    def as_one_group(self) -> "Packing":
        if self.groups == 1:
            return self
        counts = jnp.diff(self.offsets).reshape(-1)
        return Packing.ragged(counts, self.width, self.rows, self.groups * self.capacity)


def owners(offsets: Int[Array, " rows+1"], places: Int[Array, "*places"]) -> tuple[Array, Array]:
    """Returns the row of each place, and which of its tokens that is. The last row takes what is left."""
    row = (places[..., None] >= offsets[1:-1]).sum(-1)
    return row, places - offsets[row]


def _gathers(offsets: Int[Array, "groups group_rows+1"], width: int, capacity: int) -> Gathers:
    groups = len(offsets)
    group_rows = offsets.shape[1] - 1
    group = np.arange(groups)[:, None]
    place = jnp.arange(capacity)

    method = "compare_all" if group_rows <= 256 else "scan"  # a loop, where comparing all would be quadratic
    row = jax.vmap(lambda starts: jnp.searchsorted(starts, place, "right", method=method))(offsets[:, 1:-1])
    token = jnp.minimum(place - jnp.take_along_axis(offsets, row, axis=1), width - 1)
    place_in_group = jnp.minimum(offsets[:, :-1, None] + jnp.arange(width), capacity - 1)
    return Gathers(
        rows=(row + group_rows * group).reshape(-1),
        tokens=token.reshape(-1),
        places=(place_in_group + capacity * group[..., None]).reshape(-1, width),
    )
