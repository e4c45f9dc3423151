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
from jspec.decoding.sampling import log_probability
from jspec.models.block import Block
from jspec.models.transformer import Transformer
from jspec.models.weights import on_devices
from jspec.parallel import hosts
from pallas_kernels.backend import pad_axis, round_up

TOKENS_AT_ONCE = 1024  # on each data shard
STEP = 32  # the tokens whose logits are held at once


def token_logprobs(
    model: Transformer, tokens: Int[ArrayLike, "rows width"], temperature: ArrayLike = 1.0
) -> Float[Array, "rows width-1"]:
    """Of each token after a row's first, given those before it. It has a gradient. Pad rows on the right."""
    shape = np.shape(tokens)
    if len(shape) != 2 or not 0 < shape[1] <= model.config.max_positions:
        raise ValueError(f"tokens must be [rows, width], at most {model.config.max_positions} wide, not {shape}")
    check_range("tokens", tokens, 0, model.config.vocab - 1)
    return _logprobs(model, tokens, temperature, native=False)


def scores(model: Transformer, sequences: Sequence[Sequence[int]], temperature: float = 1.0) -> list[np.ndarray]:
    """As `token_logprobs`, for sequences of any lengths, on the kernels that decoding uses."""
    found: dict[int, np.ndarray] = {}
    by_width, placement = defaultdict(list), model.placement
    for index, sequence in enumerate(sequences):  # four widths for each doubling, so that few are compiled
        by_width[round_up(max(1, len(sequence)), max(STEP, 1 << len(sequence).bit_length() >> 3))].append(index)
    for width, members in by_width.items():
        enough = 1 << ((len(members) - 1) // placement.row_shards).bit_length()
        rows = placement.row_shards * max(1, min(enough, TOKENS_AT_ONCE // width))
        for start in range(0, len(members), rows):
            tokens, chosen = np.zeros((rows, width), np.int32), members[start : start + rows]
            for row, index in enumerate(chosen):
                tokens[row, : len(sequences[index])] = sequences[index]
            given = hosts.to_devices(tokens, placement.sharding(("rows",)))
            batch = hosts.to_host(_logprobs(model, given, np.float32(temperature), placement.backend.is_native))
            found |= dict(zip(chosen, batch, strict=False))
    return [found[index][: max(0, len(sequence) - 1)] for index, sequence in enumerate(sequences)]


def perplexity(model: Transformer, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> float:
    """Over every sequence's tokens from its start on, as far as the model's positions reach. NaN if there are none."""
    each = scores(model, [sequence[: model.config.max_positions] for sequence in sequences])
    counted = np.concatenate([own[max(0, start - 1) :] for own, start in zip(each, starts, strict=True)])
    return float(np.exp(-counted.mean(dtype=np.float64))) if counted.size else float("nan")


@partial(jax.jit, static_argnames="native")
def _logprobs(model: Transformer, tokens: Array, temperature: Array, native: bool) -> Array:
    def on_device(model: Transformer, tokens: Array, temperature: Array) -> Array:
        @jax.checkpoint
        def of_step(pair: tuple[Array, Array]) -> Array:
            return log_probability(model.logits(pair[0]) / temperature, pair[1])

        # Only a pass with a cache uses the native kernels, which round otherwise than the definition.
        cache = model.empty_cache(len(tokens), 0) if native else None
        hidden = model(tokens, Block.causal(jnp.zeros(len(tokens), jnp.int32), tokens.shape[1]), cache).hidden
        flat = (pad_axis(lax.collapse(x, 0, 2), 0, STEP) for x in (hidden, jnp.roll(tokens, -1, 1)))
        logprobs = lax.map(of_step, tuple(x.reshape(-1, STEP, *x.shape[1:]) for x in flat))
        return logprobs.reshape(-1)[: tokens.size].reshape(tokens.shape)[:, :-1]

    by_row = model.placement.spec(("rows",))
    return on_devices(on_device, (model,), (by_row, jax.P()), by_row)(tokens, temperature)
