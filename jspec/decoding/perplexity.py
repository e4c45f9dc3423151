"""How surprised a model is by some text."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.decoding.state import log_probability
from jspec.models.block import Block
from jspec.models.transformer import Transformer
from jspec.models.weights import on_devices
from jspec.parallel import hosts
from pallas_kernels.backend import round_up

TOKENS_AT_ONCE = 1024  # on each data shard
STEP = 32  # the tokens whose logits are held at once


def perplexity(model: Transformer, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> float:
    """Over every sequence's tokens from its start on, as far as the model's positions reach. NaN if there are none."""
    lengths = np.minimum([len(sequence) for sequence in sequences], model.config.max_positions)
    width = round_up(max(1, lengths.max()), STEP)
    rows = model.placement.row_shards * max(1, TOKENS_AT_ONCE // width)
    tokens = np.zeros((round_up(len(sequences), rows), width), np.int32)
    for row, (sequence, length) in enumerate(zip(sequences, lengths, strict=True)):
        tokens[row, :length] = sequence[:length]
    batches = (hosts.to_devices(x, model.placement.sharding(("rows",))) for x in tokens.reshape(-1, rows, width))
    scores = np.concatenate([hosts.to_host(_scores(model, batch)) for batch in batches])[: len(sequences)]
    position = np.arange(1, width)
    counted = scores[(position >= np.array(starts)[:, None]) & (position < lengths[:, None])]
    return float(np.exp(-counted.mean(dtype=np.float64))) if counted.size else float("nan")


@jax.jit
def _scores(model: Transformer, tokens: Int[Array, "rows width"]) -> Float[Array, "rows width-1"]:
    def on_device(model: Transformer, tokens: Array) -> Array:
        # A pass without a cache would not use the native kernels, which round otherwise than the definition.
        cache = model.empty_cache(len(tokens), 0) if model.placement.backend.is_native else None
        hidden = model(tokens, Block.causal(jnp.zeros(len(tokens), jnp.int32), tokens.shape[1]), cache).hidden
        pairs = hidden.reshape(-1, STEP, hidden.shape[-1]), jnp.roll(tokens, -1, 1).reshape(-1, STEP)
        scores = lax.map(lambda pair: log_probability(model.logits(pair[0]), pair[1]), pairs)
        return scores.reshape(tokens.shape)[:, :-1]

    by_row = model.placement.spec(("rows",))
    return on_devices(on_device, (model,), (by_row,), by_row)(tokens)
