"""Grows the likeliest tree from a forecast: a few levels that branch, and then the lookup's chain below the best node."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.methods.recycle.forecast import Cursor, Forecast

LEVELS = 6  # that branch. Each is a sequential step, and the chain below them is one more
LONG_CHAIN = 0.2  # the least chance of acceptance for which a node may exceed the size of the tree


class Candidates(NamedTuple):
    """Nodes that may be drafted. Each comes after its parent."""

    tokens: Int[Array, "rows candidates"]
    parents: Int[Array, "rows candidates"]  # places among the candidates; -1 is the root
    confidences: Float[Array, "rows candidates"]
    survivals: Float[Array, "rows candidates"]  # the product of the confidences on the path


class Tips(NamedTuple):
    """The best nodes of a level, in order, whose children make the next."""

    cursor: Cursor
    places: Int[Array, "rows width"]  # among the candidates
    survivals: Float[Array, "rows width"]
    paths: Int[Array, "rows width levels"]


def grow(
    forecast: Forecast, root: Cursor, context: Context, *, depth: int, width: int, children: int
) -> Candidates:
    """Each level finds `children` tokens for each of the `width` best nodes of the level before."""
    rows = len(context.lengths)
    levels = min(depth, LEVELS)
    row = jnp.arange(rows)[:, None]

    def next_level(tips: Tips, level: Int[Array, ""]) -> tuple[Tips, Candidates]:
        expected = forecast.expect(tips.cursor, children)
        tokens = expected.tokens.reshape(rows, -1)
        if context.needs.sampling:
            gumbels = context.noise_at(level, tokens).reshape(expected.tokens.shape)
            expected = expected.under_noise(gumbels, context.sampling.sampled)
        found = Candidates(
            tokens=tokens,
            parents=jnp.repeat(tips.places, children, axis=1),
            confidences=expected.chances.reshape(rows, -1),
            survivals=(tips.survivals[..., None] * expected.chances).reshape(rows, -1),
        )
        survivals, best = lax.top_k(found.survivals, width)
        parents = best // children
        cursor = forecast.advance(tips.cursor, parents, tokens[row, best])
        paths = jnp.where(jnp.arange(levels) == level, tokens[row, best][..., None], tips.paths[row, parents])
        return Tips(cursor, level * width * children + best, survivals, paths), found

    # The root is a level whose other places are empty.
    first = Tips(
        cursor=jax.tree.map(lambda array: jnp.repeat(array, width, axis=1), root),
        places=jnp.full((rows, width), -1),
        survivals=jnp.zeros((rows, width), jnp.float32).at[:, 0].set(1),
        paths=jnp.zeros((rows, width, levels), jnp.int32),
    )
    tips, by_level = lax.scan(next_level, first, jnp.arange(levels))
    branches = jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(rows, -1), by_level)
    if depth == levels:
        return branches
    chain = _chain_below(forecast, tips, depth - levels, first_place=branches.tokens.shape[1])
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), branches, chain)


def _chain_below(forecast: Forecast, tips: Tips, count: int, first_place: int) -> Candidates:
    tokens, confidences = forecast.excerpts.continuation(tips.cursor.matched[:, 0], tips.paths[:, 0], count)
    steps = jnp.arange(count)
    parents = jnp.where(steps == 0, tips.places[:, :1], first_place + steps - 1)
    return Candidates(tokens, parents, confidences, tips.survivals[:, :1] * jnp.cumprod(confidences, axis=1))


def best_tree(root: Int[Array, " rows"], candidates: Candidates, *, depth: int, nodes: int, tree_nodes: int) -> Draft:
    """The likeliest candidates, in order, in a draft of `nodes` places. Those beyond `tree_nodes` must be likely.

    No child is likelier than its parent and ties go to the earlier place, so they form a tree.
    """
    row = jnp.arange(len(root))[:, None]
    survivals, kept = lax.top_k(candidates.survivals, min(nodes - 1, candidates.tokens.shape[1]))
    numbers = 1 + jnp.arange(kept.shape[1])
    parents = jnp.where(candidates.parents[row, kept][..., None] == kept[:, None], numbers, 0).max(-1)
    valid = survivals > jnp.where(numbers < tree_nodes, 0, LONG_CHAIN)

    def padded(array: Array) -> Array:
        return jnp.pad(array, ((0, 0), (0, nodes - 1 - kept.shape[1])))

    return Draft.tree(
        root,
        padded(candidates.tokens[row, kept]),
        padded(parents),
        depth=depth,
        valid=padded(valid),
        confidences=padded(candidates.confidences[row, kept]),
    )
