"""What the table and the lookups expect after any node of a draft.

    forecast, cursor = Forecast.at_root(recycled, salts, context)
    expected = forecast.expect(cursor, count=8)
    cursor = forecast.advance(cursor, parents, tokens)
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from jspec.decoding.context import Context
from jspec.methods.recycle.excerpts import LONGEST, Excerpts, Matched
from jspec.methods.recycle.hashing import Salts
from jspec.methods.recycle.mixture import Expected, mix
from jspec.methods.recycle.passages import CUES, PASSAGE, PassageStore, last_tokens
from jspec.methods.recycle.prediction_table import ORDER, PredictionTable


class Recycled(struct.PyTreeNode):
    """All that lasts from one prompt to the next."""

    table: PredictionTable
    passages: PassageStore

    @classmethod
    def empty(cls) -> Self:
        return cls(PredictionTable.empty(), PassageStore.empty())


class Cursor(NamedTuple):
    """Where some nodes stand: their last tokens, each one's own first, and the state of their lookups."""

    last: Int[Array, "rows nodes order"]
    matched: Matched


class Forecast(NamedTuple):
    """What stays the same for all the nodes of a round."""

    table: PredictionTable
    salts: Salts
    excerpts: Excerpts
    saved_table: PredictionTable | None

    @classmethod
    def at_root(cls, recycled: Recycled, salts: Salts, context: Context, saved: Recycled | None = None) -> tuple[Self, Cursor]:
        """The cursor has one node, the root. Rows of every salt fall back on what was `saved`, which never changes."""
        passages = recycled.passages.read(salts, context.tokens, context.lengths)
        if saved is not None:
            saved_passages = saved.passages.read(jnp.zeros_like(salts), context.tokens, context.lengths)
            passages = jnp.where(passages[..., :1] >= 0, passages, saved_passages)
        matches: tuple[int, ...] = CUES
        if context.constraints is not None:  # the text that it forces counts as the longest of matches
            forced = context.constraints.forced_tokens(PASSAGE, context.backend)
            passages = jnp.concatenate([passages, forced[:, None]], axis=1)
            matches = (*matches, LONGEST)
        excerpts, matched = Excerpts.gather(context.tokens, context.lengths, passages, matches)
        last = last_tokens(context.tokens, context.lengths[:, None], ORDER)
        saved_table = None if saved is None else saved.table
        return cls(recycled.table, salts, excerpts, saved_table), Cursor(last, matched)

    def expect(self, cursor: Cursor, count: int) -> Expected:
        """The chances are those of being the target's likeliest token. For sampled rows, see `under_noise`."""
        entries = self.table.read(self.salts, cursor.last)
        if self.saved_table is not None:
            entries = entries.or_heavier(self.saved_table.read(jnp.zeros_like(self.salts), cursor.last))
        return mix(entries, self.excerpts.voters(cursor.matched), count)

    def advance(
        self, cursor: Cursor, parents: Int[Array, "rows children"], tokens: Int[Array, "rows children"]
    ) -> Cursor:
        """To children of the cursor's nodes. `parents` are places in the cursor."""
        row = jnp.arange(len(parents))[:, None]
        last = jnp.concatenate([tokens[..., None], cursor.last[row, parents, :-1]], axis=-1)
        return Cursor(last, self.excerpts.advance(cursor.matched[row, parents], tokens))
