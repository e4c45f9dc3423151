"""The one tree builder: EAGLE-2's expand and rerank (Li et al., 2024, section 4).

A node's value is the log-probability of its path. Each level expands its `width` best nodes with their `width` best
tokens, and the best of all those nodes are kept. With `width >= nodes - 1` that is exactly best-first search.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.methods.shared.frontier import Expand, Frontier, Guess
from pallas_kernels.likeliest import likeliest

# EAGLE-1's fixed tree. A node is written as the ranks along its path.
STATIC_TREE = (
    *("0", "1", "2", "3"),
    *("00", "01", "02", "10", "11", "20", "21", "30"),
    *("000", "001", "002", "010", "011", "020", "021", "100"),
    *("0000", "0001", "0002"),
    *("00000", "00001"),
)
STATIC_WIDTH = 4


class NodePool(NamedTuple):
    """Every candidate, in the order of creation: by level, by its parent's place in the frontier, then by rank."""

    tokens: Int[Array, "rows levels candidates"]
    values: Float[Array, "rows levels candidates"]
    parents: Int[Array, "rows levels candidates"]  # flat places in the pool; -1 is the root


class Beam(NamedTuple):
    frontier: Frontier
    places: Int[Array, "rows width"]  # in the pool
    values: Float[Array, "rows width"]
    paths: Int[Array, "rows width levels"]


def grow_tree(
    context: Context,
    first: Guess,
    expand: Expand,
    carry: Any,
    *,
    levels: int,
    depth: Int[Array, ""],
    width: int,
    nodes: int,
    template: tuple[str, ...] | None = None,
) -> tuple[Draft, Any]:
    """Grows `depth` of at most `levels` levels. A `template` fixes which nodes are expanded and kept."""
    rows, candidates = len(context.lengths), width * width
    fixed = None if template is None else _template_places(template, levels, width)

    def extend(guess: Guess, beam: Beam, pool: NodePool) -> tuple[Beam, NodePool]:
        level = beam.frontier.depth
        paths = beam.paths if guess.logits.shape[1] == width else None
        log_q, tokens = best_children(context, context.process(guess.logits, paths), level[None], width)
        values = (beam.values[..., None] + log_q).reshape(rows, candidates)
        tokens = jnp.broadcast_to(tokens, (rows, width, width)).reshape(rows, candidates)
        new = NodePool(tokens, values, jnp.repeat(beam.places, width, axis=1))
        pool = jax.tree.map(lambda old, x: old.at[:, level].set(x), pool, new)

        best = lax.top_k(values, width)[1] if fixed is None else jnp.broadcast_to(fixed[0][level], (rows, width))
        parents, tokens = best // width, _take(tokens, best)
        own = jnp.arange((levels - 1) * width) == level * width + jnp.arange(width)[:, None]
        frontier = Frontier(level + 1, tokens, parents, _take(beam.frontier.ancestors, parents) | own)
        paths = _take(beam.paths, parents).at[:, :, level].set(tokens)
        return Beam(frontier, level * candidates + best, _take(values, best), paths), pool

    def worth_growing(state: tuple[Beam, NodePool, Any]) -> Array:
        depth_now, stop = state[0].frontier.depth, context.early_stop
        if stop is None or not context.branching:
            return depth_now < depth
        return (depth_now < depth) & stop.goes_on(stop.chances(jnp.exp(state[0].values.max(1))), depth_now).any()

    def step(state: tuple[Beam, NodePool, Any]) -> tuple[Beam, NodePool, Any]:
        guess, carry = expand(state[2], state[0].frontier)
        return (*extend(guess, *state[:2]), carry)

    # The root is a frontier whose other places are empty.
    zeros, shape = jnp.zeros((rows, width), jnp.int32), (rows, levels, candidates)
    root = Frontier(jnp.int32(0), zeros, zeros, jnp.zeros((rows, width, (levels - 1) * width), bool))
    beam = Beam(root, zeros - 1, jnp.full((rows, width), -jnp.inf).at[:, 0].set(0), jnp.full((rows, width, levels), -1))
    pool = NodePool(jnp.zeros(shape, jnp.int32), jnp.full(shape, -jnp.inf, jnp.float32), jnp.zeros(shape, jnp.int32))
    beam, pool = extend(first, beam, pool)
    if levels > 1:
        beam, pool, carry = lax.while_loop(worth_growing, step, (beam, pool, carry))
    return _rerank(context.root, pool, nodes, None if fixed is None else fixed[1]), carry


def best_children(
    context: Context, logits: Float[Array, "rows nodes vocab"], depths: Array, count: int
) -> tuple[Float[Array, "rows nodes count"], Int[Array, "rows nodes count"]]:
    """When sampling, children are ranked under the noise that the target will use, which raises their chances."""
    logits = context.if_any(
        context.needs.sampling,
        context.sampling.sampled,
        lambda: logits + context.noise(depths, logits.shape[-1]),
        lambda: logits,
    )
    best = likeliest(lax.collapse(logits, 0, 2), count, backend=context.backend)
    shape = (*logits.shape[:2], count)
    return jnp.minimum(best.logits - best.log_total[:, None], 0).reshape(shape), best.ids.reshape(shape)


def _rerank(root: Int[Array, " rows"], pool: NodePool, nodes: int, fixed: Array | None) -> Draft:
    """No child outscores its parent and ties go to the earlier place, so the best nodes form a tree."""
    rows, levels, _ = pool.values.shape
    tokens, values, parents = (x.reshape(rows, -1) for x in pool)
    kept = jnp.sort(lax.top_k(values, nodes - 1)[1]) if fixed is None else jnp.broadcast_to(fixed, (rows, nodes - 1))
    tokens, values, parents = (_take(x, kept) for x in (tokens, values, parents))
    parents = jnp.where(parents[..., None] == kept[:, None], jnp.arange(1, nodes), 0).max(-1)
    valid = values != -jnp.inf
    confidences = jnp.where(valid, jnp.exp(values - _take(jnp.pad(values, ((0, 0), (1, 0))), parents)), 0)
    return Draft.tree(root, tokens, parents, depth=levels, valid=valid, confidences=confidences)


def _template_places(template: tuple[str, ...], levels: int, width: int) -> tuple[Array, Array]:
    """Which candidates each level expands, and the places in the pool of the nodes to keep."""
    template = tuple(node for node in template if len(node) <= levels)
    expanded = [sorted({node[:-1] for node in template if len(node) == level + 1}) for level in range(levels + 1)]

    def candidate(node: str) -> int:
        return expanded[len(node) - 1].index(node[:-1]) * width + int(node[-1])

    frontiers = np.zeros((levels, width), np.int32)
    for level, inner in enumerate(expanded[1:]):
        frontiers[level, : len(inner)] = [candidate(node) for node in inner]
    return jnp.array(frontiers), jnp.array([(len(node) - 1) * width**2 + candidate(node) for node in template])


def _take(x: Array, places: Int[Array, "rows count"]) -> Array:
    return x[jnp.arange(len(x))[:, None], places]
