"""The log-probabilities of several endings of one text, which share the passes over that text.

The text goes into a cache. Its last token is then the root of a tree whose branches are the endings, and one pass
scores them all, as it would a draft.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.prefill import pass_over_chunks
from jspec.decoding.sampling import log_total
from jspec.decoding.scoring import ScoringRun, padded_rows
from jspec.models.block import Block
from jspec.models.model_cache import ModelCache
from jspec.models.transformer import Transformer
from jspec.models.weights import on_devices
from pallas_kernels.backend import round_up

FEWEST_NODES = 32  # of a tree, which holds the longest ending. Each doubling is a compilation
MOST_NODES = 256  # a pass of prefill holds as many on every accelerator
FEWEST_TREES = 16  # that a program has room for. It runs only those that are filled

Endings = Sequence[Sequence[int]]


class Branch(NamedTuple):
    """Where an ending lies."""

    tree: int
    nodes: range


class Trees(NamedTuple):
    """Node 0 of each is the text's last token. A node that no ending needs is a child of it."""

    tokens: Int[np.ndarray, "*rows trees nodes"]
    parents: Int[np.ndarray, "*rows trees nodes"]
    ancestors: Bool[np.ndarray, "*rows trees nodes nodes"]  # which include the node itself
    filled: Int[np.ndarray, "*rows"]  # how many of the trees are


class NodeScores(NamedTuple):
    logprobs: Float[Array, "*trees nodes"]  # of a node's token after its parent
    stop_logprobs: Float[Array, "*trees nodes"]  # of any of the stop tokens after a node


def ending_runs(
    model: Transformer,
    texts: Sequence[Sequence[int]],
    endings: Sequence[Endings],
    stop_tokens: Sequence[int],
    prefill_tokens: int | None,
) -> Iterator[ScoringRun]:
    """Yields the runs that give each text's `NodeScores`. An ending has fewer than `MOST_NODES` tokens."""
    nodes = tree_nodes(endings)
    for rows in padded_rows(model, [text[:-1] for text in texts], prefill_tokens):
        branches = [branches_of(endings[member], nodes) for member in rows.members]
        most_trees = max(own[-1].tree for own in branches) + 1
        trees = _empty_trees(len(rows.lengths), _bucket(most_trees, FEWEST_TREES), nodes)
        for row, member in enumerate(rows.members):
            trees.tokens[row, :, 0] = texts[member][-1]
            for ending, branch in zip(endings[member], branches[row], strict=True):
                _add_branch(trees, row, branch, ending)
        by_row = (rows.tokens, rows.lengths, trees)
        yield ScoringRun(_in_trees, rows.members, by_row, np.array(stop_tokens, np.int32), {"chunk": rows.chunk})


def tree_nodes(endings: Sequence[Endings]) -> int:
    """Returns the size of the trees for the endings of all these texts."""
    longest = max((len(ending) for own in endings for ending in own), default=0)
    return _bucket(longest + 1, FEWEST_NODES)


def branches_of(endings: Endings, nodes: int) -> list[Branch]:
    """Fills one tree after another, in order."""
    branches = []
    tree = 0
    first = 1
    for ending in endings:
        if first + len(ending) > nodes:
            tree += 1
            first = 1
        branches.append(Branch(tree, range(first, first + len(ending))))
        first += len(ending)
    return branches


def logprob_of(branch: Branch, scores: NodeScores) -> float:
    """Returns the log-probability of an ending's tokens and then a stop token."""
    last = branch.nodes[-1] if branch.nodes else 0
    of_tokens = np.asarray(scores.logprobs)[branch.tree, list(branch.nodes)].sum(dtype=np.float64)
    return float(of_tokens) + float(scores.stop_logprobs[branch.tree, last])


def _bucket(size: int, smallest: int) -> int:
    return max(smallest, 1 << (size - 1).bit_length())


def _empty_trees(rows: int, trees: int, nodes: int) -> Trees:
    ancestors = np.tile(np.eye(nodes, dtype=bool), (rows, trees, 1, 1))
    ancestors[..., 0] = True
    zeros = np.zeros((rows, trees, nodes), np.int32)
    return Trees(zeros, zeros.copy(), ancestors, np.zeros(rows, np.int32))


def _add_branch(trees: Trees, row: int, branch: Branch, ending: Sequence[int]) -> None:
    parent = 0
    for node, token in zip(branch.nodes, ending, strict=True):
        trees.tokens[row, branch.tree, node] = token
        trees.parents[row, branch.tree, node] = parent
        trees.ancestors[row, branch.tree, node] |= trees.ancestors[row, branch.tree, parent]
        parent = node
    trees.filled[row] = branch.tree + 1


@partial(jax.jit, static_argnames="chunk")
def _in_trees(
    model: Transformer, tokens: Array, lengths: Array, trees: Trees, stop_tokens: Array, chunk: int
) -> NodeScores:
    """One text on each shard. All shards take the same turns, as there are collectives."""

    def on_device(model: Transformer, tokens: Array, lengths: Array, trees: Trees, stop_tokens: Array) -> NodeScores:
        placement = model.placement

        def unread(cache: ModelCache) -> Array:
            return placement.over_rows((lengths - cache.length).sum()) > 0

        def read(cache: ModelCache) -> ModelCache:
            counts = jnp.minimum(lengths - cache.length, chunk)
            return pass_over_chunks(model, tokens, cache, counts, chunk).cache

        cache = lax.while_loop(unread, read, model.empty_cache(1, round_up(tokens.shape[1], chunk)))

        def unscored(carry: tuple[Array, NodeScores]) -> Array:
            tree, _ = carry
            return placement.over_rows((tree < trees.filled).sum()) > 0

        def score(carry: tuple[Array, NodeScores]) -> tuple[Array, NodeScores]:
            tree, found = carry
            own = (jnp.asarray(x)[0, tree] for x in (trees.tokens, trees.parents, trees.ancestors))
            new = _of_tree(model, cache, stop_tokens, *own)
            return tree + 1, jax.tree.map(lambda whole, part: whole.at[0, tree].set(part), found, new)

        zeros = jnp.zeros(trees.tokens.shape, jnp.float32)
        _, found = lax.while_loop(unscored, score, (jnp.int32(0), NodeScores(zeros, zeros)))
        return found

    by_row = model.placement.spec(("rows",))
    specs = (by_row, by_row, by_row, jax.P())
    return on_devices(on_device, (model,), specs, by_row)(tokens, lengths, trees, stop_tokens)


def _of_tree(
    model: Transformer, cache: ModelCache, stop_tokens: Array, tokens: Array, parents: Array, ancestors: Array
) -> NodeScores:
    depths = ancestors.sum(-1, dtype=jnp.int32) - 1
    block = Block.tree(cache.length[:, None] + depths, ancestors)
    logits = model.logits(model(tokens[None], block, cache).hidden[0])
    total = log_total(logits, model.placement.backend)
    return NodeScores(
        logprobs=logits[parents, tokens] - total[parents],
        stop_logprobs=jax.nn.logsumexp(logits[:, stop_tokens], axis=-1) - total,
    )
