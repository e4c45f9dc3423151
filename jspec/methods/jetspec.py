"""JetSpec (2026, arXiv 2606.18394): DFlash with a causal block, and a tree whose nodes get all their children or none.

Its checkpoints are z-lab's, with `causal_head` set. The tensors do not show it.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.checkpoints.keys import Raw
from jspec.decoding.context import Context, argmax
from jspec.decoding.draft import Draft
from jspec.methods.dflash import DFlashMethod
from jspec.methods.dflash.drafter import DFlash, DFlashConfig
from jspec.methods.recipe import Recipe
from jspec.methods.shared.formats import flattened
from jspec.methods.shared.trees import best_children
from jspec.models.config import TransformerConfig


class JetSpec(DFlash):
    default_width: ClassVar[int] = 7

    @property
    def nodes(self) -> int:
        if not isinstance(self.tree_nodes, int):
            return super().nodes
        return min(self.tree_nodes, sum(self.width**level for level in range(self.draft_tokens + 1)))

    def tree(self, context: Context, depth: Int[Array, ""], logits: Float[Array, "rows depth vocab"]) -> Draft:
        """The likeliest leaf gets the `width` best tokens of the next depth, again and again until the tree is full."""
        if not isinstance(self.tree_nodes, int):
            return super().tree(context, depth, logits)
        row, turns = jnp.arange(len(logits)), -(-(self.nodes - 1) // self.width)
        log_q, tokens = best_children(context, context.process(logits), jnp.arange(self.draft_tokens), self.width)

        def expand(carry: tuple[Array, Array], turn: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
            values, depths = carry  # a node's value is -inf unless it is a leaf that can grow
            parent = argmax(values)
            value, level = values[row, parent], depths[row, parent]
            children = jnp.where(level[:, None] + 1 < depth, value[:, None] + log_q[row, level], -jnp.inf)
            first = 1 + turn * self.width
            values = lax.dynamic_update_slice_in_dim(values.at[row, parent].set(-jnp.inf), children, first, 1)
            depths = jnp.where(jnp.arange(depths.shape[1]) < first, depths, level[:, None] + 1)
            return (values, depths), (parent, level, value != -jnp.inf)

        shape = len(row), 1 + turns * self.width
        start = jnp.full(shape, -jnp.inf).at[:, 0].set(0), jnp.zeros(shape, jnp.int32)
        parents, levels, grown = (x.T for x in lax.scan(expand, start, jnp.arange(turns))[1])
        turn, rank = np.divmod(np.arange(self.nodes - 1), self.width)
        tokens, log_q = (x[row[:, None], levels[:, turn], rank] for x in (tokens, log_q))
        valid = grown[:, turn] & (log_q != -jnp.inf)
        confidences = jnp.where(valid, jnp.exp(log_q), 0)
        parents = parents[:, turn]
        return Draft.tree(context.root, tokens, parents, depth=self.draft_tokens, valid=valid, confidences=confidences)


class JetSpecMethod(DFlashMethod):
    name, drafter, always_z_lab = "jetspec", JetSpec, True

    def design(self, recipe: Recipe, target: TransformerConfig, occurrences: np.ndarray) -> DFlashConfig:
        return replace(super().design(recipe, target, occurrences), causal=True)

    def adapted(self, network: Any, recipe: Recipe) -> Any:
        return (backbone := super().adapted(network, recipe)) and replace(backbone, causal=True, causal_windows=False)

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        return super().recognises(raw, names) and bool(flattened(raw).get("causal_head"))

    def own_values(self, config: DFlashConfig) -> Raw:
        return {"causal_head": True}
