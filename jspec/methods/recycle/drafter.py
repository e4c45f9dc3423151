"""`recycle`: drafts what the target predicted the last times that the text ended this way."""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter
from jspec.decoding.lessons import Expectations, NewText
from jspec.methods.recycle.best_first import best_tree, grow
from jspec.methods.recycle.forecast import Forecast, Recycled
from jspec.methods.recycle.hashing import without_salted
from jspec.methods.recycle.passages import PASSAGE
from jspec.methods.recycle.prediction_table import ORDER, TOP
from jspec.models.transformer import Transformer

HOST_NODES = 16
ACCELERATOR_NODES = 64
REJECTED_WEIGHT = 0.3  # the text that leads to a rejected node is less like what the target writes
SHARPNESS = 2  # a power on the target's probabilities, since a draft has to guess its choice


class Recycle(Drafter):
    """A draft is a tree of up to `tree_nodes` nodes. A long match may exceed that, up to `draft_tokens` tokens."""

    draft_tokens: int = struct.field(default=PASSAGE, kw_only=True, pytree_node=False)
    tree_nodes: int = struct.field(default=HOST_NODES, kw_only=True, pytree_node=False)
    # The nodes of a level that get children. By default it follows `tree_nodes`.
    tree_width: int | None = struct.field(default=None, kw_only=True, pytree_node=False)
    saved: Recycled | None = struct.field(default=None, kw_only=True)

    @property
    def nodes(self) -> int:
        return max(self.tree_nodes, self.draft_tokens + 1)

    @property
    def resumes(self) -> bool:
        return True

    @property
    def top_tokens(self) -> int:
        return TOP

    def resized(self, **sizing: Any) -> Self:
        """`tree_nodes` alone bounds the whole draft, long chains included."""
        if sizing.get("tree_nodes") == "static":
            raise ValueError("tree_nodes='static' is a fixed shape, and recycle has none: give a number of nodes")
        resized = super().resized(**sizing)
        if sizing.get("tree_nodes") is None or sizing.get("draft_tokens") is not None:
            return resized
        return resized.replace(draft_tokens=min(resized.draft_tokens, resized.tree_nodes - 1))

    def start_shared(self, target: Transformer) -> Recycled:
        if self.saved is not None:
            return self.saved
        return Recycled.empty()

    def without_salted(self, shared: Recycled) -> Recycled:
        table = without_salted(shared.table.tags, shared.table)
        passages = without_salted(shared.passages.tags, shared.passages)
        return Recycled(table, passages)

    def learn(self, target: Transformer, shared: Recycled, expected: Expectations) -> Recycled:
        sharpened = (expected.probabilities / expected.probabilities[:, :1]) ** SHARPNESS
        probabilities = sharpened / sharpened.sum(-1, keepdims=True)
        weights = jnp.where(expected.live, jnp.where(expected.accepted, 1, REJECTED_WEIGHT), 0)
        last = expected.endings(ORDER)[:, ::-1]
        return shared.replace(table=shared.table.teach(expected.salts, last, expected.tokens, probabilities, weights))

    def remember(self, target: Transformer, shared: Recycled, memory: Any, text: NewText) -> tuple[Recycled, Any]:
        if text.prefill:  # a row looks in its own prompt where it lies
            return shared, memory
        context = text.context
        assert context.salts is not None
        passages = shared.passages.teach(
            context.salts,
            context.tokens,
            lengths=text.start + text.count,
            answer_starts=context.prompt_lengths,
            added=text.count,
            most_added=min(text.most, self.draft_tokens + 1),
        )
        return shared.replace(passages=passages), memory

    def propose(self, target: Transformer, memory: Any, context: Context, depth: Int[Array, ""]) -> tuple[Draft, Any]:
        assert context.salts is not None
        forecast, root = Forecast.at_root(context.shared, context.salts, context, self.saved)
        width = self.tree_width or min(max(2, self.tree_nodes // 4), 16)
        children = min(max(2, self.tree_nodes // 2), 24)
        candidates = grow(forecast, root, context, depth=self.draft_tokens, width=width, children=children)
        draft = best_tree(
            context.root, candidates, depth=self.draft_tokens, nodes=self.nodes, tree_nodes=self.tree_nodes
        )
        return draft, memory


def for_target(target: Transformer) -> Recycle:
    """Of the size that suits the target's device."""
    if target.placement.traits.is_host:
        return Recycle(tree_nodes=HOST_NODES)
    return Recycle(tree_nodes=ACCELERATOR_NODES)
