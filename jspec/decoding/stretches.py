"""A pass of prefill on a pipeline, in stretches of tokens that follow each other through the stages.

A stage caches each stretch as soon as it has run it, and the next reads it there, as it would a chunk of an earlier
pass. So a tick costs what a small pass does, however long the whole pass is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.models.block import Block
from jspec.models.micro_batches import StageOutput, TokenResults, join_stages
from jspec.models.model_cache import ModelCache
from jspec.models.packing import Packing
from jspec.models.transformer import Pass, Transformer
from jspec.parallel.pipeline import Turn, micro_batches, run_pipeline


class SoFar(NamedTuple):
    results: TokenResults  # stacked by stretch
    cache: ModelCache


def read_in_stretches(
    target: Transformer,
    tokens: Int[Array, "1 width"],
    cache: ModelCache,
    counts: Int[Array, " rows"],
    packing: Packing,
    feature_layers: tuple[int, ...],
) -> tuple[Pass, ModelCache]:
    """Runs chunks that lie end to end, and returns the cache with them. The pass has no entries left to append."""
    placement = target.placement
    shards = placement.size("context")
    share = packing.width // shards
    parts = micro_batches(share, share, placement)
    width = packing.width // parts
    stretches = tokens.reshape(parts, width)
    firsts = jnp.asarray(packing.offsets)[0, :-1]

    def counts_in(stretch: Array) -> Int[Array, " rows"]:
        before = jnp.clip(stretch * width - firsts, 0, counts)
        return jnp.clip((stretch + 1) * width - firsts, 0, counts) - before

    def run(received: Float[Array, "share width"], stretch: Array, cache: ModelCache) -> StageOutput:
        block = Block.chunks(cache.length, counts_in(stretch), width, shards)
        own_tokens = block.share_here(stretches[stretch], placement)
        (output, streams, routes), entries = target.stage(own_tokens, received, block, cache, feature_layers)
        streams, routes = (block.join_shares(x, placement) for x in (streams, routes))
        return TokenResults(output, streams, routes), entries

    def stage(received: Array, turn: Turn, so_far: SoFar) -> tuple[Array, StageOutput]:
        results, entries = run(received, turn.number, so_far.cache)
        return results.output, (results, entries)

    def keep(so_far: SoFar, turn: Turn, part: StageOutput) -> SoFar:
        def put(stacked: Array, new: Array) -> Array:
            return stacked.at[turn.number].set(jnp.where(turn.has_work, new, stacked[turn.number]))

        results, entries = part
        in_stretch = counts_in(turn.number)
        kept = jnp.where(turn.has_work, in_stretch, 0)
        own_packing = Packing.chunks(in_stretch, width, shards)
        cache = so_far.cache.append(entries, kept, striped=shards > 1, packing=own_packing)
        return SoFar(jax.tree.map(put, so_far.results, results), cache)

    nothing = jnp.zeros((share // parts, target.config.layer.width), jnp.float32)
    outline, _ = jax.eval_shape(run, nothing, jnp.int32(0), cache)
    empty = jax.tree.map(lambda like: jnp.zeros((parts, *like.shape), like.dtype), outline)
    stacked, cache = run_pipeline(stage, keep, parts, nothing, SoFar(empty, cache), placement)

    results = join_stages(TokenResults._make(lax.collapse(x, 0, 2) for x in stacked), placement)
    hidden, features = target.outputs(results.streams, feature_layers, placement)
    return Pass(hidden[None], features[None], results.routes[None], entries=()), cache
