"""The sizes that a scheduler can choose for the target's pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jspec.decoding.control import when
from jspec.decoding.draft import Draft
from jspec.models.packing import Packing
from jspec.parallel.mesh import Placement, Tree
from jspec.parallel.pipeline import can_stagger, micro_batches

ELASTIC_SIZES = 32
# An empty place still costs a CPU something. Drafts of so many nodes are seldom verified whole, so they get a second,
# short pass, with this many places beside the roots.
LONG_DRAFT_NODES = 33
SHORT_PASS_NODES = 12
FREE_PLACES = 32  # so few take a GPU no longer than one, whatever its kernels


class Ladder(NamedTuple):
    """The places that each group of rows may fill.

    An `elastic` pass takes the time of its live tokens, so one program serves every size. Otherwise each size is a copy
    of the model to compile, and there are few.
    """

    group_rows: int
    sizes: tuple[int, ...]
    elastic: bool = False
    depths: tuple[int, ...] = ()  # if any, the only ones that a round may draft to, beside 0
    staggered: bool = False  # each group has rounds of its own, a stage of the pipeline behind the group before
    short: int = 0  # if not 0, an elastic pass of up to this size runs in a copy of the model with no more places

    @classmethod
    def of(cls, rows: int, nodes: int, placement: Placement, whole: bool = True) -> "Ladder":
        """From the roots alone to whole drafts, and less for a batch that is partly empty.

        XLA's own operations run over an elastic pass's empty places too. So unless it must hold `whole` drafts, it
        ends where the arithmetic makes further nodes too dear anyway.
        """
        staggered = can_stagger(rows, placement)
        if staggered:
            rows //= placement.size("pipeline")
        elif placement.size("pipeline") > 1:
            rows //= micro_batches(rows, 2 * rows, placement)
        if (
            is_elastic(placement)
            or _is_free(rows * nodes, placement)
            or (staggered and placement.backend.skips_dead_tokens)
        ):
            cheap = max(placement.traits.elastic_places, 2 * rows, rows + nodes - 1)  # the last holds one whole draft
            most = rows * nodes if whole else min(rows * nodes, cheap)
            sizes = np.geomspace(1, most, ELASTIC_SIZES).round().astype(int)
            short = 0
            if placement.traits.is_host and is_elastic(placement) and nodes >= LONG_DRAFT_NODES:
                short = rows + SHORT_PASS_NODES
            return cls(rows, tuple(sorted({rows, *sizes.tolist()})), elastic=True, staggered=staggered, short=short)
        least, most = max(1, rows // 2), rows * (nodes - 1)
        sizes = rows + np.geomspace(least, most, 3 + (most > 16 * least)).round().astype(int)
        sizes = np.minimum(np.where(sizes > 8, (sizes + 2) // 4 * 4, sizes), rows * nodes)
        distinct = {least if rows >= 8 else rows, rows, *sizes[:-1].tolist(), rows * nodes}
        return cls(rows, tuple(sorted(distinct)), staggered=staggered)

    @property
    def plain(self) -> int:
        """The index of the size that is plain decoding."""
        return self.sizes.index(self.group_rows)

    @property
    def takes_drafts(self) -> np.ndarray:
        """Which sizes do. The program of plain decoding has one place for each row, even if some rows are empty."""
        return (np.array(self.sizes) != self.group_rows) | self.elastic

    def token_seconds(self, passes: Any, rows: Any, depth: int) -> Float[Array, " depth"]:
        """What each further token for all of `rows` rows adds to a pass. With rigid sizes, the least that one can."""
        sizes = np.array(self.sizes, np.float32)
        if self.elastic:
            tokens = rows * jnp.arange(1.0, depth + 2)[:, None]
            return jnp.diff((((tokens - sizes[:-1]) / np.diff(sizes)).clip(0, 1) * jnp.diff(passes)).sum(1))
        added = sizes[self.plain + 1 :] - self.group_rows
        return jnp.full(depth, rows * ((passes[self.plain + 1 :] - passes[self.plain]) / added).min())

    def fit(self, draft: Draft, active: Bool[Array, " rows"], size: int) -> tuple[Draft, Packing]:
        """Lays out a draft whose valid nodes fit the size. A rigid pass with room for everything leaves nothing out."""
        rows = len(active)
        if self.staggered and not self.elastic and len(self.sizes) > 1:
            # The stages may run a group in different sizes. This way a token has the same place in all of them.
            draft = draft.narrowed(draft.nodes)
            return draft, Packing.ragged(draft.valid.sum(1) * active, draft.nodes, rows, max(size, draft.nodes))
        if not self.elastic and draft.nodes * self.group_rows <= size:
            return draft, Packing.regular(rows, draft.nodes)
        width = 1 if size == self.group_rows else min(draft.nodes, size)
        draft = draft.narrowed(width)
        if size == 1 or (width * self.group_rows <= size and not self.elastic):
            return draft, Packing.regular(rows, width)
        return draft, Packing.ragged(draft.valid.sum(1) * active, width, self.group_rows, size)

    def run_at(self, index: ArrayLike, step: Callable[[int, Tree], Tree], carry: Tree) -> Tree:
        """Runs `step(size, carry)` in a program that holds the size of this index."""
        if self.short:
            fits = jnp.array(self.sizes)[index] <= self.short
            carry = when(fits, partial(step, self.short), carry)
            return when(~fits, partial(step, self.sizes[-1]), carry)
        if self.elastic or len(self.sizes) == 1:
            return step(self.sizes[-1], carry)
        for option, size in enumerate(self.sizes):
            carry = when(jnp.equal(index, option), partial(step, size), carry)
        return carry


def _is_free(places: int, placement: Placement) -> bool:
    """Whether a smaller pass would save less than the wait for the host that choosing it costs."""
    return places <= FREE_PLACES and not placement.traits.cheap_branches and placement.size("pipeline") == 1


def is_elastic(placement: Placement) -> bool:
    return placement.backend.skips_dead_tokens and placement.size("pipeline") == 1
