"""A draft: the guesses of one round, as a tree."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

Origin = Literal["sampled", "chosen", "taped"]


class Draft(struct.PyTreeNode):
    """Node 0 is the last committed token, and every other node follows its parent. Build one with `chain` or `tree`.

    `origin` says how the tokens arose, which decides how they can be verified without bias. `sampled`: node i + 1 was
    drawn from `logits[:, i]`. `taped`: they imitate inverse-CDF sampling on `Context.tape`. `chosen`: any other way,
    such as an argmax, a top-k or a lookup.

    `confidences` estimate the chance that a node is accepted once its parent is. For a sampled node they must not
    depend on its own token, or dropping unconfident nodes would bias the output.

    `steps` is for a drafter whose time does not follow the depth. It says which of its `draft_steps` brought each node,
    counting from 1. The root's entry is the number of steps that ran. Without it, each level is a step.
    """

    tokens: Int[Array, "rows nodes"]
    parents: Int[Array, "rows nodes"]
    valid: Bool[Array, "rows nodes"]
    logits: Float[Array, "rows nodes vocab"] | None
    confidences: Float[Array, "rows nodes"] | None
    origin: Origin = struct.field(pytree_node=False)
    depth: int = struct.field(pytree_node=False)
    branches: bool = struct.field(pytree_node=False)
    free: Bool[Array, "rows nodes"] | None = None  # the nodes that took no time to draft, if others did
    steps: Int[Array, "rows nodes"] | None = None

    @classmethod
    def chain(
        cls,
        root: Int[Array, " rows"],
        tokens: Int[Array, "rows depth"],
        *,
        valid: ArrayLike = True,
        logits: Float[Array, "rows depth vocab"] | None = None,
        confidences: Float[Array, "rows depth"] | None = None,
    ) -> "Draft":
        """Tokens that follow one another. Give `logits` only if they were sampled from them, by `Context.draw`."""
        depth = tokens.shape[1]
        parents = jnp.broadcast_to(jnp.arange(depth), tokens.shape)
        draft = cls.tree(root, tokens, parents, depth=depth, valid=valid, confidences=confidences)
        if logits is not None:
            draft = draft.replace(origin="sampled", logits=jnp.pad(logits, ((0, 0), (0, 1), (0, 0))))
        return draft.replace(branches=False)

    @classmethod
    def tree(
        cls,
        root: Int[Array, " rows"],
        tokens: Int[Array, "rows nodes-1"],
        parents: Int[Array, "rows nodes-1"],
        *,
        depth: int,
        valid: ArrayLike = True,
        confidences: Float[Array, "rows nodes-1"] | None = None,
    ) -> "Draft":
        """`tokens[:, i]` becomes node i + 1, and `parents` are node numbers. No node may be deeper than `depth`."""

        def with_root(x: ArrayLike, value: ArrayLike, dtype: DTypeLike) -> Array:
            first = jnp.broadcast_to(jnp.asarray(value, dtype), root.shape)[:, None]
            return jnp.concatenate([first, jnp.broadcast_to(jnp.asarray(x, dtype), tokens.shape)], axis=1)

        return cls(
            tokens=with_root(tokens, root, jnp.int32),
            parents=with_root(parents, -1, jnp.int32),
            valid=with_root(valid, True, bool),
            logits=None,
            confidences=None if confidences is None else with_root(confidences, 1, jnp.float32),
            origin="chosen",
            depth=depth,
            branches=True,
        )

    @property
    def nodes(self) -> int:
        return self.tokens.shape[1]

    def ancestors(self) -> Bool[Array, "rows nodes nodes"]:
        """[r, i, j] says that j is i or one of its ancestors: the attention mask."""
        shape = (*self.tokens.shape, self.nodes)
        if not self.branches:
            return jnp.broadcast_to(jnp.tri(self.nodes, dtype=bool), shape)
        depths = self.depths()
        levels_up = jnp.maximum(depths[:, :, None] - depths[:, None], 0)
        return jnp.take_along_axis(self.ascents(), levels_up, axis=2, mode="clip") == jnp.arange(self.nodes)

    def ascents(self) -> Int[Array, "rows nodes depth+1"]:
        """The nodes from each node up to the root, padded with 0."""
        if self.branches:
            return _ascents(self.parents, self.depth)
        above = jnp.arange(self.nodes)[:, None] - jnp.arange(self.depth + 1)
        return jnp.broadcast_to(jnp.maximum(above, 0), (*self.tokens.shape, self.depth + 1))

    def depths(self) -> Int[Array, "rows nodes"]:
        if not self.branches:
            return jnp.broadcast_to(jnp.arange(self.nodes), self.tokens.shape)
        return (self.ascents()[..., :-1] > 0).sum(-1)

    def step_numbers(self) -> Int[Array, "rows nodes"]:
        """The step of drafting that brought each node, and 0 for the root."""
        if self.steps is None:
            return self.depths()
        return jnp.where(jnp.arange(self.nodes) == 0, 0, jnp.maximum(self.steps, 1))

    def lineages(self) -> Int[Array, "rows nodes depth+1"]:
        """The nodes from the root to each node, padded with 0."""
        if not self.branches:
            return jnp.where(self.ancestors(), jnp.arange(self.nodes), 0)
        levels_up = self.depths()[..., None] - jnp.arange(self.depth + 1)
        return jnp.where(levels_up >= 0, jnp.take_along_axis(self.ascents(), levels_up, axis=2, mode="clip"), 0)

    def along_paths(self, x: Shaped[Array, "rows nodes"], empty: ArrayLike) -> Shaped[Array, "rows nodes some"]:
        """For each node, the values of the nodes on its path, without the root's, and `empty` in the other places."""
        if not self.branches:
            return jnp.where(self.ancestors() & (jnp.arange(self.nodes) > 0), x[:, None], empty)
        ascents = self.ascents()
        return jnp.where(ascents > 0, jnp.take_along_axis(x[:, None], ascents, axis=2, mode="clip"), empty)

    def paths(self) -> Int[Array, "rows nodes depth"]:
        """The draft tokens that lead to each node, its own included, padded with -1."""
        lineages = self.lineages()[..., 1:]
        return jnp.where(lineages > 0, jnp.take_along_axis(self.tokens[:, None], lineages, axis=2), -1)

    def keep(self, wanted: Bool[Array, "rows nodes"]) -> "Draft":
        """Invalidates the other nodes, and everything below an invalid node. The root always stays."""
        valid = self.along_paths(self.valid & wanted, True).all(-1)
        reaches_root = self.ascents()[..., -1] == 0
        return self.replace(valid=valid & reaches_root)

    def narrowed(self, nodes: int) -> "Draft":
        """The first `nodes` nodes, once the valid ones have been moved to the front."""
        if nodes == 1:
            root = Draft.chain(self.tokens[:, 0], self.tokens[:, :0])
            return root.replace(origin="taped") if self.origin == "taped" else root
        draft = self
        if self.branches:
            order = jnp.argsort(~self.valid, axis=1, stable=True)
            numbers = jnp.take_along_axis(jnp.cumsum(self.valid, axis=1) - 1, self.parents, axis=1, mode="clip")
            draft = self.replace(parents=jnp.where(self.valid, numbers, 0).at[:, 0].set(-1))
            draft = jax.tree.map(lambda x: jnp.take_along_axis(x, order, axis=1), draft)
        return jax.tree.map(lambda x: x[:, :nodes], draft).replace(depth=min(self.depth, nodes - 1))

    def not_numbers(self) -> Bool[Array, "rows nodes"]:
        """The nodes that the drafter derived from NaN."""
        found = jnp.zeros_like(self.valid) if self.confidences is None else jnp.isnan(self.confidences)
        if self.logits is not None:  # a draw from logits that hold a NaN is that NaN's index
            own = jnp.take_along_axis(self.logits[:, :-1], self.tokens[:, 1:, None], axis=2, mode="clip")[..., 0]
            found |= jnp.pad(jnp.isnan(own), ((0, 0), (1, 0)))
        return found


@partial(jax.jit, static_argnames="depth", inline=True)  # a round asks many times, and this traces it once
def _ascents(parents: Int[Array, "rows nodes"], depth: int) -> Int[Array, "rows nodes depth+1"]:
    """Climbs by the binary digits of each distance, with a jump that doubles from one digit to the next."""
    rows, nodes = parents.shape
    distances = jnp.arange(depth + 1)
    above = jnp.broadcast_to(jnp.arange(nodes)[:, None], (rows, nodes, depth + 1))
    jump = parents.clip(0, nodes - 1)
    for digit in range(depth.bit_length()):
        jumped = jnp.take_along_axis(jump[:, None], above, axis=2, mode="clip")
        above = jnp.where((distances >> digit) & 1, jumped, above)
        jump = jnp.take_along_axis(jump, jump, axis=1, mode="clip")
    return above
