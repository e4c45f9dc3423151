"""The log-probabilities of given tokens."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jspec.decoding.arguments import check_range
from jspec.decoding.prefill import chunk_size, pass_over_chunks, pass_sizes
from jspec.decoding.sampling import log_probability
from jspec.models.block import Block
from jspec.models.model_cache import ModelCache
from jspec.models.transformer import Transformer
from jspec.models.weights import on_devices
from jspec.parallel import hosts
from pallas_kernels.backend import pad_axis, round_up

FEWEST_SLOTS = 1024  # of the cache that a sequence is scored in. Each doubling is a compilation
STEP = 32  # the tokens whose logits are held at once


def token_logprobs(
    model: Transformer, tokens: Int[ArrayLike, "rows width"], temperature: ArrayLike = 1.0
) -> Float[Array, "rows width-1"]:
    """Of each token after a row's first, given those before it. It has a gradient. Pad rows on the right."""
    shape = np.shape(tokens)
    if len(shape) != 2 or not 0 < shape[1] <= model.config.max_positions:
        raise ValueError(f"tokens must be [rows, width], at most {model.config.max_positions} wide, not {shape}")
    check_range("tokens", tokens, 0, model.config.vocab - 1)
    return _in_one_pass(model, tokens, temperature)


def scores(
    model: Transformer, sequences: Sequence[Sequence[int]], temperature: float = 1.0, prefill_tokens: int | None = None
) -> list[np.ndarray]:
    """As `token_logprobs`, for sequences of any lengths. They go through the cache in chunks, as prompts do."""
    placement = model.placement
    passes = pass_sizes(model, prefill_tokens)
    by_program = defaultdict(list)
    for index, sequence in enumerate(sequences):
        width = max(FEWEST_SLOTS, 1 << (len(sequence) - 1).bit_length())
        chunk = passes.large if passes.is_worth_large(len(sequence)) else passes.small
        by_program[width, chunk].append(index)

    found: dict[int, np.ndarray] = {}
    for (width, chunk), members in by_program.items():
        for start in range(0, len(members), placement.row_shards):
            chosen = members[start : start + placement.row_shards]
            tokens = np.zeros((placement.row_shards, width), np.int32)
            lengths = np.zeros(placement.row_shards, np.int32)
            for row, index in enumerate(chosen):
                lengths[row] = len(sequences[index])
                tokens[row, : lengths[row]] = sequences[index]
            given = hosts.to_devices((tokens, lengths), placement.sharding(("rows",)))
            logprobs = hosts.to_host(_in_chunks(model, *given, np.float32(temperature), chunk))
            found |= dict(zip(chosen, logprobs, strict=False))
    return [found[index][: max(0, len(sequence) - 1)] for index, sequence in enumerate(sequences)]


def perplexity(model: Transformer, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> float:
    """Over every sequence's tokens from its start on, as far as the model's positions reach. NaN if there are none."""
    each = scores(model, [sequence[: model.config.max_positions] for sequence in sequences])
    counted = np.concatenate([own[max(0, start - 1) :] for own, start in zip(each, starts, strict=True)])
    return float(np.exp(-counted.mean(dtype=np.float64))) if counted.size else float("nan")


@partial(jax.jit, static_argnames="chunk")
def _in_chunks(model: Transformer, tokens: Array, lengths: Array, temperature: Array, chunk: int) -> Array:
    """One row on each shard. Its memory is the cache and one chunk's pass, so it is linear in the length."""

    def on_device(model: Transformer, tokens: Array, lengths: Array, temperature: Array) -> Array:
        placement = model.placement
        slots = round_up(tokens.shape[1], chunk)
        following = pad_axis(tokens[0, 1:], 0, slots)

        def unread(carry: tuple[ModelCache, Array]) -> Array:
            return placement.over_rows((lengths - carry[0].length).sum()) > 0

        def read(carry: tuple[ModelCache, Array]) -> tuple[ModelCache, Array]:
            cache, logprobs = carry
            places = cache.length[0] + jnp.arange(chunk)
            counts = jnp.minimum(lengths - cache.length, chunk)
            output, cache, _ = pass_over_chunks(model, tokens, cache, counts, chunk)
            new = _of_chunk(model, output.hidden[0], following.at[places].get(mode="clip"), counts[0], temperature)
            return cache, logprobs.at[places].set(new, mode="drop")

        return lax.while_loop(unread, read, (model.empty_cache(1, slots), jnp.zeros(slots, jnp.float32)))[1][None]

    by_row = model.placement.spec(("rows",))
    return on_devices(on_device, (model,), (by_row, by_row, jax.P()), by_row)(tokens, lengths, temperature)


def _of_chunk(
    model: Transformer, hidden: Float[Array, "chunk width"], following: Array, count: Array, temperature: Array
) -> Float[Array, " chunk"]:
    """The log-probabilities of the first `count` following tokens. It holds the logits of a small pass at a time."""
    backend = model.placement.backend
    step = chunk_size(model)

    def of_piece(hidden: Array, following: Array, count: Array) -> Array:
        logits = model.logits(hidden, count if backend.is_native else None) / temperature
        return log_probability(logits, following, backend)

    if len(hidden) <= step:
        return of_piece(hidden, following, count)
    hidden_pieces = pad_axis(hidden, 0, step).reshape(-1, step, hidden.shape[1])
    following_pieces = pad_axis(following, 0, step).reshape(-1, step)
    counts = jnp.clip(count - step * jnp.arange(len(hidden_pieces)), 0, step)
    logprobs = lax.map(lambda piece: of_piece(*piece), (hidden_pieces, following_pieces, counts))
    return logprobs.reshape(-1)[: len(hidden)]


@jax.jit
def _in_one_pass(model: Transformer, tokens: Array, temperature: Array) -> Array:
    def on_device(model: Transformer, tokens: Array, temperature: Array) -> Array:
        @jax.checkpoint
        def of_step(pair: tuple[Array, Array]) -> Array:
            return log_probability(model.logits(pair[0]) / temperature, pair[1])

        hidden = model(tokens, Block.causal(jnp.zeros(len(tokens), jnp.int32), tokens.shape[1])).hidden
        flat = (pad_axis(lax.collapse(x, 0, 2), 0, STEP) for x in (hidden, jnp.roll(tokens, -1, 1)))
        logprobs = lax.map(of_step, tuple(x.reshape(-1, STEP, *x.shape[1:]) for x in flat))
        return logprobs.reshape(-1)[: tokens.size].reshape(tokens.shape)[:, :-1]

    by_row = model.placement.spec(("rows",))
    return on_devices(on_device, (model,), (by_row, jax.P()), by_row)(tokens, temperature)
