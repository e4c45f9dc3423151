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
    """Those of a row's settings that change what a round costs."""
    s: Any = job.sampling
    penalised = (s.repetition_penalty, s.presence_penalty, s.frequency_penalty) != (1, 0, 0)
    return penalised, *(s.temperature > 0 and bool(x) for x in (True, job.coupled, s.top_k, s.top_p < 1))


def unmeasured(ladder: Ladder, depth: int) -> Scheduler:
    return Scheduler.start(ladder, Costs(np.ones(len(ladder.sizes)), np.zeros(depth + 1)))


def measure(
    allocate: Callable[[list[Job]], State],
    advance: Callable[[State, Scheduler, int], State],
    shape: Shape,
    ladder: Ladder,
    depth: int,
    like: Job,
    vocab: int,
) -> Costs:
    """Every row samples as `like` does, and is half as long as it can be. Choices take turns, since speeds drift."""
    known, random = max(0, shape.slots // 2 - 2 * LAG), np.random.default_rng(0)
    jobs = [
        dataclasses.replace(like, prompt=[0] * known + tail.tolist(), max_length=shape.slots, stop_tokens=())
        for tail in random.integers(0, vocab, (shape.rows, LAG))
    ]
    # Each is a number of rounds, a depth and a size. A call without rounds shows what the call itself costs.
    # Drafting alone follows a pass, as it does in earnest, so that the processor's caches are as cold.
    drafted = [(1, depth, size) for size in range(1, len(ladder.sizes))]
    choices = [(0, 0, 0), (1, 1, NO_PASS), *drafted, (1, 1, NO_PASS), (1, 0, 0), (1, depth, NO_PASS)]
    scheduler = unmeasured(ladder, depth)

    def turn() -> list[float]:
        state, seconds = _as_if_read(allocate(jobs), known), []
        for rounds, *pinned in choices:
            began = time.perf_counter()
            state = advance(state, scheduler.pin(*pinned), rounds)
            seconds.append(time.perf_counter() - began)
        return seconds

    began, turns = time.perf_counter(), [turn() for _ in range(FEWEST_TURNS)]
    more = int(hosts.agree(np.int32(FEWEST_TURNS * (SECONDS / (time.perf_counter() - began) - 1))))
    turns += [turn() for _ in range(min(more, MOST_TURNS - FEWEST_TURNS))]
    totals = np.sum(turns, axis=1, keepdims=True)
    typical = np.median(turns / totals, axis=0) * np.median(totals)
    return curve(hosts.agree(typical.astype(np.float32)), depth)


def curve(seconds: np.ndarray, depth: int) -> Costs:
    """From the times of `measure`'s choices. Whatever the noise, more work is never taken to be cheaper."""
    call, behind, *drafted, shallow, plain, deep = seconds
    step = max(plain - call, plain / 10)
    first = max(shallow - call, step / 1000)
    passes = np.maximum.accumulate([step, *(np.array(drafted) - deep)])
    drafts = np.linspace(first, max(deep - call, first), depth)
    return Costs(passes.tolist(), [0.0, *drafts.tolist()], float(max(behind - shallow, 0)) / LAG)


def _as_if_read(state: State, length: int) -> State:
    """Lengthens the drafter's caches without a prefill. What they hold does not change the time."""

    def lengthen(node: Any) -> Any:
        if not isinstance(node, KVCache):
            return node
        return node.replace(length=hosts.to_devices(np.full(node.length.shape, length, np.int32), node.length.sharding))

    memory = jax.tree.map(lengthen, state.memory, is_leaf=lambda node: isinstance(node, KVCache))
    return jax.block_until_ready(state.replace(memory=memory))
