"""The cost curve: times rounds of the very loop that will decode, with the scheduler pinned to each choice in turn."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jspec.decoding.jobs import Job, Shape
from jspec.decoding.scheduler import NO_PASS, Costs, Ladder, Scheduler
from jspec.decoding.state import State
from jspec.models.cache import KVCache
from jspec.parallel import hosts

SECONDS, FEWEST_TURNS, MOST_TURNS = 8.0, 3, 21
LAG = 16  # tokens that the drafter has yet to read when a turn starts


def kind_of_sampling(job: Job) -> tuple[bool, ...]:
    """Greedy, sampled, or sampled with a cut-off. Each has a curve of its own."""
    s: Any = job.sampling
    return s.temperature > 0, s.temperature > 0 and (s.top_k > 0 or s.top_p < 1)


def unmeasured(ladder: Ladder, depth: int) -> Scheduler:
    return Scheduler.start(ladder, Costs(np.ones(len(ladder.sizes)), np.zeros(depth + 1)))


def measure(
    allocate: Callable[[list[Job]], State],
    advance: Callable[[State, Scheduler, int], tuple[State, Any]],
    shape: Shape,
    ladder: Ladder,
    depth: int,
    like: Job,
    vocab: int,
) -> Costs:
    """Every row samples as `like` does, and is half as long as it can be. Choices take turns, since speeds drift."""
    # Each is a number of rounds, a depth and a size. A call without rounds shows what the call itself costs.
    # Drafting alone follows a pass, as it does in earnest, so that the processor's caches are as cold.
    passes = [(1, depth * (size != ladder.plain), size) for size in range(len(ladder.sizes))]
    choices = [(0, 0, 0), (1, 1, NO_PASS), passes[0], (2, 1, NO_PASS), *passes[1:], (2, depth, NO_PASS)]
    scheduler = unmeasured(ladder, depth)

    def turn() -> list[float]:
        state, seconds = stand_in(allocate, shape, like, vocab, shape.slots // 2 - LAG), []
        for rounds, *pinned in choices:
            state, _ = advance(state, scheduler, 0)  # pays for freeing what the call before has used
            began = time.perf_counter()
            state, _ = advance(state, scheduler.pin(*pinned), rounds)
            seconds.append(time.perf_counter() - began)
        return seconds

    began, turns = time.perf_counter(), [turn() for _ in range(FEWEST_TURNS)]
    more = int(hosts.agree(np.int32(FEWEST_TURNS * (SECONDS / (time.perf_counter() - began) - 1))))
    turns += [turn() for _ in range(min(more, MOST_TURNS - FEWEST_TURNS))]
    totals = np.sum(turns, axis=1, keepdims=True)
    typical = np.median(turns / totals, axis=0) * np.median(totals)
    return curve(hosts.agree(typical.astype(np.float32)), depth, ladder.plain)


def curve(seconds: np.ndarray, depth: int, plain: int) -> Costs:
    """From the times of `measure`'s choices. Whatever the noise, more work is never taken to be cheaper."""
    behind, smallest, shallow, *others, deep = np.maximum(seconds[1:] - seconds[0], seconds[1:] / 100)
    drafts = np.linspace(shallow / 2, max(deep, shallow) / 2, depth)
    rounds = np.array([smallest, *others])
    passes = np.maximum(rounds - drafts[-1] * (np.arange(len(rounds)) != plain), rounds / 10)
    passes = np.maximum.accumulate(np.minimum(passes, np.where(np.arange(len(rounds)) < plain, passes[plain], np.inf)))
    return Costs(passes.tolist(), [0.0, *drafts.tolist()], float(max(behind - drafts[0], 0)) / LAG)


def stand_in(allocate: Callable[[list[Job]], State], shape: Shape, like: Job, vocab: int, length: int) -> State:
    """Rows of this length, without a prefill: what a cache holds does not change the time that it takes to read."""
    known = max(0, length - LAG)
    tails = np.random.default_rng(0).integers(0, vocab, (shape.rows, LAG)).tolist()
    prompts = [[0] * known + tail for tail in tails]
    state = allocate([dataclasses.replace(like, prompt=x, max_length=shape.slots, stop_tokens=()) for x in prompts])

    def lengthen(node: Any) -> Any:
        if not isinstance(node, KVCache):
            return node
        return node.replace(length=hosts.to_devices(np.full(node.length.shape, known, np.int32), node.length.sharding))

    memory = jax.tree.map(lengthen, state.memory, is_leaf=lambda node: isinstance(node, KVCache))
    return jax.block_until_ready(state.replace(memory=memory))
