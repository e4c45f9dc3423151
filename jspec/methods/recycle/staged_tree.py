"""A tree that grows best first, and whose chances change when a draft model scores some of its nodes."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.methods.recycle.forecast import Cursor, Forecast
from jspec.methods.recycle.staged_mixture import GUESSES, Children, guessed_children
from jspec.parallel.mesh import Tree

SURE = 0.5  # a token that the table gives this chance would have been drafted without the model


class Nodes(NamedTuple):
    """A node is child number `ranks` of its parent. Its value is the chance that it is accepted, or 0 if it is empty."""

    tokens: Int[Array, "rows nodes"]
    parents: Int[Array, "rows nodes"]
    ranks: Int[Array, "rows nodes"]
    depths: Int[Array, "rows nodes"]
    paths: Int[Array, "rows nodes depth"]
    ancestors: Bool[Array, "rows nodes capacity"]  # itself included
    values: Float[Array, "rows nodes"]
    cursor: Cursor
    children: Children


class StagedTree(struct.PyTreeNode):
    """Row r has `sizes[r]` nodes, the root first. A child's value is below its parent's, so the best form a tree."""

    nodes: Nodes
    sizes: Int[Array, " rows"]
    taken: Bool[Array, "rows capacity children"]  # the children that have become nodes
    scored_in: Int[Array, "rows capacity"]  # the model's pass, from 1, or 0

    @classmethod
    def start(cls, context: Context, forecast: Forecast, cursor: Cursor, capacity: int, depth: int) -> Self:
        rows = len(context.lengths)
        zeros = jnp.zeros((rows, 1), jnp.int32)
        paths = jnp.full((rows, 1, depth), -1)
        root = Nodes(
            tokens=context.root[:, None],
            parents=zeros,
            ranks=zeros,
            depths=zeros,
            paths=paths,
            ancestors=jnp.broadcast_to(jnp.arange(capacity) == 0, (rows, 1, capacity)),
            values=jnp.ones((rows, 1)),
            cursor=cursor,
            children=guessed_children(context, forecast.expect(cursor, GUESSES), zeros),
        )

        def with_room(x: Array) -> Array:
            return jnp.pad(x, [(0, 0), (0, capacity - 1)] + [(0, 0)] * (x.ndim - 2))

        nodes = jax.tree.map(with_room, root)
        taken = jnp.zeros(nodes.children.tokens.shape, bool)
        return cls(nodes, jnp.ones(rows, jnp.int32), taken, jnp.zeros((rows, capacity), jnp.int32))

    @property
    def capacity(self) -> int:
        return self.scored_in.shape[1]

    @property
    def depth(self) -> int:
        return self.nodes.paths.shape[2]

    def grown(self, context: Context, forecast: Forecast, floors: Float[Array, " rows"], stride: int) -> Self:
        """Makes a node of every child whose value reaches its row's floor, the best first and `stride` at a time."""

        def has_more(tree: Self) -> Array:
            return ((tree._child_values().max(1) >= floors) & (tree.sizes < tree.capacity)).any()

        return lax.while_loop(has_more, lambda tree: tree._with_best(context, forecast, floors, stride), self)

    def best_unscored(self, count: int) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
        """The values and the numbers of the nodes that the model could score next. Parents come first."""
        can_score = (self.scored_in == 0) & (self.nodes.depths < self.depth)
        values, numbers = lax.top_k(jnp.where(can_score, self.nodes.values, 0), count)
        return values, numbers

    def rescored(
        self, numbers: Int[Array, "rows count"], wanted: Bool[Array, "rows count"], children: Children, in_pass: Array
    ) -> Self:
        """Gives the `wanted` nodes new children, among which the table's guesses keep their ranks."""
        numbers = jnp.where(wanted, numbers, self.capacity)
        nodes = self.nodes._replace(children=_put(self.nodes.children, numbers, children))
        chances = nodes.children.chances[_row_numbers(numbers), nodes.parents, nodes.ranks].at[:, 0].set(1)
        values = jnp.where(nodes.ancestors, chances[:, None], 1).prod(-1)
        nodes = nodes._replace(values=jnp.where(nodes.ancestors[..., 0], values, 0))
        return self.replace(nodes=nodes, scored_in=_put(self.scored_in, numbers, in_pass))

    def likeliest_scored(self) -> Int[Array, " rows"]:
        """The scored node at which the accepted path most likely leaves those that are scored, counting its length."""
        worth = jnp.where(self.nodes.ancestors, self.nodes.values[:, None], 0).sum(-1)
        return jnp.where(self.scored_in > 0, worth, 0).argmax(1)

    def draft(self, size: int, passes: Int[Array, ""]) -> Draft:
        """The best of the nodes and of their other children."""
        nodes = self.nodes
        width = self.taken.shape[2]
        values, places = lax.top_k(jnp.concatenate([nodes.values, self._child_values()], axis=1), size)
        values = values[:, 1:]
        kept = places[:, 1:]
        row = _row_numbers(kept)
        is_node = kept < self.capacity
        number = kept.clip(max=self.capacity - 1)
        parents = jnp.where(is_node, nodes.parents[row, number], (kept - self.capacity) // width)
        ranks = jnp.where(is_node, nodes.ranks[row, number], (kept - self.capacity) % width)
        chosen = jax.tree.map(lambda x: x[row, parents, ranks], nodes.children)

        draft = Draft.tree(
            nodes.tokens[:, 0],
            chosen.tokens,
            (parents[..., None] == places[:, None]).argmax(-1),
            depth=self.depth,
            valid=values > 0,
            confidences=chosen.confidences,
        )
        steps = 1 + jnp.where(chosen.guessed >= SURE, 0, self.scored_in[row, parents])
        return draft.replace(steps=jnp.pad(steps, ((0, 0), (1, 0))).at[:, 0].set(1 + passes))

    def _child_values(self) -> Float[Array, "rows capacity*children"]:
        """Of the children that could still become nodes, and 0 for the others."""
        is_open = ~self.taken & (self.nodes.depths < self.depth)[..., None]
        return lax.collapse(jnp.where(is_open, self.nodes.values[..., None] * self.nodes.children.chances, 0), 1)

    def _with_best(self, context: Context, forecast: Forecast, floors: Float[Array, " rows"], count: int) -> Self:
        old = self.nodes
        values, places = lax.top_k(self._child_values(), count)
        parents, ranks = jnp.divmod(places, self.taken.shape[2])
        row = _row_numbers(parents)
        numbers = self.sizes[:, None] + jnp.arange(count)
        wanted = (values >= floors[:, None]) & (numbers < self.capacity)

        tokens = old.children.tokens[row, parents, ranks]
        depths = old.depths[row, parents] + 1
        cursor = forecast.advance(old.cursor, parents, tokens)
        new = Nodes(
            tokens=tokens,
            parents=parents,
            ranks=ranks,
            depths=depths,
            paths=jnp.where(jnp.arange(self.depth) == depths[..., None] - 1, tokens[..., None], old.paths[row, parents]),
            ancestors=old.ancestors[row, parents] | (jnp.arange(self.capacity) == numbers[..., None]),
            values=values,
            cursor=cursor,
            children=guessed_children(context, forecast.expect(cursor, GUESSES), depths),
        )
        return self.replace(
            nodes=_put(old, jnp.where(wanted, numbers, self.capacity), new),
            sizes=self.sizes + wanted.sum(1),
            taken=self.taken.at[row, jnp.where(wanted, parents, self.capacity), ranks].set(True, mode="drop"),
        )


def take(by_node: Tree, numbers: Int[Array, "rows count"]) -> Tree:
    """These nodes' part of each array."""
    return jax.tree.map(lambda x: x[_row_numbers(numbers), numbers], by_node)


def _put(by_node: Tree, numbers: Int[Array, "rows count"], new: Tree) -> Tree:
    """A number beyond the capacity writes nothing."""
    return jax.tree.map(lambda old, x: old.at[_row_numbers(numbers), numbers].set(x, mode="drop"), by_node, new)


def _row_numbers(by_row: Array) -> Int[Array, "rows 1"]:
    return jnp.arange(len(by_row))[:, None]
