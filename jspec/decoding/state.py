"""Everything that the loop carries, and how tokens are committed to it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter
from jspec.decoding.likeliest import Likeliest
from jspec.models.cache import map_rows
from jspec.models.model_cache import ModelCache
from jspec.models.transformer import Transformer

VERDICTS_FADE = 0.85


class Prompts(struct.PyTreeNode):
    """The text so far, and when to stop. No stop token is negative, so -1 pads them."""

    context: Context
    max_lengths: Int[Array, " rows"]  # prompt included
    stop_tokens: Int[Array, "rows stops"]


class RowRecord(struct.PyTreeNode):
    """How each row has fared since the record was last cleared."""

    tokens: Int[Array, " rows"]  # how many it has gained
    logprobs: Float[Array, "rows width"]  # of each of those
    rounds: Int[Array, " rows"]
    accepted: Int[Array, "rows width"]  # in each of those, before a stop or a limit cut them
    verified: Int[Array, "rows width"]  # the draft nodes that the target scored in each
    corrected: Bool[Array, "rows width"]  # whether the target's own token took the place of one
    verdicts: Float[Array, "rows 2"]  # fading counts of the nodes that were right, and of those that were judged
    done: Bool[Array, " rows"]
    stopped: Bool[Array, " rows"]  # by a stop token
    target_nan: Bool[Array, " rows"]
    drafter_nan: Bool[Array, " rows"]
    expert_load: Int[Array, "rows layers experts"] | None
    likeliest: Likeliest | None = None

    def cleared(self) -> "RowRecord":
        counts = {"tokens": self.tokens, "rounds": self.rounds, "expert_load": self.expert_load}
        return self.replace(**jax.tree.map(jnp.zeros_like, counts))

    def count_round(self, **figures: Array) -> "RowRecord":
        where, active = self.rounds[:, None], ~self.done[:, None]
        written = {name: put(getattr(self, name), where, x[:, None], active) for name, x in figures.items()}
        return self.replace(**written, rounds=self.rounds + ~self.done)

    def count_verdicts(self, judged: Bool[Array, "rows nodes"], right: Bool[Array, "rows nodes"]) -> "RowRecord":
        new = jnp.stack([(judged & right).sum(1), judged.sum(1)], axis=1)
        return self.replace(verdicts=jnp.where(new[:, 1:] > 0, VERDICTS_FADE * self.verdicts + new, self.verdicts))

    def running_acceptance(self) -> Float[Array, " rows"]:
        """By Laplace's rule."""
        return (self.verdicts[:, 0] + 1) / (self.verdicts[:, 1] + 2)

    def count_routes(self, routes: Int[Array, "rows tokens layers k"], real: Bool[Array, "rows tokens"]) -> "RowRecord":
        if self.expert_load is None:
            return self
        hits = (routes[..., None] == jnp.arange(self.expert_load.shape[2])) & real[:, :, None, None, None]
        return self.replace(expert_load=self.expert_load + hits.sum((1, 3)))


class LoopState(Prompts):
    """The cache of a row that is not done holds every committed token but the last. A done row's output is frozen."""

    record: RowRecord
    cache: ModelCache
    memory: Any
    draft: Draft | None = None  # the scheduler's last, so that a round without drafting has no large array to make
    shared: Any = None  # the drafter's shared state, which has no axis of rows

    @classmethod
    def empty(cls, target: Transformer, drafter: Drafter, prompts: Prompts, width: int) -> "LoopState":
        """Its record has room for `width` new tokens."""
        rows, slots = prompts.context.tokens.shape
        no, experts = jnp.zeros(rows, bool), target.config.layer.experts
        record = RowRecord(
            tokens=jnp.zeros(rows, jnp.int32),
            logprobs=jnp.zeros((rows, width), jnp.float32),
            accepted=jnp.zeros((rows, width), jnp.int32),
            verified=jnp.zeros((rows, width), jnp.int32),
            corrected=jnp.zeros((rows, width), bool),
            rounds=jnp.zeros(rows, jnp.int32),
            verdicts=jnp.zeros((rows, 2), jnp.float32),
            done=prompts.context.lengths >= prompts.max_lengths,
            stopped=no,
            target_nan=no,
            drafter_nan=no,
            expert_load=jnp.zeros((rows, target.config.num_layers, experts), jnp.int32) if experts else None,
            likeliest=Likeliest.empty(prompts.context, width),
        )
        cache, memory = target.empty_cache(rows, slots), drafter.start(target, rows, slots)
        context = prompts.context.with_counts(target.config.vocab, target.placement)
        shared = drafter.start_shared(target)
        if shared is not None and context.salts is None:
            context = context.replace(salts=jnp.zeros((rows, 2), jnp.uint32))
        return cls(context, prompts.max_lengths, prompts.stop_tokens, record, cache, memory, shared=shared)

    def commit(
        self,
        tokens: Int[Array, "rows width"],
        logprobs: Float[Array, "rows width"],
        count: Int[Array, " rows"],
        likeliest: Likeliest | None = None,
    ) -> "LoopState":
        """Appends each row's first `count` tokens, up to its limit and through its first stop token."""
        lengths, record, step = self.context.lengths, self.record, jnp.arange(tokens.shape[1])
        stops = (tokens[..., None] == self.stop_tokens[:, None]).any(-1)
        after_stop = jnp.cumsum(stops, axis=1) - stops > 0
        kept = (step < jnp.minimum(count, self.max_lengths - lengths)[:, None]) & ~after_stop & ~record.done[:, None]

        stopped = record.stopped | (kept & stops).any(1)
        target_nan = record.target_nan | (kept & jnp.isnan(logprobs)).any(1)
        slots = lengths[:, None] + step
        places = record.tokens[:, None] + step
        gained = kept.sum(1)
        lengths = lengths + gained
        context = self.context.replace(tokens=put(self.context.tokens, slots, tokens, kept), lengths=lengths)
        path = jnp.where(kept, tokens, -1)
        if context.counts is not None:
            context = context.replace(counts=context.counts.add(path))
        if context.constraints is not None:
            context = context.replace(constraints=context.constraints.after(tokens, gained))
        done = record.done | stopped | target_nan | (lengths >= self.max_lengths)
        return self.replace(
            context=context.constraining(~done),
            record=record.replace(
                tokens=record.tokens + gained,
                logprobs=put(record.logprobs, places, logprobs, kept),
                likeliest=jax.tree.map(lambda old, new: put(old, places, new, kept), record.likeliest, likeliest),
                done=done,
                stopped=stopped,
                target_nan=target_nan,
            ),
        )


def map_state_rows(function: Callable[..., Array], *states: LoopState) -> LoopState:
    """As `map_rows`. Like the pools, the drafter's shared state comes from the last state as it is."""
    mapped = map_rows(function, *(state.replace(shared=None) for state in states))
    return mapped.replace(shared=states[-1].shared)


def put(buffer: Array, slots: Int[Array, "rows width"], values: Array, wanted: Bool[Array, "rows width"]) -> Array:
    slots = jnp.where(wanted, slots, buffer.shape[1])
    return jax.vmap(lambda row, where, new: row.at[where].set(new, mode="drop"))(buffer, slots, values)
