"""Where a case's time and memory go, and how near that is to what the device can do."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jspec.decoding.drafter import Drafter
from jspec.decoding.round import propose
from jspec.decoding.state import State
from jspec.models.cache import KVCache
from jspec.models.linear import Table
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement
from jspec.result import Result
from jspec.serving import capacity
from jspec.serving.engine import Engine
from jspec.serving.jobs import Job, Shape
from jspec.serving.programs import on_devices
from pallas_kernels.matmul import matmul
from pallas_kernels.timing import Stopwatch, race, stopwatch

PROBE_BYTES = 1 << 30  # far more than any cache of a processor
LAG = 16  # tokens that a drafter has yet to read in rows that stand in for real ones


def device_bytes(tree: Any) -> int:
    """Of arrays on the mesh, what one device holds."""
    arrays = [x for x in jax.tree.leaves(tree) if getattr(x, "sharding", None) is not None]
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def bandwidth_meter(placement: Placement) -> Callable[[], float]:
    """Measures the bytes a second that one device can read: the fastest of a sum and the products with a vector."""
    size = min(PROBE_BYTES, (capacity.free_bytes(placement) or PROBE_BYTES) // 4)
    inputs = {"x": jnp.ones((max(1, size // 4 // 4096), 4096), jnp.float32, device=placement.mesh.local_devices[0])}
    ways = {"sum": stopwatch(lambda x: x.sum(1), inputs), "product": stopwatch(lambda x: x @ x[0], inputs)}
    if placement.backend.is_native:
        ways["native"] = stopwatch(lambda x: matmul(x[:1], x, backend=placement.backend), inputs)
    return lambda: inputs["x"].nbytes / min(race(ways, 15).values())


@functools.cache
def bandwidth(placement: Placement) -> float:
    return bandwidth_meter(placement)()


def weight_traffic(model: Transformer) -> int | None:
    """What a pass reads of its weights on one device. For a mixture of experts, that depends on the routing."""
    if model.config.layer.experts:
        return None
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Table))
    return device_bytes([node for node in nodes if not isinstance(node, Table)])


def cache_traffic(model: Transformer) -> float:
    """For each position of each row, on average over the devices."""
    shards = model.placement.size("context")
    arrays = jax.tree.leaves(jax.eval_shape(lambda: model.empty_cache(1, shards).entries))
    return sum(x.size * x.dtype.itemsize for x in arrays) / shards / model.placement.row_shards


def bandwidth_share(model: Transformer, results: Sequence[Result], passes: int, seconds: float) -> float | None:
    """The least time in which the passes could read the model's weights and cache, over the time of decoding."""
    if (weights := weight_traffic(model)) is None or not seconds:
        return None
    lengths = [r.stats.prompt_tokens + np.cumsum(np.add(r.stats.accepted, 1)) for r in results]
    positions = np.mean([np.concatenate(lengths).clip(0, window).sum() for window in model.config.windows])
    return float(passes * weights + positions * cache_traffic(model)) / seconds / bandwidth(model.placement)


def peak_bytes(engine: Engine, shape: Shape) -> int:
    """On one device, by the compiler's account of the larger of prefill and the loop."""
    usage: list[Any] = [program.memory_analysis() for program in engine.compile(shape, ["admit", "advance"])]
    return max(m.argument_size_in_bytes + m.temp_size_in_bytes + m.generated_code_size_in_bytes for m in usage)


def memory(engine: Engine, shape: Shape, like: Job) -> dict[str, int]:
    """Without the room for longer rows that the native kernels reserve, and never touch."""
    rows, slots = shape.rows // engine.shards, engine.needed_slots([like])
    own = jax.eval_shape(lambda: engine.drafter.start(engine.target, rows, slots))
    untouched = (rows + 1) * (engine.row_bytes(shape.slots) - engine.row_bytes(slots))
    return {
        "peak_bytes": peak_bytes(engine, shape) - untouched,
        "drafter_bytes": device_bytes(engine.drafter) + sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(own)),
    }


def stand_in(engine: Engine, shape: Shape, like: Job, length: int) -> State:
    """Rows of this length, without a prefill: what a cache holds does not change the time that it takes to read."""
    known = max(0, length - LAG)
    tails = np.random.default_rng(0).integers(0, engine.target.config.vocab, (shape.rows, LAG)).tolist()
    jobs = [dataclasses.replace(like, prompt=[0] * known + x, max_length=shape.slots, stop_tokens=()) for x in tails]
    state = engine.allocate(shape, jobs)

    def lengthen(node: Any) -> Any:
        if not isinstance(node, KVCache):
            return node
        written = jax.tree.map(lambda x: _write_start(x, min(length + LAG, x.shape[3])), node.entries)
        return node.replace(entries=written, length=node.length + known)

    return jax.block_until_ready(jax.tree.map(lengthen, state, is_leaf=lambda node: isinstance(node, KVCache)))


@functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
def _write_start(cache: jax.Array, slots: int) -> jax.Array:
    """Pages that were never written all stand for one, which would be read from the processor's cache."""
    return cache.at[:, :, :, :slots].set(0)


def round_stopwatch(engine: Engine, shape: Shape, like: Job, length: int, rounds: int) -> Stopwatch:
    """Whole rounds of a fixed size, on rows of this length."""

    def lap() -> float:
        state, _ = engine.advance(shape, stand_in(engine, shape, like, length), None, 1)  # lets a drafter catch up
        began = time.perf_counter()
        state, _ = engine.advance(shape, state, None, rounds)
        seconds = time.perf_counter() - began
        if np.any(state.record.done):
            raise ValueError("a row ended early, so there is no time for a round: the logits may be NaN")
        return seconds / rounds

    return lap


def draft_seconds(engine: Engine, shape: Shape, like: Job, drafts: int = 4) -> float:
    """Of one proposal at the drafter's full depth."""
    state = stand_in(engine, shape, like, engine.needed_slots([like]) // 2)

    def on_device(target: Transformer, drafter: Drafter, state: State, count: Any) -> State:
        def draft(_: Any, state: State) -> State:
            # Tied to the turn before, so that the compiler cannot hoist a drafter that leaves its memory as it is.
            state = lax.optimization_barrier(state)
            state, proposal = propose(target, drafter, state, state.context, jnp.int32(drafter.draft_tokens))
            # Uses the draft, or the compiler would drop it.
            return state.replace(record=state.record.replace(rounds=proposal.tokens.sum(1)))

        return lax.fori_loop(0, count, draft, state)

    @functools.partial(jax.jit, donate_argnames="state")
    def program(models: Any, state: State, count: int) -> State:
        return on_devices(on_device, models, (state.specs(), PartitionSpec()), state.specs())(state, count)

    def lap(count: int) -> float:
        nonlocal state
        began = time.perf_counter()
        state = jax.block_until_ready(program((engine.target, engine.drafter), state, count))
        return time.perf_counter() - began

    seconds = race({"some": lambda: lap(drafts), "none": lambda: lap(0)})
    return max(0.0, seconds["some"] - seconds["none"]) / drafts
