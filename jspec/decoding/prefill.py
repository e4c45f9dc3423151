"""Reads prompts a chunk at a time, end to end in one pass, and samples each row's first token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter
from jspec.decoding.likeliest import Likeliest
from jspec.decoding.observing import PackedChunks, observe_packed, observe_together
from jspec.decoding.pass_sizes import PassSizes
from jspec.decoding.sampling import log_probability
from jspec.decoding.state import LoopState, map_state_rows
from jspec.decoding.stretches import read_in_stretches
from jspec.decoding.teaching import teach_text
from jspec.decoding.unverified import NoTarget
from jspec.decoding.verify import verify
from jspec.models.block import Block
from jspec.models.cache import with_length
from jspec.models.model_cache import ModelCache
from jspec.models.packing import Packing
from jspec.models.transformer import Pass, Transformer
from pallas_kernels.backend import round_up


class ChunksRead(NamedTuple):
    """A pass of the target over chunks that lie end to end."""

    output: Pass
    cache: ModelCache  # with the chunks
    packing: Packing


def chunk_size(target: Transformer) -> int:
    """The tokens of a small pass, and the most of one row that a drafter observes at once."""
    placement = target.placement
    return placement.traits.prefill_tokens * placement.size("context") * min(placement.size("pipeline"), 4)


def scales_to_large_passes(target: Transformer) -> bool:
    """XLA's attention and recurrent layers hold a score for each pair of a pass's tokens in main memory."""
    return (
        target.placement.backend.of("tree_attention").name not in ("xla", "reference") and not target.config.recurrent
    )


def pass_sizes(target: Transformer, prefill_tokens: int | None = None) -> PassSizes:
    """Neither is above `prefill_tokens`, which by default follows the device."""
    placement = target.placement
    shards = placement.size("context")
    small = chunk_size(target)
    if prefill_tokens is None:
        if isinstance(target, NoTarget) or not scales_to_large_passes(target):
            return PassSizes(small, small)
        weight_bytes = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(target))
        if weight_bytes < placement.traits.large_prefill_bytes:
            return PassSizes(small, small)
        stages = min(placement.size("pipeline"), 4)  # which need many stretches to stay busy
        return PassSizes(small, max(small, placement.traits.large_prefill_tokens * shards * stages))
    if prefill_tokens < shards:
        raise ValueError(
            f"prefill_tokens={prefill_tokens} leaves some of the {shards} context shards without a token: "
            f"raise it to {shards} or more"
        )
    large = prefill_tokens // shards * shards
    return PassSizes(min(small, large), large)


def most_lanes(target: Transformer) -> int:
    """How many prompts may share a pass."""
    return target.placement.traits.prefill_prompts


def spare_slots(target: Transformer, drafter: Drafter) -> int:
    """How far past a row's limit a draft, or a drafter that observes a prompt, may write."""
    return max(chunk_size(target), drafter.draft_tokens + 1) + 2 * (target.placement.size("context") - 1)


def pass_over_chunks(
    target: Transformer,
    tokens: Int[Array, "rows slots"],
    cache: ModelCache,
    counts: Int[Array, " rows"],
    width: int,
    feature_layers: tuple[int, ...] = (),
) -> ChunksRead:
    """Runs the target on the next `counts` tokens of each row, which together fit `width` places."""
    placement = target.placement
    block = Block.chunks(cache.length, counts, width, placement.size("context"))
    row, _ = block.packing.owners(jnp.arange(width)[None])
    chunks = tokens.at[row, block.positions].get(mode="clip")
    if placement.size("pipeline") > 1:
        output, cache = read_in_stretches(target, chunks, cache, counts, block.packing, feature_layers)
        return ChunksRead(output, cache, block.packing)
    output = target(chunks, block, cache, feature_layers=feature_layers)
    cache = cache.append(output.entries, counts, striped=block.is_striped(placement), packing=block.packing)
    return ChunksRead(output, cache, block.packing)


@jax.named_scope("prefill")
def read_chunks(
    target: Transformer,
    drafter: Drafter,
    state: LoopState,
    counts: Int[Array, " rows"],
    drafter_only: Bool[Array, " rows"],
    width: int,
    *,
    equal_shares: bool = False,
) -> LoopState:
    """One pass of prefill, over the next `counts` tokens of each row. The target skips rows that are `drafter_only`.

    The rows share `width` places. Any one may fill them, unless they have `equal_shares`.
    """
    rows = len(counts)
    start = state.cache.length
    lengths = state.context.lengths
    fresh = jnp.where(drafter_only, 0, counts)
    if isinstance(target, NoTarget):  # which leaves the first token to the drafter's first round
        features = jnp.zeros((width, 0))
        offsets = jnp.zeros(rows + 1, jnp.int32)
    else:
        output, cache, packing = pass_over_chunks(
            target, state.context.tokens, state.cache, fresh, width, drafter.feature_layers
        )
        offsets = jnp.asarray(packing.offsets[0])
        row, step = packing.owners(jnp.arange(width)[None])
        own_places = (row == jnp.arange(rows)[:, None]) & (step < fresh[row])
        state = state.replace(cache=cache, record=state.record.count_routes(output.routes, own_places))
        last = output.hidden.at[0, offsets[:-1, None] + fresh[:, None] - 1].get(mode="clip")
        state = _first_token(target, drafter, state, last, fresh)
        features = output.features[0]

    chunks = PackedChunks(state.context, features, offsets[:-1], start, counts)
    if equal_shares:
        share = width // rows
        piece = min(share, chunk_size(target))
        memory = observe_together(target, drafter, state.memory, chunks, piece, -(-share // piece))
    else:
        memory = observe_packed(target, drafter, state.memory, chunks, chunk_size(target))
    state = state.replace(cache=with_length(state.cache, start + counts), memory=memory)
    if state.shared is None:
        return state
    first_tokens = state.context.lengths - lengths
    return teach_text(target, drafter, state, start, counts + first_tokens, width + rows, prefill=True)


def prefill(target: Transformer, drafter: Drafter, state: LoopState, longest: int) -> LoopState:
    """Reads all rows of an empty state, none of which is longer than `longest`, with no host to plan the passes."""
    rows = len(state.max_lengths)
    chunk = _share_of_a_row(target, rows, longest)
    most_rows = most_lanes(target) * max(1, chunk_size(target) // chunk)  # short prompts still fill a pass
    groups = -(-rows // most_rows)
    lanes = -(-rows // groups)

    def read_next_chunks(_: Array, some: LoopState) -> LoopState:
        counts = (some.context.prompt_lengths - some.cache.length).clip(0, chunk)
        return read_chunks(target, drafter, some, counts, jnp.zeros(lanes, bool), lanes * chunk, equal_shares=True)

    def read_prompts(some: LoopState) -> LoopState:
        return lax.fori_loop(0, -(-longest // chunk), read_next_chunks, some)

    def read_group(group: Array, whole: LoopState) -> LoopState:
        # The last group may overlap the one before. The rows that they share have nothing left to read.
        first = jnp.minimum(group * lanes, rows - lanes)
        some = read_prompts(map_state_rows(lambda x: lax.dynamic_slice_in_dim(x, first, lanes), whole))
        return map_state_rows(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, first, 0), whole, some)

    if groups == 1:
        return read_prompts(state)
    return lax.fori_loop(0, groups, read_group, state)


def _share_of_a_row(target: Transformer, rows: int, longest: int) -> int:
    """Its tokens in each pass. A few long prompts fill large passes, which are equal so that the last is not empty."""
    small, large = pass_sizes(target)
    if longest <= small:
        return round_up(longest, target.placement.size("context"))
    pieces = -(-longest // small)
    passes = -(-pieces // max(1, large // (rows * small)))
    return small * -(-pieces // passes)


def _rows_in_use(target: Transformer, counts: Int[Array, " rows"]) -> Int[Array, ""]:
    """One past the last that has a count on any device. All must take the same turns, as there are collectives."""
    return jnp.where(target.placement.over_rows(counts) > 0, jnp.arange(1, len(counts) + 1), 0).max()


def _first_token(
    target: Transformer, drafter: Drafter, state: LoopState, hidden: Float[Array, "rows 1 width"], counts: Array
) -> LoopState:
    """For the rows whose chunk of `counts` tokens has reached the end of their text."""
    backend = target.placement.backend
    context: Context = state.context.on(target.placement)
    rows = len(counts)
    ending = ((counts > 0) & (state.cache.length == context.lengths)).astype(jnp.int32)
    in_use = _rows_in_use(target, ending)
    context = context.constraining(ending > 0)

    def sample() -> tuple[Array, Array, Likeliest | None]:
        logits = target.logits(hidden, in_use if backend.is_native else None)
        nothing = Draft.chain(context.root, context.tokens[:, :0])
        if drafter.tape_temperature is not None:
            nothing = nothing.replace(origin="taped")
        verdict, processed = verify(nothing, logits, context, "coupled", backend, Packing.regular(rows, 1))
        token = verdict.token[:, None]
        return token, log_probability(logits, token, backend), Likeliest.of(context, lambda: (logits, processed), token)

    unused = jnp.zeros((rows, 1), jnp.int32), jnp.zeros((rows, 1), jnp.float32), Likeliest.empty(context, 1)
    token, logprob, likeliest = context.if_any(True, in_use > 0, sample, lambda: unused)
    return state.commit(token, logprob, ending, likeliest)
