"""Reads the prompts a chunk at a time, and samples each row's first token."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Chunk, Drafter
from jspec.decoding.odds import Odds
from jspec.decoding.sampling import log_probability
from jspec.decoding.state import Prompts, State
from jspec.decoding.unverified import NoTarget
from jspec.decoding.verify import verify
from jspec.models.block import Block, owners
from jspec.models.cache import map_rows, with_length
from jspec.models.transformer import Transformer
from pallas_kernels.backend import round_up


def chunk_size(target: Transformer) -> int:
    """The fewest tokens that keep the device's arithmetic busy. More would only add padding and memory."""
    placement = target.placement
    on_one_device = 32 if placement.device.platform == "cpu" else 256
    return on_one_device * placement.size("context") * min(placement.size("pipeline"), 4)


def spare_slots(target: Transformer, drafter: Drafter) -> int:
    """How far past a row's limit a chunk or a draft may write."""
    return max(chunk_size(target), drafter.draft_tokens + 1) + 2 * (target.placement.size("context") - 1)


@jax.named_scope("prefill")
def prefill(target: Transformer, drafter: Drafter, prompts: Prompts, longest: int) -> State:
    """All rows side by side, for `decode`. No prompt is longer than `longest`."""
    placement = target.placement
    width = min(chunk_size(target), round_up(longest, placement.size("context")))

    def read_chunk(_: Any, state: State) -> State:
        start, features = state.cache.length, jnp.zeros((len(state.max_lengths), width, 0))
        count = jnp.minimum(prompts.context.lengths - start, width)
        if not isinstance(target, NoTarget):
            block = Block.causal(start, width, count).replace(prefill=True)
            out = target(state.context.read(start, width), block, state.cache, feature_layers=drafter.feature_layers)
            last = jnp.take_along_axis(out.hidden, count[:, None, None] - 1, axis=1, mode="clip")
            cache = state.cache.append(out.entries, count, striped=block.is_striped(placement))
            record = state.record.count_routes(out.routes, jnp.arange(width) < count[:, None])
            state = _first_token(target, drafter, state.replace(cache=cache, record=record), last, count)
            features = out.features
        memory = drafter.observe(target, state.memory, _chunk(state.context, start, count, features))
        return state.replace(cache=with_length(state.cache, start + count), memory=memory)

    return lax.fori_loop(0, -(-longest // width), read_chunk, State.empty(target, drafter, prompts))


@jax.named_scope("prefill")
def read_packed(
    target: Transformer, drafter: Drafter, state: State, count: Int[Array, " rows"], cached: Bool[Array, " rows"]
) -> State:
    """The next `count` tokens of each row, end to end in one pass. Only the drafter reads those that are `cached`."""
    placement, width, start = target.placement, chunk_size(target), state.cache.length
    fresh = jnp.where(cached, 0, count)
    block, features = Block.packed(start, fresh, width, placement.size("context")), jnp.zeros((1, width, 0))
    offsets: Any = block.offsets
    if not isinstance(target, NoTarget):  # which leaves the first token to the drafter's first round
        row, step = owners(offsets, jnp.arange(width))
        tokens = state.context.tokens.at[row, block.positions].get(mode="clip")
        out = target(tokens, block, state.cache, feature_layers=drafter.feature_layers)
        last = out.hidden.at[0, offsets[:-1, None] + fresh[:, None] - 1].get(mode="clip")
        cache = state.cache.append(out.entries, fresh, striped=block.is_striped(placement), offsets=offsets)
        record = state.record.count_routes(out.routes, (row == jnp.arange(len(count))[:, None]) & (step < fresh[row]))
        state = _first_token(target, drafter, state.replace(cache=cache, record=record), last, fresh)
        features = out.features

    def observe(row: Array, memory: Any) -> Any:
        """A drafter takes chunks by row, and one row at a time spares it the padding of the others."""
        own = partial(lax.dynamic_slice_in_dim, start_index=row, slice_size=1)
        chunk = _chunk(state.context.map_rows(own), own(start), own(count), jnp.roll(features, -offsets[row], axis=1))
        new = drafter.observe(target, map_rows(own, memory), chunk)
        return map_rows(lambda old, x: lax.dynamic_update_slice_in_dim(old, x, row, 0), memory, new)

    memory = lax.fori_loop(0, _rows_in_use(target, count), observe, state.memory)
    return state.replace(cache=with_length(state.cache, start + count), memory=memory)


def _rows_in_use(target: Transformer, count: Int[Array, " rows"]) -> Int[Array, ""]:
    """One past the last that has a count on any device. All must take the same turns, as there are collectives."""
    return jnp.where(target.placement.over_rows(count) > 0, jnp.arange(1, len(count) + 1), 0).max()


def _chunk(context: Context, start: Array, count: Array, features: Float[Array, "rows width features"]) -> Chunk:
    tokens, next_tokens = (context.read(start + ahead, features.shape[1]) for ahead in (0, 1))
    return Chunk(tokens, next_tokens, features, start, count, prefill=True)


def _first_token(
    target: Transformer, drafter: Drafter, state: State, hidden: Float[Array, "rows 1 width"], count: Array
) -> State:
    """For the rows whose chunk of `count` tokens has reached the end of their text."""
    context, rows = state.context, len(count)
    backend = target.placement.backend
    ending = ((count > 0) & (state.cache.length == context.lengths)).astype(jnp.int32)
    in_use = _rows_in_use(target, ending)

    def sample() -> tuple[Array, Array, Odds | None]:
        logits = target.logits(hidden, in_use if backend.is_native else None)
        nothing = Draft.chain(context.root, context.tokens[:, :0])
        if drafter.tape_temperature is not None:
            nothing = nothing.replace(origin="taped")
        verdict, processed = verify(nothing, logits, context, "coupled", backend)
        token = verdict.token[:, None]
        return token, log_probability(logits, token, backend), Odds.of(context, logits, processed, token, backend)

    no_odds = jax.tree.map(lambda x: x[:, :1], state.record.odds)
    unused = jnp.zeros((rows, 1), jnp.int32), jnp.zeros((rows, 1), jnp.float32), no_odds
    token, logprob, odds = lax.cond(in_use > 0, sample, lambda: unused)
    return state.commit(token, logprob, ending, odds)
