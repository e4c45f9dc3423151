"""Speculative decoding as first published (Leviathan et al., 2023; Chen et al., 2023): a smaller model drafts."""

from collections.abc import Collection
from functools import partial
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import lax, nn
from jaxtyping import Array, Float, Int
from optax import softmax_cross_entropy

from jspec.checkpoints.config import Raw, transformer_config
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import as_drafter
from jspec.checkpoints.model import read_model, stored_config
from jspec.checkpoints.names import Tensors
from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import CATCH_UP_WIDTH, SCHEDULED_DEPTH, Chunk
from jspec.decoding.state import put
from jspec.methods.loading import DrafterSource
from jspec.methods.method import Method
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Rows, Sums
from jspec.methods.shared.frontier import Frontier, Guess
from jspec.methods.shared.growth import GrowingDrafter, last_or
from jspec.methods.shared.student import Student, pruned
from jspec.methods.shared.vocabulary import chunked
from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache
from jspec.models.transformer import Transformer


class Memory(NamedTuple):
    """`tokens` are what the cache was computed from. It is good for as long as they agree with the committed text."""

    cache: KVCache
    tokens: Int[Array, "rows slots"]

    def append(self, tokens: Array, entries: Entries, count: Int[Array, " rows"]) -> "Memory":
        step = jnp.arange(tokens.shape[1])
        written = put(self.tokens, self.cache.length[:, None] + step, tokens, step < count[:, None])
        return Memory(self.cache.append(entries, count), written)


class Vanilla(GrowingDrafter):
    model: Transformer
    draft_tokens: int = struct.field(default=4, kw_only=True, pytree_node=False)

    default_width: ClassVar[int] = 4  # each level is a pass of a whole model

    def with_headroom(self) -> Self:
        return self if self.tree_nodes == "static" else self.resized(draft_tokens=SCHEDULED_DEPTH)

    def start(self, target: Transformer, rows: int, slots: int) -> Memory:
        return Memory(self.model.empty_cache(rows, slots), jnp.zeros((rows, slots), jnp.int32))

    def observe(self, target: Transformer, memory: Memory, chunk: Chunk) -> Memory:
        # After a round there is nothing to do yet: the next proposal reads what is new in the same pass as its root.
        return self._read(memory, chunk.tokens, chunk.count)[0] if chunk.prefill else memory

    def propose(
        self, target: Transformer, memory: Memory, context: Context, depth: Int[Array, ""]
    ) -> tuple[Draft, Memory]:
        memory, hidden = self._catch_up(memory, context)
        cache = memory.cache

        def guess(hidden: Array) -> Guess:
            return Guess(_fit(self.model.logits(hidden), target.config.vocab))

        def expand(scratch: Entries, frontier: Frontier) -> tuple[Guess, Entries]:
            out = self.model(frontier.tokens, frontier.block(context.lengths - 1), cache, scratch=scratch)
            return guess(out.hidden), out.entries

        draft, scratch = self.grow(context, depth, guess(hidden), expand, cache.scratch(self.expanded))
        if self.expanded and not draft.branches:  # whatever is accepted of a chain is then cached already
            memory = memory.append(draft.tokens[:, 1:-1], scratch, draft.valid[:, 2:].sum(1))
        return draft, memory

    def _read(self, memory: Memory, tokens: Array, count: Array) -> tuple[Memory, Float[Array, "rows tokens width"]]:
        out = self.model(tokens, Block.causal(memory.cache.length, tokens.shape[1], count), memory.cache)
        return memory.append(tokens, out.entries, count), out.hidden

    def _catch_up(self, memory: Memory, context: Context) -> tuple[Memory, Float[Array, "rows 1 width"]]:
        """Forgets rejected drafts and reads up to the root, which after a draft of its own takes one pass."""
        width = 2 if self.tree_nodes is None else self.draft_tokens + 1
        agreed = jnp.where(memory.tokens == context.tokens, memory.tokens.shape[1], jnp.arange(memory.tokens.shape[1]))
        length = jnp.minimum(agreed.min(1), jnp.minimum(memory.cache.length, context.lengths - 1))

        def behind(tokens: int, carry: tuple[Memory, Array]) -> Array:
            return (context.lengths - carry[0].cache.length > tokens).any()

        def read(width: int, carry: tuple[Memory, Array]) -> tuple[Memory, Array]:
            memory, last = carry
            count = jnp.minimum(context.lengths - memory.cache.length, width)
            memory, hidden = self._read(memory, context.read(memory.cache.length, width), count)
            return memory, last_or(hidden, count, last)

        nothing = jnp.zeros((len(length), 1, self.model.config.layer.width), jnp.float32)
        carry = memory._replace(cache=memory.cache.replace(length=length)), nothing
        if context.early_stop is not None:  # it may have sat out many rounds
            carry = lax.while_loop(partial(behind, 3 * width), partial(read, CATCH_UP_WIDTH), carry)
        return lax.while_loop(partial(behind, 0), partial(read, width), carry)


def _fit(logits: Float[Array, "rows nodes own"], vocab: int) -> Float[Array, "rows nodes vocab"]:
    """Models that share a tokenizer may still pad their tables to different sizes."""
    missing = max(0, vocab - logits.shape[-1])
    return jnp.pad(logits[..., :vocab], ((0, 0), (0, 0), (0, missing)), constant_values=-jnp.inf)


class VanillaMethod(Method):
    """Distillation: a smaller model learns the target's next-token distribution on the target's own text."""

    name, drafter = "vanilla", Vanilla

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        return True

    def outline(self, raw: Raw, names: Collection[str], target: Transformer) -> Vanilla:
        return Vanilla(as_drafter(Transformer(transformer_config(raw), target.dtype, target.placement)))

    def read(self, checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> Vanilla:
        empty = Transformer(stored_config(checkpoint), target.dtype, target.placement)
        return Vanilla(read_model(checkpoint, as_drafter(empty)))

    def student(self, recipe: Recipe, base: Checkpoint, target: Transformer, rows: Rows, temperature: float) -> Student:
        layers: int | None = recipe.layers or max(1, target.config.num_layers // 4)
        if recipe.init:
            recipe.refuse_shape()
            source = DrafterSource(recipe.init)
            if source.checkpoint is None or source.with_lookup or source.method(target).drafter is not Vanilla:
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
