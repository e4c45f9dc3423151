"""How deep to draft. DSpark always drafts its whole block; here a level is drafted only while it pays."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

FADE = 0.96  # what an average keeps of its past in each round, so a probe after a long gap counts for much
# The share of time spent on probes: drafts deeper than seem to pay, which find out whether they do.
PROBE_SHARE = 0.01
CATCH_UP_WEIGHT = 0.25  # of catching up, in a probe's price, so that it may take four times that share


class Levels(NamedTuple):
    """`drafts` is the time of drafting to each depth, from 0, and `catch_up` that of reading what was sat out."""

    sums: Float[Array, "3 depth"]  # fading, for each level: the rows that drew it, and the tokens and seconds it added
    savings: Float[Array, ""]  # seconds that a probe may spend

    @classmethod
    def start(cls, seconds: np.ndarray, drafts: np.ndarray) -> "Levels":
        """With a probe, and as if two rows had gained half a token from every level, in its `seconds`."""
        sums = 2 * np.stack([np.ones_like(seconds), np.full_like(seconds, 0.5), seconds], dtype=np.float32)
        return cls(sums, drafts.max())  # type: ignore[arg-type]

    def best(self, rows: Array, plain: Array, drafts: Array, only: tuple[int, ...] = ()) -> tuple[Array, Array]:
        """The depth that promises the most tokens a second, and those, if a round without a draft takes `plain`."""
        gained, spent = jnp.pad(jnp.cumsum(self.sums[1:] / self.sums[0], axis=1), ((0, 0), (1, 0)))
        rates = rows * (1 + gained) / (plain + jnp.maximum(spent, drafts[1] * (gained > 0)))
        rates = rates * np.isin(range(len(rates)), (0, *only)) if only else rates
        return rates.argmax().astype(jnp.int32), rates.max()

    def or_probe(self, depth: Array, drafts: Array, catch_up: Array) -> Int[Array, ""]:
        price = drafts[-1] - drafts[depth] + CATCH_UP_WEIGHT * catch_up
        return jnp.where(self.savings >= price, len(drafts) - 1, depth)

    def learn(self, depth: Array, rows: Array, tokens: Array, seconds: Array) -> "Levels":
        """From a draft of `depth`, and the tokens and the seconds that it would have added if cut at each level."""
        added = (jnp.diff(total, prepend=0) for total in (tokens, rows * seconds))
        drawn = jnp.stack([jnp.full(len(tokens), rows), *added])
        return self._replace(sums=jnp.where(jnp.arange(len(tokens)) < depth, self.sums + drawn, self.sums))

    def pay(self, probed: Array, further: Array, drafts: Array, catch_up: Array) -> "Levels":
        """A probe pays for the time of its `further` levels. What it leaves over buys one more probe at most."""
        left = jnp.minimum(self.savings - (further + CATCH_UP_WEIGHT * catch_up), drafts[-1])
        return self._replace(savings=jnp.where(probed, left, self.savings))

    def after_round(self, plain: Array) -> "Levels":
        return Levels(self.sums * jnp.where(self.sums[0] > 0.1, FADE, 1), self.savings + PROBE_SHARE * plain)
