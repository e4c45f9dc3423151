"""Cuts a pass into micro-batches for the pipeline, and puts the results together again."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.models.block import Block
from jspec.models.cache import map_rows
from jspec.models.model_cache import ModelCache, ModelEntries
from jspec.parallel.mesh import Placement, Tree
from jspec.parallel.pipeline import Turn, run_pipeline


class TokenResults(NamedTuple):
    """What one device's layers make of each token. The pipeline holds them packed, and not flat."""

    output: Float[Array, "places width"]
    streams: Float[Array, "places wanted width"]  # those asked for; zero if another stage holds them
    routes: Int[Array, "places layers k"]


StageOutput = tuple[TokenResults, ModelEntries]
RunStage = Callable[[Array, Block, ModelCache, ModelEntries | None], StageOutput]


def through_stages(
    run: RunStage, x: Float[Array, "places width"], block: Block, cache: ModelCache, placement: Placement
) -> StageOutput:
    """Micro-batches are groups of rows or, when the rows are few, consecutive stretches of tokens.

    A stretch of tokens sees those before it through the scratch area. That is valid for prompts and trees alike,
    because no token attends to a later one.
    """
    packing = block.packing
    axis, parts = packing.pipeline_cut(len(x), placement)
    x = packing.in_runs(x)

    def run_packed(x: Array, block: Block, cache: ModelCache, scratch: ModelEntries | None) -> StageOutput:
        results, entries = run(lax.collapse(x, 0, 2), block, cache, scratch)
        return jax.tree.map(block.packing.in_runs, results), entries

    def stage(received: Array, turn: Turn, so_far: StageOutput) -> tuple[Array, StageOutput]:
        index = turn.number

        def cut(array: Array) -> Array:
            extent = array.shape[axis] // parts
            return lax.dynamic_slice_in_dim(array, index * extent, extent, axis)

        inputs = jnp.where(placement.index("pipeline") == 0, cut(x), received)
        _, all_entries = so_far
        part = block.replace(positions=cut(block.positions), mask=cut(block.mask), spans=jax.tree.map(cut, block.spans))
        if axis == 0:
            part = part.replace(key_positions=cut(block.key_positions), packing=packing.of_rows(index, parts))
            results, entries = run_packed(inputs, part, map_rows(cut, cache), None)
        else:
            part = part.replace(scratch_slot=index * inputs.shape[1], packing=packing.of_tokens(parts))
            results, entries = run_packed(inputs, part, cache, all_entries)
        return results.output, (results, entries)

    def keep(so_far: StageOutput, turn: Turn, part: StageOutput) -> StageOutput:
        """What a stage writes before its first turn, that turn overwrites. After its last it repeats the last."""
        all_results, all_entries = so_far
        results, entries = part
        if axis == 0:  # otherwise they are the whole scratch area already
            entries = _insert(all_entries, entries, turn.number, axis=1)
        return _insert(all_results, results, turn.number, axis), entries

    outline = jax.eval_shape(lambda: run_packed(x, block.replace(packing=packing.as_one_group()), cache, None))
    empty = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), outline)
    nothing = jnp.zeros_like(jnp.split(x, parts, axis)[0])
    packed, entries = run_pipeline(stage, keep, parts, nothing, empty, placement)
    results = TokenResults._make(lax.collapse(array, 0, 2) for array in packed)
    return join_stages(results, placement), entries


def join_stages(results: TokenResults, placement: Placement) -> TokenResults:
    """Gives every stage all streams, each from the one stage that holds it, and the routes of all layers."""
    routes = results.routes
    if routes.size:
        routes = placement.gather(routes, "pipeline", 1)
    return TokenResults(results.output, placement.sum(results.streams, "pipeline"), routes)


def _insert(whole: Tree, part: Tree, index: Array, axis: int) -> Tree:
    def insert_array(old: Array, new: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(old, new, index * new.shape[axis], axis)

    return jax.tree.map(insert_array, whole, part)
