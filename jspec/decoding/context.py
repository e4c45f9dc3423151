"""What each row has committed so far, how it samples, and its random stream."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jspec.decoding.confidence import EarlyStop
from jspec.decoding.counts import TokenCounts
from jspec.decoding.needs import ISOLATED, Needs
from jspec.decoding.row_constraints import RowConstraints
from jspec.decoding.sampling import Bias, Sampling, best_token, noisy_token, penalise, warp
from jspec.parallel.mesh import Placement, Tree
from pallas_kernels import noise
from pallas_kernels.backend import XLA, Backend


class Purpose(enum.IntEnum):
    """Independent streams. POSITION is tied to a token's position and never redrawn; the others are new each round."""

    POSITION = 0
    DRAFT = 1
    ACCEPT = 2
    RESIDUAL = 3


class Group(NamedTuple):
    """For a drafter that `recalls` other answers."""

    name: UInt32[Array, "rows 4"]  # a digest of each row's salt and prompt. Zeros are no group's
    earlier: Int[Array, "rows recalls"]  # answers to it, with -1 between and after them

    def siblings(self) -> Bool[Array, "rows rows"]:
        """Whether two different rows answer the same prompt, with the same salt."""
        is_same = (self.name[:, None] == self.name).all(-1)
        return is_same & self.name.any(-1) & ~jnp.eye(len(self.name), dtype=bool)


class Reporting(struct.PyTreeNode):
    """Which rows want the `top` likeliest tokens at each position, and whether after their settings."""

    wanted: Bool[Array, " rows"]
    sampled: Bool[Array, " rows"]
    top: int = struct.field(pytree_node=False)


class Context(struct.PyTreeNode):
    """Row r has committed `tokens[r, :lengths[r]]`, prompt included. The last of them is the next draft's root.

    A draft node is described by its depth (the root's is 0) and its path: the draft tokens that lead to it, its own
    included, padded with -1.
    """

    tokens: Int[Array, "rows slots"]
    lengths: Int[Array, " rows"]
    prompt_lengths: Int[Array, " rows"]
    sampling: Sampling
    keys: UInt32[Array, "rows 2"]
    # Such a row drafts with the noise that the target will sample with (Daliri et al., 2024).
    coupled: Bool[Array, " rows"]
    # Set while a drafter proposes for the scheduler, which may also have left it out of earlier rounds.
    early_stop: EarlyStop | None = None
    bias: Bias | None = None
    target_cache: Any = None  # a `ModelCache`, while a drafter proposes: every committed token but the root
    shared: Any = None  # the drafter's shared state, while it proposes
    # For a drafter with a shared state: a digest of each row's cache_salt, or zeros if it has none. A row may find
    # only what was taught with the same two words.
    salts: UInt32[Array, "rows 2"] | None = None
    group: Group | None = None
    constraints: RowConstraints | None = None
    reporting: Reporting | None = None
    # Of the committed tokens, in a loop that `needs` penalties. They are right only for the rows that have one.
    counts: TokenCounts | None = None
    needs: Needs = struct.field(default=Needs(), pytree_node=False)
    branching: bool = struct.field(default=True, pytree_node=False)
    backend: Backend = struct.field(default=XLA, pytree_node=False)

    def on(self, placement: Placement) -> "Context":
        return self.replace(branching=placement.branching, backend=placement.backend)

    def map_rows(self, function: Callable[[Array], Array]) -> "Context":
        """`function` picks rows from an array, in any order and any number of times."""
        mapped = jax.tree.map(function, self.replace(counts=None, shared=None))
        counts = None if self.counts is None else self.counts.map_rows(function)
        return mapped.replace(counts=counts, shared=self.shared)

    def constraining(self, rows: Bool[Array, " rows"]) -> "Context":
        """The host is not asked about the other rows."""
        if self.constraints is None:
            return self
        return self.replace(constraints=self.constraints.only(rows))

    def with_counts(self, vocab: int, placement: Placement) -> "Context":
        """Counts the text so far, once, if the program has penalties. From then on a commit adds its own tokens."""
        if not self.needs.penalties:
            return self
        counts = self.on(placement).if_any(
            self.needs.penalties,
            self.sampling.penalised,
            lambda: self._count_text(vocab),
            lambda: TokenCounts.empty(len(self.tokens), vocab),
        )
        return self.replace(counts=counts)

    def _count_text(self, vocab: int) -> TokenCounts:
        return TokenCounts.of_text(self.tokens, self.prompt_lengths, self.lengths, vocab)

    def if_any(self, need: bool, rows: Array, general: Callable[[], Tree], shortcut: Callable[[], Tree]) -> Tree:
        """`general` is right for every row, and `shortcut` for all but the `rows` that have this `need`."""
        if need and self.branching:
            return lax.cond(rows.any(), general, shortcut)
        return general() if need else shortcut()

    @property
    def teaches(self) -> Bool[Array, " rows"]:
        """Whether the drafter's shared state learns from each row."""
        assert self.salts is not None
        return (self.salts != jnp.array(ISOLATED, jnp.uint32)).any(1)

    @property
    def root(self) -> Int[Array, " rows"]:
        return self.read(self.lengths - 1, 1)[:, 0]

    def read(self, start: Int[Array, " rows"], width: int) -> Int[Array, "rows width"]:
        return jnp.take_along_axis(self.tokens, start[:, None] + jnp.arange(width), axis=1, mode="clip")

    def process(
        self, logits: Float[Array, "rows nodes vocab"], paths: Int[Array, "rows nodes steps"] | None = None
    ) -> Float[Array, "rows nodes vocab"]:
        """Applies each row's settings. Penalties see the committed text and the node's own path, never a sibling.

        Without `paths`, a constraint takes the first node for the root, and leaves the others free.
        """
        if self.bias is not None:
            depths = 0 if paths is None else (paths >= 0).sum(-1)
            logits = self.bias(logits, (self.lengths - self.prompt_lengths)[:, None] + depths)
        if self.constraints is not None:
            logits = self.constraints.mask(logits, paths, self.backend)

        def penalised() -> Array:
            vocab = logits.shape[-1]
            counts = self.counts
            if counts is None:  # a context that was made outside the loop
                counts = self._count_text(vocab)
            in_prompt, generated = counts.at_nodes(paths, vocab)
            return penalise(logits, self.sampling, in_prompt, generated)

        def processed() -> Array:
            lowered = self.if_any(needs.penalties, sampling.penalised, penalised, lambda: logits)
            if not needs.sampling:
                return lowered
            return warp(lowered, sampling, filters=needs.filters, branch=self.branching, backend=self.backend)

        sampling, needs = self.sampling, self.needs
        wanted = sampling.sampled | sampling.penalised
        return self.if_any(needs.sampling or needs.penalties, wanted, processed, lambda: logits)

    def key(self, purpose: Purpose, depths: Int[ArrayLike, "*rows levels"]) -> UInt32[Array, "rows levels 2"]:
        """A key for each row and depth. It depends on no other row, so the batch cannot change a row's text."""
        keys = noise.fold_in(self.keys[:, None], purpose.value, self.backend)
        lengths = self.lengths[:, None]
        if purpose == Purpose.POSITION:
            return noise.fold_in(keys, lengths + depths, self.backend)
        of_this_round = noise.fold_in(keys, lengths, self.backend)  # a row's length names its round
        return noise.fold_in(of_this_round, depths, self.backend)

    def noise(
        self, depths: Int[ArrayLike, "*rows levels"], vocab: int, shared: Bool[Array, " rows"] | None = None
    ) -> Float[Array, "rows levels vocab"]:
        """Gumbel noise for the children of nodes at these depths, or zero for a greedy row.

        It is the target's own noise, except in rows that are not `shared`.
        """
        gumbels = noise.gumbel(self._noise_keys(depths, shared), jnp.arange(vocab), self.backend)
        return jnp.where(self.sampling.sampled[:, None, None], gumbels, 0.0)

    def _noise_keys(self, depths: ArrayLike, shared: Bool[Array, " rows"] | None) -> UInt32[Array, "rows levels 2"]:
        keys = self.key(Purpose.POSITION, depths)
        if shared is None:
            return keys
        return jnp.where(shared[:, None, None], keys, self.key(Purpose.DRAFT, depths))

    def noise_at(self, depth: Int[Array, ""], tokens: Int[Array, "rows some"]) -> Float[Array, "rows some"]:
        """The target's own noise for just these tokens."""
        keys = self.key(Purpose.POSITION, depth[None])[:, 0]
        return jnp.where(self.sampling.sampled[:, None], noise.gumbel(keys, tokens, self.backend), 0.0)

    def tape(self, depths: Int[ArrayLike, "*rows levels"]) -> Float[Array, "rows levels"]:
        """One uniform for the children of nodes at each of these depths. A position keeps its own in every round."""
        return noise.uniform(self.key(Purpose.POSITION, depths), jnp.arange(1), self.backend)[..., 0]

    def draw(
        self,
        logits: Float[Array, "rows levels vocab"],
        depths: Int[ArrayLike, " levels"],
        paths: Int[Array, "rows levels steps"] | None = None,
    ) -> tuple[Int[Array, "rows levels"], Float[Array, "rows levels vocab"]]:
        """For drafters: samples a child for the node at each depth, with the noise that its row's verifier expects.

        Also returns the logits that were really sampled from, which is what a sampled `Draft` must carry.
        """
        logits = self.process(logits.astype(jnp.float32), paths)
        tokens = self.if_any(
            self.needs.sampling,
            self.sampling.sampled,
            lambda: noisy_token(logits, self._noise_keys(depths, self.coupled), self.sampling.sampled, self.backend),
            lambda: best_token(logits, self.backend),
        )
        return tokens, logits


def argmax(x: Array) -> Array:
    return lax.argmax(x, x.ndim - 1, jnp.int32)
