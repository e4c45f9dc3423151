"""Grows a draft level by level, as a chain or a tree, for any drafter that can say what follows a node."""

from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.confidence import top_probability
from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter, check_shape
from jspec.drafters.frontier import Expand, Frontier, Guess
from jspec.drafters.trees import STATIC_TREE, STATIC_WIDTH, grow_tree


class GrowingDrafter(Drafter):
    """A drafter that has a distribution: it samples a chain, or with `tree_nodes` searches for a tree."""

    tree_nodes: int | Literal["static"] | None = struct.field(default=None, kw_only=True, pytree_node=False)
    tree_width: int | None = struct.field(default=None, kw_only=True, pytree_node=False)

    default_width: ClassVar[int] = 10

    @property
    def tree_depth(self) -> int:
        """The depth of a tree when none is asked for."""
        return self.draft_tokens

    @property
    def width(self) -> int:
        """How many nodes each level expands."""
        if self.tree_nodes is None or self.tree_nodes == "static":
            return 1 if self.tree_nodes is None else STATIC_WIDTH
        return min(self.tree_width or self.default_width, self.tree_nodes - 1)

    @property
    def expanded(self) -> int:
        """How many nodes a round expands, the root aside."""
        return (self.draft_tokens - 1) * self.width

    @property
    def nodes(self) -> int:
        if self.tree_nodes == "static":
            return 1 + sum(len(node) <= self.draft_tokens for node in STATIC_TREE)
        return min(self.tree_nodes or self.draft_tokens + 1, 1 + self.width + self.expanded * self.width)

    def resized(self, **shape: Any) -> Self:
        shape = check_shape(**shape)
        nodes = shape.get("tree_nodes", self.tree_nodes)
        if "tree_width" in shape and not isinstance(nodes, int):
            raise ValueError(f"tree_width={shape['tree_width']} shapes a dynamic tree: give a number as tree_nodes too")
        if nodes is not None:
            wanted = shape.get("draft_tokens", self.draft_tokens if self.tree_nodes else self.tree_depth)
            shape["draft_tokens"] = min(wanted, len(STATIC_TREE[-1]) if nodes == "static" else nodes - 1)
        return self.replace(**shape)

    def grow(
        self, context: Context, depth: Int[Array, ""], first: Guess, expand: Expand, carry: Any
    ) -> tuple[Draft, Any]:
        """`first` is what follows the root. `expand(carry, frontier)` says what follows later nodes."""
        if self.tree_nodes is None:
            return grow_chain(context, self.draft_tokens, depth, first, expand, carry)
        shape: dict[str, Any] = {"levels": self.draft_tokens, "width": self.width, "nodes": self.nodes}
        template = STATIC_TREE if self.tree_nodes == "static" else None
        return grow_tree(context, first, expand, carry, depth=depth, template=template, **shape)


class Chain(NamedTuple):
    tokens: Int[Array, "rows size"]
    logits: Float[Array, "rows size+1 vocab"]  # as a `Draft` holds them, which saves a copy
    confidences: Float[Array, "rows size"]
    length: Int[Array, ""]
    survival: Float[Array, " rows"]
    going: Bool[Array, " rows"]


def grow_chain(
    context: Context, size: int, depth: Int[Array, ""], first: Guess, expand: Expand, carry: Any
) -> tuple[Draft, Any]:
    """Samples at most `depth` of `size` tokens, each given those before it.

    A row that has become unsure gets no more tokens, even while others go on. So where one row's draft ends never
    depends on another's tokens.
    """
    rows, _, vocab = first.logits.shape

    def extend(chain: Chain, guess: Guess) -> Chain:
        token, logits = context.draw(guess.logits, chain.length[None], paths=chain.tokens[:, None])
        confidence = top_probability(logits) if guess.confidences is None else guess.confidences
        new = jnp.where(chain.going[:, None], token, -1), logits, confidence
        tokens, kept, confidences = jax.tree.map(
            lambda old, x: lax.dynamic_update_slice_in_dim(old, x, chain.length, 1), chain[:3], new
        )
        survival, going = chain.survival, chain.going
        if (outlook := context.outlook) is not None:
            survival *= outlook.chances(confidence[:, 0])
            going &= survival >= outlook.floors
        return Chain(tokens, kept, confidences, chain.length + 1, survival, going)

    def step(state: tuple[Chain, Any]) -> tuple[Chain, Any]:
        chain, carry = state
        ancestors = jnp.broadcast_to(jnp.arange(size - 1) < chain.length, (rows, 1, size - 1))
        token = lax.dynamic_slice_in_dim(chain.tokens, chain.length - 1, 1, 1)
        guess, carry = expand(carry, Frontier(chain.length, jnp.maximum(token, 0), jnp.zeros_like(token), ancestors))
        return extend(chain, guess), carry

    empty = jnp.full((rows, size), -1), jnp.zeros((rows, size + 1, vocab)), jnp.zeros((rows, size))
    chain = extend(Chain(*empty, jnp.int32(0), jnp.ones(rows), jnp.ones(rows, bool)), first)
    if size > 1:
        chain, carry = lax.while_loop(lambda s: (s[0].length < depth) & s[0].going.any(), step, (chain, carry))
    draft = Draft.chain(context.root, chain.tokens, valid=chain.tokens >= 0, confidences=chain.confidences)
    return draft.replace(origin="sampled", logits=chain.logits), carry


def last_or(x: Float[Array, "rows tokens width"], count: Int[Array, " rows"], otherwise: Array) -> Array:
    """The last of each row's first `count` vectors, as [rows, 1, width], or `otherwise` where there is none."""
    count = count[:, None, None]
    return jnp.where(count > 0, jnp.take_along_axis(x, count - 1, axis=1, mode="clip"), otherwise)
