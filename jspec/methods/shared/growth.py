"""Grows a draft level by level, as a chain or a tree, for any drafter that can say what follows a node."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter, check_sizing
from jspec.methods.shared.chains import grow_chain
from jspec.methods.shared.frontier import Expand, Guess
from jspec.methods.shared.trees import STATIC_TREE, STATIC_WIDTH, grow_tree
from jspec.models.transformer import Transformer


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

    @property
    def depths(self) -> tuple[int, ...]:
        return tuple(sorted({1, (self.draft_tokens + 1) // 2, self.draft_tokens}))

    def resized(self, **sizing: Any) -> Self:
        sizing = check_sizing(**sizing)
        nodes = sizing.get("tree_nodes", self.tree_nodes)
        if "tree_width" in sizing and not isinstance(nodes, int):
            raise ValueError(f"tree_width={sizing['tree_width']} sizes a dynamic tree: give a number as tree_nodes too")
        if nodes is not None:
            wanted = sizing.get("draft_tokens", self.draft_tokens if self.tree_nodes else self.tree_depth)
            sizing["draft_tokens"] = min(wanted, len(STATIC_TREE[-1]) if nodes == "static" else nodes - 1)
        return self.replace(**sizing)

    def misreadings(self, target: Transformer) -> Iterator[tuple[str, str, Self]]:
        """For `jspec.check`: a convention that its files may mean otherwise, the change, and the drafter so changed."""
        return iter(())

    def grow(
        self, context: Context, depth: Int[Array, ""], first: Guess, expand: Expand, carry: Any
    ) -> tuple[Draft, Any]:
        """`first` is what follows the root. `expand(carry, frontier)` says what follows later nodes."""
        if self.tree_nodes is None:
            return grow_chain(context, self.draft_tokens, depth, first, expand, carry)
        sizing: dict[str, Any] = {"levels": self.draft_tokens, "width": self.width, "nodes": self.nodes}
        template = STATIC_TREE if self.tree_nodes == "static" else None
        return grow_tree(context, first, expand, carry, depth=depth, template=template, **sizing)


def last_or(x: Float[Array, "rows tokens width"], count: Int[Array, " rows"], otherwise: Array) -> Array:
    """The last of each row's first `count` vectors, as [rows, 1, width], or `otherwise` where there is none."""
    count = count[:, None, None]
    return jnp.where(count > 0, jnp.take_along_axis(x, count - 1, axis=1, mode="clip"), otherwise)
