"""The draft model's passes over a staged tree. Their keys and values stay in a scratch area until the round's end."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.needs import GREEDY
from jspec.methods.recycle.staged_mixture import GUESSES, SHORTLIST, Scores
from jspec.methods.recycle.staged_tree import Nodes, StagedTree, take
from jspec.methods.vanilla import fit_vocabulary
from jspec.models.block import Block
from jspec.models.model_cache import ModelCache, ModelEntries
from jspec.models.packing import Packing
from jspec.models.transformer import Transformer
from pallas_kernels.likeliest import likeliest

EMPTY = -1


class Scratch(NamedTuple):
    """Each slot holds a node, or a committed token that the cache lacks, which counts as part of the root."""

    entries: ModelEntries
    owners: Int[Array, "rows slots"]  # a node's number, or EMPTY
    positions: Int[Array, "rows slots"]
    used: Int[Array, ""]  # slots, by the row that has used the most

    @classmethod
    def empty(cls, cache: ModelCache, slots: int) -> Self:
        shape = len(cache.length), slots
        return cls(cache.scratch(slots), jnp.full(shape, EMPTY), jnp.zeros(shape, jnp.int32), jnp.int32(0))

    def has_room(self, width: int) -> Bool[Array, ""]:
        return self.used + width <= self.owners.shape[1]

    def seen_from(self, ancestors: Bool[Array, "rows nodes capacity"]) -> Bool[Array, "rows nodes slots"]:
        """The slots that lie on each node's path."""
        owners = self.owners[:, None]
        return (owners != EMPTY) & jnp.take_along_axis(ancestors, owners, axis=2, mode="clip")

    def commit(self, cache: ModelCache, ancestors: Bool[Array, "rows 1 capacity"], most: int) -> ModelCache:
        """Appends the path of one node, which has at most `most` slots."""
        on_path = self.seen_from(ancestors)[:, 0]
        slots = (on_path.cumsum(1)[:, None] <= jnp.arange(most)[:, None]).sum(-1)
        return cache.append(self.entries, on_path.sum(1), slots.clip(max=on_path.shape[1] - 1))


def run_pass(
    model: Transformer,
    cache: ModelCache,
    scratch: Scratch,
    context: Context,
    tree: StagedTree,
    numbers: Int[Array, "rows breadth"],
    counts: Int[Array, " rows"],
    unread: Int[Array, " rows"],
    width: int,
) -> tuple[Scratch, Float[Array, "rows breadth hidden"]]:
    """Each row reads its `unread` tokens before the root, and then the first `counts` of these nodes."""
    rows, breadth = numbers.shape
    place = jnp.arange(width)
    is_text = place < unread[:, None]
    filled = unread + counts
    in_order = jnp.take_along_axis(numbers, place - unread[:, None], axis=1, mode="clip")
    owners = jnp.where(is_text, 0, in_order)
    nodes = take(tree.nodes, owners)
    tokens = jnp.where(is_text, context.read(cache.length, width), nodes.tokens)
    positions = jnp.where(is_text, cache.length[:, None] + place, context.lengths[:, None] - 1 + nodes.depths)

    owners = jnp.where(place < filled[:, None], owners, EMPTY)
    scratch = scratch._replace(
        owners=lax.dynamic_update_slice_in_dim(scratch.owners, owners, scratch.used, axis=1),
        positions=lax.dynamic_update_slice_in_dim(scratch.positions, positions, scratch.used, axis=1),
    )
    mask = scratch.seen_from(nodes.ancestors) & (scratch.positions[:, None] <= positions[..., None])
    packing = _packing(filled, width)
    block = Block(positions, mask, scratch.positions, packing, scratch.used)
    out = model(packing.pack(tokens), block, cache, scratch=scratch.entries)

    node_places = (unread[:, None] + jnp.arange(breadth)).clip(max=width - 1)
    hidden = packing.unpack(out.hidden)[jnp.arange(rows)[:, None], node_places]
    return scratch._replace(entries=out.entries, used=scratch.used + filled.max()), hidden


def score(
    model: Transformer,
    context: Context,
    nodes: Nodes,
    hidden: Float[Array, "rows breadth hidden"],
    counts: Int[Array, " rows"],
    vocab: int,
) -> Scores:
    """Sweeps the vocabulary once for each live node. The temperature and the filters are left to the short lists."""
    packing = _packing(counts, hidden.shape[1])
    live = packing.end if context.backend.skips_dead_tokens else None
    logits = fit_vocabulary(model.logits(packing.pack(hidden), live), vocab)
    guesses = packing.flatten(nodes.children.tokens[..., :GUESSES])
    owners = context.replace(early_stop=None, target_cache=None).map_rows(packing.for_runs)

    def scores_with(penalties: bool) -> Scores:
        settings = owners.replace(needs=GREEDY._replace(penalties=penalties))
        processed = lax.collapse(settings.process(logits, packing.pack(nodes.paths)), 0, 2)
        best = likeliest(processed, SHORTLIST, live, backend=context.backend)
        listed = jnp.concatenate([jnp.take_along_axis(processed, guesses, axis=1, mode="clip"), best.logits], axis=1)
        return Scores(best.ids, jnp.exp(listed - best.log_total[:, None]))

    # The branch holds the sweep, so that the logits need not be copied out of it.
    penalised = context.sampling.penalised
    scores = context.if_any(context.needs.penalties, penalised, lambda: scores_with(True), lambda: scores_with(False))
    return jax.tree.map(packing.by_mask, scores)


def _packing(counts: Int[Array, " rows"], width: int) -> Packing:
    rows = len(counts)
    if rows == 1:
        return Packing.regular(rows, width, counts)
    return Packing.ragged(counts, width, rows, rows * width)
