"""Reads the prompts a chunk at a time, and samples each row's first token."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Chunk, Drafter
from jspec.decoding.state import Request, State, log_probability
from jspec.decoding.unverified import NoTarget
from jspec.decoding.verify import verify
from jspec.models.block import Block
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


def prefill(target: Transformer, drafter: Drafter, request: Request, longest: int) -> State:
    """No prompt is longer than `longest`."""
    width = min(chunk_size(target), round_up(longest, target.placement.size("context")))
    empty = State.empty(target, drafter, request)
    return lax.fori_loop(0, -(-longest // width), lambda _, state: read_chunk(target, drafter, state, width), empty)


@jax.named_scope("prefill")
def read_chunk(target: Transformer, drafter: Drafter, state: State, width: int) -> State:
    """A row whose prompt has ended reads nothing more."""
    placement, start, context = target.placement, state.cache.length, state.context
    rows, prompt_lengths = len(start), context.prompt_lengths
    count = jnp.minimum(prompt_lengths - start, width)
    tokens = context.read(start, width)
    if isinstance(target, NoTarget):  # the drafter gives the first token too, in its first round
        chunk = Chunk(tokens, context.read(start + 1, width), jnp.zeros((rows, width, 0)), start, count, True)
        memory = drafter.observe(target, state.memory, chunk)
        return state.replace(cache=state.cache.replace(length=start + count), memory=memory)

    block = Block.causal(start, width, count).replace(prefill=True)
    out = target(tokens, block, state.cache, feature_layers=drafter.feature_layers)
    ending = (count > 0) & (start + count == prompt_lengths)

    def first_token() -> tuple[Array, Array]:
        logits = target.logits(jnp.take_along_axis(out.hidden, count[:, None, None] - 1, axis=1, mode="clip"))
        nothing = Draft.chain(context.root, tokens[:, :0])
        if drafter.tape_temperature is not None:
            nothing = nothing.replace(origin="taped")
        token = verify(nothing, logits, context, "coupled", placement.backend).token[:, None]
        return token, log_probability(logits, token)

    unused = jnp.zeros((rows, 1), jnp.int32), jnp.zeros((rows, 1), jnp.float32)
    state = state.replace(record=state.record.count_routes(out.routes, jnp.arange(width) < count[:, None]))
    # All devices take the same branch, because the head has collectives.
    token, logprob = lax.cond(placement.over_rows(ending.sum()) > 0, first_token, lambda: unused)
    state = state.commit(token, logprob, ending.astype(jnp.int32))
    chunk = Chunk(tokens, state.context.read(start + 1, width), out.features, start, count, prefill=True)
    return state.replace(
        cache=state.cache.append(out.entries, count, striped=block.is_striped(placement)),
        memory=drafter.observe(target, state.memory, chunk),
    )
