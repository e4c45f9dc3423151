"""The log-probabilities of given tokens."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jspec.decoding.arguments import check_range
from jspec.decoding.prefill import chunk_size, pass_over_chunks, pass_sizes
from jspec.decoding.sampling import log_probability, log_total
from jspec.models.block import Block
from jspec.models.model_cache import ModelCache
from jspec.models.transformer import Transformer
from jspec.models.weights import on_devices
from jspec.parallel import hosts
from pallas_kernels.backend import pad_axis, round_up

FEWEST_SLOTS = 1024  # of the cache that a sequence is scored in. Each doubling is a compilation
STEP = 32  # the tokens whose logits are held at once
USUAL_TOP = 20  # one program serves all who want up to this many of the likeliest tokens
MOST_TOP = 64


class TokenScores(NamedTuple):
    """Place i is about token i + 1: its log-probability, and the likeliest tokens there, in order."""

    logprobs: Float[Array, " places"]
    top_logprobs: Float[Array, "places top"]
    top_tokens: Int[Array, "places top"]


@dataclass(frozen=True)
class ScoringRun:
    """One call of a program that has a sequence on each shard of the rows. The weights are given when it runs."""

    program: jax.stages.Wrapped  # it takes the model, `by_row`, `shared` and `static`
    members: list[int]  # each row's place among the caller's sequences
    by_row: tuple[Any, ...]
    shared: np.ndarray
    static: Mapping[str, int]

    def compile(self, model: Transformer) -> None:
        """Runs nothing on the devices. jax keeps the program for `results`."""
        self.program.lower(*self._arguments(model), **self.static).compile()

    def results(self, model: Transformer) -> dict[int, Any]:
        """Returns each member's row of the program's output, on the host."""
        output = hosts.to_host(self.program(*self._arguments(model), **self.static))
        return {member: jax.tree.map(itemgetter(row), output) for row, member in enumerate(self.members)}

    def _arguments(self, model: Transformer) -> tuple[Any, ...]:
        return model, *hosts.to_devices(self.by_row, model.placement.sharding(("rows",))), self.shared


class PaddedRows(NamedTuple):
    """A sequence for each shard of the rows. A shard that has none has the length 0."""

    members: list[int]
    tokens: Int[np.ndarray, "shards width"]
    lengths: Int[np.ndarray, " shards"]
    chunk: int  # the tokens in each of their passes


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
    found: dict[int, TokenScores] = {}
    for run in token_runs(model, sequences, temperature, prefill_tokens):
        found |= run.results(model)
    return [np.asarray(found[index].logprobs)[: max(0, len(sequence) - 1)] for index, sequence in enumerate(sequences)]


def token_runs(
    model: Transformer, sequences: Sequence[Sequence[int]], temperature: float, prefill_tokens: int | None, top: int = 0
) -> Iterator[ScoringRun]:
    """Yields the runs that give each sequence's `TokenScores`, padded to the program's width and its size of `top`."""
    if top:
        top = min(USUAL_TOP if top <= USUAL_TOP else MOST_TOP, model.config.vocab)
    shared = np.asarray(temperature, np.float32)
    for rows in padded_rows(model, sequences, prefill_tokens):
        yield ScoringRun(
            _in_chunks, rows.members, (rows.tokens, rows.lengths), shared, {"chunk": rows.chunk, "top": top}
        )


def padded_rows(
    model: Transformer, sequences: Sequence[Sequence[int]], prefill_tokens: int | None
) -> Iterator[PaddedRows]:
    """Groups the sequences that take the same program."""
    shards = model.placement.row_shards
    passes = pass_sizes(model, prefill_tokens)
    by_program = defaultdict(list)
    for index, sequence in enumerate(sequences):
        width = max(FEWEST_SLOTS, 1 << (len(sequence) - 1).bit_length())
        chunk = passes.large if passes.is_worth_large(len(sequence)) else passes.small
        by_program[width, chunk].append(index)

    for (width, chunk), alike in by_program.items():
        for start in range(0, len(alike), shards):
            members = alike[start : start + shards]
            tokens = np.zeros((shards, width), np.int32)
            lengths = np.zeros(shards, np.int32)
            for row, index in enumerate(members):
                lengths[row] = len(sequences[index])
                tokens[row, : lengths[row]] = sequences[index]
            yield PaddedRows(members, tokens, lengths, chunk)


def perplexity(model: Transformer, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> float:
    """Over every sequence's tokens from its start on, as far as the model's positions reach. NaN if there are none."""
    each = scores(model, [sequence[: model.config.max_positions] for sequence in sequences])
    counted = np.concatenate([own[max(0, start - 1) :] for own, start in zip(each, starts, strict=True)])
    return float(np.exp(-counted.mean(dtype=np.float64))) if counted.size else float("nan")


@partial(jax.jit, static_argnames=("chunk", "top"))
def _in_chunks(
    model: Transformer, tokens: Array, lengths: Array, temperature: Array, chunk: int, top: int
) -> TokenScores:
    """One row on each shard. Its memory is the cache and one chunk's pass, so it is linear in the length."""

    def on_device(model: Transformer, tokens: Array, lengths: Array, temperature: Array) -> TokenScores:
        slots = round_up(tokens.shape[1], chunk)
        following = pad_axis(tokens[0, 1:], 0, slots)

        def unread(carry: tuple[ModelCache, TokenScores]) -> Array:
            cache, _ = carry
            return model.placement.over_rows((lengths - cache.length).sum()) > 0

        def read(carry: tuple[ModelCache, TokenScores]) -> tuple[ModelCache, TokenScores]:
            cache, found = carry
            places = cache.length[0] + jnp.arange(chunk)
            counts = jnp.minimum(lengths - cache.length, chunk)
            output, cache, _ = pass_over_chunks(model, tokens, cache, counts, chunk)
            next_tokens = following.at[places].get(mode="clip")
            new = _of_chunk(model, output.hidden[0], next_tokens, counts[0], temperature, top)
            return cache, jax.tree.map(lambda whole, part: whole.at[places].set(part, mode="drop"), found, new)

        empty = TokenScores(
            jnp.zeros(slots, jnp.float32), jnp.zeros((slots, top), jnp.float32), jnp.zeros((slots, top), jnp.int32)
        )
        _, found = lax.while_loop(unread, read, (model.empty_cache(1, slots), empty))
        return jax.tree.map(lambda x: x[None], found)

    by_row = model.placement.spec(("rows",))
    return on_devices(on_device, (model,), (by_row, by_row, jax.P()), by_row)(tokens, lengths, temperature)


def _of_chunk(
    model: Transformer,
    hidden: Float[Array, "chunk width"],
    following: Array,
    count: Array,
    temperature: Array,
    top: int,
) -> TokenScores:
    """Scores the first `count` following tokens. It holds the logits of a small pass at a time."""
    backend = model.placement.backend
    step = chunk_size(model)

    def of_piece(hidden: Array, following: Array, count: Array) -> TokenScores:
        logits = model.logits(hidden, count if backend.is_native else None) / temperature
        if not top:
            nothing = jnp.zeros((len(hidden), 0), jnp.float32)
            return TokenScores(log_probability(logits, following, backend), nothing, nothing.astype(jnp.int32))
        total = log_total(logits, backend)[:, None]
        chosen = jnp.take_along_axis(logits, following[:, None], axis=1, mode="clip") - total
        top_logits, top_tokens = lax.top_k(logits, top)
        return TokenScores(chosen[:, 0], top_logits - total, top_tokens)

    if len(hidden) <= step:
        return of_piece(hidden, following, count)
    hidden_pieces = pad_axis(hidden, 0, step).reshape(-1, step, hidden.shape[1])
    following_pieces = pad_axis(following, 0, step).reshape(-1, step)
    counts = jnp.clip(count - step * jnp.arange(len(hidden_pieces)), 0, step)
    by_piece = lax.map(lambda piece: of_piece(*piece), (hidden_pieces, following_pieces, counts))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[: len(hidden)], by_piece)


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
