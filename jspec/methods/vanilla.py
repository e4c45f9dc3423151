"""Speculative decoding as first published (Leviathan et al., 2023; Chen et al., 2023): a smaller model drafts."""

from collections.abc import Collection
from functools import partial
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import lax, nn
from jaxtyping import Array, Bool, Float, Int
from optax import softmax_cross_entropy

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.keys import Raw
from jspec.checkpoints.layout import as_drafter
from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import CATCH_UP_WIDTH, SCHEDULED_DEPTH, Chunk
from jspec.methods.loading import DrafterSource
from jspec.methods.method import Method
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Rows, Sums
from jspec.methods.shared.frontier import Frontier, Guess
from jspec.methods.shared.growth import GrowingDrafter, last_or
from jspec.methods.shared.student import Student, pruned
from jspec.methods.shared.vocabulary import chunked
from jspec.models.block import Block
from jspec.models.cache import with_length
from jspec.models.model_cache import ModelCache, ModelEntries
from jspec.models.packing import Packing
from jspec.models.transformer import Transformer


class VanillaMemory(NamedTuple):
    """From a proposal until its outcome is observed, the cache also holds the tokens that lie `ahead` of the root."""

    cache: ModelCache
    ahead: Int[Array, "rows draft_tokens"]


class Vanilla(GrowingDrafter):
    model: Transformer
    draft_tokens: int = struct.field(default=4, kw_only=True, pytree_node=False)

    default_width: ClassVar[int] = 4  # each level is a pass of a whole model

    @property
    def resumes(self) -> bool:
        return not self.model.config.recurrent

    @property
    def keeps_drafts(self) -> bool:
        """Whatever is accepted of a chain is then cached already. A recurrent state could not forget the rest."""
        return self.tree_nodes is None and not self.model.config.recurrent

    def with_headroom(self) -> Self:
        return self if self.tree_nodes == "static" else self.resized(draft_tokens=SCHEDULED_DEPTH)

    def start(self, target: Transformer, rows: int, slots: int) -> VanillaMemory:
        return VanillaMemory(self.model.empty_cache(rows, slots), jnp.zeros((rows, self.draft_tokens), jnp.int32))

    def observe(self, target: Transformer, memory: VanillaMemory, chunk: Chunk) -> VanillaMemory:
        if chunk.prefill:
            return memory._replace(cache=self._read(memory.cache, chunk.tokens, chunk.count)[0])
        # It only forgets what was rejected: the next proposal reads what is new in the same pass as its root.
        drafted = chunk.tokens[:, 1 : 1 + self.draft_tokens]
        agreed = jnp.cumprod(drafted == memory.ahead[:, : drafted.shape[1]], axis=1).sum(1)
        length = jnp.minimum(memory.cache.length, chunk.start + jnp.minimum(chunk.count, 1 + agreed))
        return memory._replace(cache=with_length(memory.cache, length))

    def propose(
        self, target: Transformer, memory: VanillaMemory, context: Context, depth: Int[Array, ""]
    ) -> tuple[Draft, VanillaMemory]:
        cache, hidden = self._catch_up(memory.cache, context)

        def guess(hidden: Array) -> Guess:
            return Guess(fit_vocabulary(self.model.logits(hidden), target.config.vocab))

        def expand(scratch: ModelEntries, frontier: Frontier) -> tuple[Guess, ModelEntries]:
            out = self.model(frontier.tokens, frontier.block(context.lengths - 1), cache, scratch=scratch)
            return guess(out.hidden), out.entries

        draft, scratch = self.grow(context, depth, guess(hidden), expand, cache.scratch(self.expanded))
        if self.expanded and self.keeps_drafts:
            return draft, VanillaMemory(cache.append(scratch, draft.valid[:, 2:].sum(1)), draft.tokens[:, 1:])
        return draft, memory._replace(cache=cache)

    def read_up_to(self, cache: ModelCache, context: Context, rows: Bool[Array, " rows"], spare: int) -> ModelCache:
        """Reads on until these rows have at most `spare` tokens left before their roots."""

        def unread(cache: ModelCache) -> Int[Array, " rows"]:
            return jnp.where(rows, context.lengths - 1 - cache.length, 0)

        def read(cache: ModelCache) -> ModelCache:
            count = jnp.minimum(unread(cache), CATCH_UP_WIDTH)
            return self._read(cache, context.read(cache.length, CATCH_UP_WIDTH), count)[0]

        return lax.while_loop(lambda cache: (unread(cache) > spare).any(), read, cache)

    def _read(
        self, cache: ModelCache, tokens: Array, count: Array
    ) -> tuple[ModelCache, Float[Array, "rows tokens width"]]:
        rows, width = tokens.shape
        if self.model.placement.branching or rows == 1:
            packing = Packing.regular(rows, width, count)
        else:  # without branches it always reads as many tokens as it might have to, and most places are empty
            packing = Packing.ragged(count, width, rows, rows * width)
        out = self.model(packing.pack(tokens), Block.causal(cache.length, width, packing), cache)
        return cache.append(out.entries, count), packing.unpack(out.hidden)

    def _catch_up(self, cache: ModelCache, context: Context) -> tuple[ModelCache, Float[Array, "rows 1 width"]]:
        """Reads up to the root, which after a draft of its own takes one pass."""
        width = 2 if self.keeps_drafts and context.branching else self.draft_tokens + 1

        def behind(tokens: int, carry: tuple[ModelCache, Array]) -> Array:
            return (context.lengths - carry[0].length > tokens).any()

        def read(width: int, carry: tuple[ModelCache, Array]) -> tuple[ModelCache, Array]:
            cache, last = carry
            count = jnp.minimum(context.lengths - cache.length, width)
            cache, hidden = self._read(cache, context.read(cache.length, width), count)
            return cache, last_or(hidden, count, last)

        nothing = jnp.zeros((len(cache.length), 1, self.model.config.layer.width), jnp.float32)
        carry = with_length(cache, jnp.minimum(cache.length, context.lengths - 1)), nothing
        if not context.branching:  # a scheduler then lets it fall only so far behind
            return read(width if context.early_stop is None else max(width, CATCH_UP_WIDTH), carry)
        if context.early_stop is not None:  # it may have sat out many rounds
            carry = lax.while_loop(partial(behind, 3 * width), partial(read, CATCH_UP_WIDTH), carry)
        return lax.while_loop(partial(behind, 0), partial(read, width), carry)


def fit_vocabulary(logits: Float[Array, "rows nodes own"], vocab: int) -> Float[Array, "rows nodes vocab"]:
    """Models that share a tokenizer may still pad their tables to different sizes."""
    missing = max(0, vocab - logits.shape[-1])
    return jnp.pad(logits[..., :vocab], ((0, 0), (0, 0), (0, missing)), constant_values=-jnp.inf)


class VanillaMethod(Method):
    """Distillation: a smaller model learns the target's next-token distribution on the target's own text."""

    name, drafter, keeps_config = "vanilla", Vanilla, True

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        return True

    def outline(self, raw: Raw, names: Collection[str], target: Transformer) -> Vanilla:
        return Vanilla(as_drafter(Transformer(transformer_config(raw), target.dtype, target.placement)))

    def student(self, recipe: Recipe, base: Checkpoint, target: Transformer, rows: Rows, temperature: float) -> Student:
        layers: int | None = recipe.layers or max(1, target.config.num_layers // 4)
        if recipe.init:
            recipe.refuse_shape()
            source = DrafterSource(recipe.init)
            if source.checkpoint is None or source.lookup or source.method(target).drafter is not Vanilla:
                raise recipe.wrong_init()
            base, layers = source.checkpoint, None
        return pruned(base, target, layers)._replace(draft_tokens=recipe.depth)

    def loss(self, student: Transformer, target: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
        vocab = min(student.config.vocab, target.config.vocab)  # they may pad their tables differently

        def losses(own: Array, theirs: Array) -> Array:
            return softmax_cross_entropy(student.logits(own)[:, :vocab], nn.softmax(target.logits(theirs)[:, :vocab]))

        hidden, weights = student(batch.rows.tokens, batch.rows.block()).hidden, anchors.valid[:, 0]
        each = chunked(losses, vocab, anchors.take(hidden, 0), anchors.take(batch.hidden, 0))
        return {"loss": (weights * each).sum(), "weight": weights.sum()}
