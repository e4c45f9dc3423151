"""Cuts a pass into micro-batches for the pipeline, and puts the results together again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jspec.models.block import Block
from jspec.models.cache import map_rows
from jspec.models.unlike import Cache
from jspec.parallel.mesh import Placement
from jspec.parallel.pipeline import micro_batches, run_pipeline


class Stage(NamedTuple):
    """What one device's layers make of some tokens."""

    output: Float[Array, "rows tokens width"]
    streams: Float[Array, "rows tokens wanted width"]  # those asked for; zero if another stage holds them
    routes: Int[Array, "rows tokens layers k"]
    entries: Any


RunStage = Callable[[Array, Block, Cache, Any], Stage]


def through_stages(
    run: RunStage, x: Float[Array, "rows tokens width"], block: Block, cache: Cache, placement: Placement
) -> Stage:
    """Micro-batches are groups of rows or, when the rows are few, consecutive runs of tokens.

    A run of tokens sees the runs before it through the scratch area. That is valid for prompts and trees alike,
    because no token attends to a later one.
    """
    rows, tokens, _ = x.shape
    by_rows, by_tokens = (micro_batches(size, rows * tokens, placement) for size in (rows, tokens))
    axis, count = (0, by_rows) if by_rows >= by_tokens else (1, by_tokens)
    if block.packing is not None:
        axis, count = 0, block.packing.groups

    def stage(x: Array, index: ArrayLike, whole: Stage) -> tuple[Array, Stage]:
        def part(array: Array) -> Array:
            extent = array.shape[axis] // count
            return lax.dynamic_slice_in_dim(array, index * extent, extent, axis)

        def insert(old: Any, new: Any, axis: int = axis) -> Any:
            write = lax.dynamic_update_slice_in_dim
            return jax.tree.map(lambda a, b: write(a, b, index * b.shape[axis], axis), old, new)

        own = block.replace(positions=part(block.positions), mask=part(block.mask), count=None)
        if axis == 0:
            own = own.replace(key_positions=part(block.key_positions), packing=jax.tree.map(part, block.packing))
            out = run(x, own, map_rows(part, cache), None)
            return out.output, Stage._make([*insert(whole[:-1], out[:-1]), insert(whole.entries, out.entries, 1)])
        if block.offsets is not None:
            width = own.positions.shape[1]
            own = own.replace(offsets=(block.offsets - index * width).clip(0, width))
        out = run(x, own.replace(scratch_slot=index * (tokens // count)), cache, whole.entries)
        return out.output, Stage._make([*insert(whole[:-1], out[:-1]), out.entries])

    uncut = block.replace(packing=block.packing and block.packing.replace(group_rows=len(cache.length), capacity=rows))
    empty = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(run, x, uncut, cache, None))
    whole = run_pipeline(stage, jnp.stack(jnp.split(x, count, axis)), empty, placement)
    # Each stream comes from the one stage that holds it.
    streams = placement.sum(whole.streams, "pipeline")
    routes = placement.gather(whole.routes, "pipeline", 2) if whole.routes.size else whole.routes
    return whole._replace(streams=streams, routes=routes)
