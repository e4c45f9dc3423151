"""`recycle+` a draft model: the table drafts for the model, as both draft for the target.

A pass of a small model over several nodes takes little longer than over one. So each pass scores the best open nodes
together with what the table guesses below them, and gains a level for each guess that the model agrees with.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.control import when
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter, check_sizing
from jspec.methods.recycle.drafter import Recycle
from jspec.methods.recycle.forecast import Forecast
from jspec.methods.recycle.pair import Pair, PairMemory
from jspec.methods.recycle.pair_merged import Merged
from jspec.methods.recycle.passages import PASSAGE
from jspec.methods.recycle.staged_mixture import mixed_children
from jspec.methods.recycle.staged_passes import Scratch, run_pass, score
from jspec.methods.recycle.staged_tree import StagedTree, take
from jspec.methods.vanilla import Vanilla, VanillaMemory
from jspec.models.cache import with_length
from jspec.models.model_cache import ModelCache
from jspec.models.transformer import Transformer

MOST_PASSES = 7
CHEAP_PLACES = 12  # over all rows: a pass of so many takes little longer than reading the weights
LEAST_NODES = 8
ALL_NODES = 128  # over all rows, as a round also spends some time on the nodes that it does not verify
UNSCHEDULED_PRICE = 0.3  # of a pass, in tokens
LEAST_VALUE = 0.02
NODE_PRICE = 1.0  # as a multiple of its share of a full pass
GAIN = 1.0  # the tokens that a pass gains, for each time that the table's best guess would have been wrong


class Shape(NamedTuple):
    """The fixed sizes of a search, for each row."""

    nodes: int  # of the draft
    depth: int
    breadth: int  # the nodes that a pass can score

    @property
    def width(self) -> int:
        """The places in a pass. The first has committed tokens to read as well."""
        return self.breadth + 4

    @property
    def most_unread(self) -> int:
        """Any more committed tokens are read in passes of their own."""
        return self.width - max(1, self.breadth // 2)

    @property
    def slots(self) -> int:
        return self.width + 4 * self.breadth + 2

    @property
    def capacity(self) -> int:
        """Many a guess is refuted, and stays in the tree."""
        return self.nodes + 4 * self.breadth

    @property
    def stride(self) -> int:
        return min(4, self.breadth)


class Search(NamedTuple):
    tree: StagedTree
    cache: ModelCache
    scratch: Scratch
    passes: Int[Array, ""]
    going: Bool[Array, " rows"]  # a row that has stopped never goes on, so only a first pass has text to read
    saw_nan: Bool[Array, " rows"]


class Staged(Pair):
    inner: Vanilla
    tree_nodes: int | None = struct.field(default=None, kw_only=True, pytree_node=False)
    tree_width: int | None = struct.field(default=None, kw_only=True, pytree_node=False)

    @property
    def nodes(self) -> int:
        return self.tree_nodes or max(self.draft_tokens + 1, LEAST_NODES)

    @property
    def draft_steps(self) -> int:
        """The table, and then each pass of the model."""
        return 1 + min(MOST_PASSES, self.draft_tokens)

    def resized(self, **sizing: Any) -> Self:
        sizing = check_sizing(**sizing)
        if sizing.get("tree_nodes") == "static":
            raise ValueError("tree_nodes='static' fixes a tree's shape, and recycle+ grows its own: give a number")
        resized = self.replace(**sizing)
        depth = min(resized.draft_tokens, resized.nodes - 1)
        return resized.replace(draft_tokens=depth, inner=self.inner.resized(draft_tokens=depth))

    def with_headroom(self) -> Self:
        return self.resized(draft_tokens=PASSAGE)

    def propose(
        self, target: Transformer, memory: PairMemory, context: Context, depth: Int[Array, ""]
    ) -> tuple[Draft, PairMemory]:
        rows = len(context.lengths)
        shape = self._shape(target, rows, is_scheduled=context.early_stop is not None)
        most_passes = self.draft_steps - 1 if context.early_stop is None else depth - 1
        assert context.salts is not None
        forecast, cursor = Forecast.at_root(context.shared, context.salts, context)

        def step(search: Search) -> Search:
            price = _price_of_pass(context, search.passes)
            floors = jnp.maximum(NODE_PRICE * price / shape.breadth, LEAST_VALUE)
            tree = search.tree.grown(context, forecast, floors, shape.stride)

            values, numbers = tree.best_unscored(shape.breadth)
            wanted = values >= floors[:, None]
            doubts = 1 - take(tree.nodes.children.chances, numbers).max(-1)
            gain = GAIN * jnp.where(wanted, values * doubts, 0).sum(1)
            can_pass = (search.passes < most_passes) & search.scratch.has_room(shape.width)
            going = search.going & can_pass & wanted[:, 0] & (gain >= price)

            def scored(search: Search) -> Search:
                return self._scored(target, context, shape, search, numbers, wanted.sum(1) * going)

            return when(going.any(), scored, search._replace(tree=tree, going=going))

        cache = memory.inner.cache
        search = Search(
            tree=StagedTree.start(context, forecast, cursor, shape.capacity, shape.depth),
            cache=with_length(cache, jnp.minimum(cache.length, context.lengths - 1)),
            scratch=Scratch.empty(cache, shape.slots),
            passes=jnp.int32(0),
            going=jnp.ones(rows, bool),
            saw_nan=jnp.zeros(rows, bool),
        )
        search = lax.while_loop(lambda search: search.going.any(), step, search)

        draft = search.tree.draft(shape.nodes, search.passes)
        assert draft.confidences is not None
        draft = draft.replace(confidences=jnp.where(search.saw_nan[:, None], jnp.nan, draft.confidences))
        return draft, memory._replace(inner=self._kept(search, shape))

    def _shape(self, target: Transformer, rows: int, is_scheduled: bool) -> Shape:
        nodes = self.nodes
        # A pipeline drafts for a group of its rows at a time, and all drafts must have one size.
        if is_scheduled and self.tree_nodes is None and target.placement.size("pipeline") == 1:
            nodes = min(nodes, max(LEAST_NODES, 1 + ALL_NODES // rows))
        breadth = self.tree_width or max(2, CHEAP_PLACES // rows)
        return Shape(nodes, depth=min(self.draft_tokens, nodes - 1), breadth=breadth)

    def _scored(
        self,
        target: Transformer,
        context: Context,
        shape: Shape,
        search: Search,
        numbers: Int[Array, "rows breadth"],
        counts: Int[Array, " rows"],
    ) -> Search:
        """One pass of the model, over the first `counts` of these nodes or as many as fit."""
        model = self.inner.model
        has_text = (search.passes == 0) & (counts > 0)
        cache = self.inner.read_up_to(search.cache, context, has_text, shape.most_unread)
        unread = jnp.where(has_text, context.lengths - 1 - cache.length, 0)
        counts = jnp.minimum(counts, shape.width - unread)
        tree = search.tree
        scratch, hidden = run_pass(model, cache, search.scratch, context, tree, numbers, counts, unread, shape.width)

        nodes = take(tree.nodes, numbers)
        scores = score(model, context, nodes, hidden, counts, target.config.vocab)
        is_scored = jnp.arange(shape.breadth) < counts[:, None]
        saw_nan = search.saw_nan | (is_scored & jnp.isnan(scores.probabilities).any(-1)).any(1)
        children = mixed_children(context, nodes.children, scores, nodes.depths)
        passes = search.passes + 1
        return Search(tree.rescored(numbers, is_scored, children, passes), cache, scratch, passes, search.going, saw_nan)

    def _kept(self, search: Search, shape: Shape) -> VanillaMemory:
        """Caches the likeliest path. What is accepted beside it goes into the next round's first pass."""
        last = take(search.tree.nodes, search.tree.likeliest_scored()[:, None])
        cache = search.scratch.commit(search.cache, last.ancestors, min(shape.slots, shape.most_unread + shape.depth))
        ahead = jnp.pad(last.paths[:, 0], ((0, 0), (0, self.draft_tokens - shape.depth)), constant_values=-1)
        return VanillaMemory(cache, ahead)


def with_recycle(inner: Drafter, target: Transformer) -> Pair:
    """What `recycle+` makes of a drafter."""
    if jax.eval_shape(lambda: inner.start_shared(target)) is not None:
        name = type(inner).__name__
        raise ValueError(f"{name} keeps a shared state, as recycle does, and there is room for one: leave out recycle+")
    # A GPU would wait for the host at each turn of the search, and a recurrent state could not forget a node.
    if type(inner) is Vanilla and inner.keeps_drafts and target.placement.branching:
        return Staged(inner, Recycle(), draft_tokens=inner.draft_tokens)
    return Merged.around(inner, Recycle())


def _price_of_pass(context: Context, passes: Int[Array, ""]) -> Float[Array, " rows"]:
    """The tokens that a row must expect of one more pass, for it to be worth its time."""
    early_stop = context.early_stop
    if early_stop is None:
        return jnp.full(len(context.lengths), UNSCHEDULED_PRICE)
    return early_stop.floors * early_stop.steps.at[passes].get(mode="clip")
