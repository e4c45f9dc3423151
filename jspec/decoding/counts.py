"""What penalties need to know of each row's text, so that no round has to read all of it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int


class TokenCounts(NamedTuple):
    """Which tokens each row's prompt holds, and how often the row has generated each."""

    in_prompt: Bool[Array, "rows vocab"]
    generated: Int[Array, "rows vocab"]
    # Set by `map_rows`: which of those rows each row of a context reads.
    sources: Int[Array, " readers"] | None = None

    @classmethod
    def empty(cls, rows: int, vocab: int) -> "TokenCounts":
        return cls(jnp.zeros((rows, vocab), bool), jnp.zeros((rows, vocab), jnp.int32))

    @classmethod
    def of_text(
        cls,
        tokens: Int[Array, "rows slots"],
        prompt_lengths: Int[Array, " rows"],
        lengths: Int[Array, " rows"],
        vocab: int,
    ) -> "TokenCounts":
        slot = jnp.arange(tokens.shape[1])
        is_prompt = slot < prompt_lengths[:, None]
        is_generated = ~is_prompt & (slot < lengths[:, None])
        zeros = jnp.zeros((len(tokens), vocab), jnp.int32)
        in_prompt = _counted(zeros, jnp.where(is_prompt, tokens, -1)) > 0
        return cls(in_prompt, _counted(zeros, jnp.where(is_generated, tokens, -1)))

    def add(self, tokens: Int[Array, "rows steps"]) -> "TokenCounts":
        """Counts newly generated tokens, which -1 pads."""
        assert self.sources is None
        return self._replace(generated=_counted(self.generated, tokens))

    def map_rows(self, function: Callable[[Array], Array]) -> "TokenCounts":
        """Only notes which rows `function` picks. Reading gathers them, and a round without penalties never reads."""
        sources = jnp.arange(len(self.generated)) if self.sources is None else self.sources
        return self._replace(sources=function(sources))

    def at_nodes(
        self, paths: Int[Array, "rows nodes steps"] | None, vocab: int
    ) -> tuple[Bool[Array, "rows 1 vocab"], Int[Array, "rows #nodes vocab"]]:
        """Returns `in_prompt`, and `generated` with each node's own path. A drafter's `vocab` may be another size."""

        def read(table: Array) -> Array:
            if self.sources is not None:
                table = table.at[self.sources].get(mode="clip")
            cut_or_padded = lax.pad(table, jnp.zeros((), table.dtype), [(0, 0, 0), (0, vocab - table.shape[1], 0)])
            return cut_or_padded[:, None]

        generated = read(self.generated)
        if paths is not None:
            generated += jax.vmap(_counted)(jnp.zeros((*paths.shape[:2], vocab), jnp.int32), paths)
        return read(self.in_prompt), generated


@jax.vmap
def _counted(counts: Int[Array, " vocab"], tokens: Int[Array, " steps"]) -> Int[Array, " vocab"]:
    """For each row. Ids outside the vocabulary are not counted."""
    return counts.at[tokens].add(1, mode="drop", wrap_negative_indices=False)
