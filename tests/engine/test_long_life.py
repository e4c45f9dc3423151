"""What a server asks of the engine over many requests, against the stand-in. Nothing here compiles."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest

from jspec.engine.engine import Engine
from tests.engine.stand_in import VOCAB, StandIn
from tests.engine.test_host import BIASED, assert_solo, finish, steps, submitted


def test_the_counts_follow_the_sequences_and_a_cancelled_one_leaves_the_queue_at_once():
    engine = Engine(StandIn(rows=4, pages=64))
    sequences = submitted(engine, n=7)
    assert (engine.running, engine.waiting) == (0, 7)
    steps(engine, 6)
    assert (engine.running, engine.waiting) == (4, 3)
    engine.cancel(sequences[-2:])
    engine.step()
    assert (engine.running, engine.waiting) == (4, 1)
    assert all(sequence.finished and not sequence.answer for sequence in sequences[-2:])
    finish(engine)
    assert (engine.running, engine.waiting) == (0, 0)
    assert_solo(*sequences[:-2])


def test_memory_does_not_grow_with_requests_or_salts():
    engine = Engine(device := StandIn())
    random = np.random.default_rng(0)

    def held_after(requests):
        for _ in range(requests // 2):
            kept, dropped = (
                submitted(engine, random.integers(0, VOCAB, 10).tolist(), 3, salt=random.bytes(32)) for _ in range(2)
            )
            engine.step()
            engine.cancel(dropped)
            finish(engine)
            assert_solo(*kept)
        device.log.clear()
        device.passes.clear()
        gc.collect()
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/jspec/engine/*")])
        return sum(trace.size for trace in traces.traces)

    tracemalloc.start()
    try:
        before = held_after(100)
        growth = held_after(300) - before
    finally:
        tracemalloc.stop()
    assert growth < 300 * 28  # less than an integer for each


def test_a_short_call_does_not_wait_for_all_of_a_long_one():
    engine = Engine(StandIn(rows=4, pages=64))
    long = submitted(engine, new=10, n=40)
    steps(engine, 6)
    [short] = submitted(engine, [4], new=10)
    engine.wait(lambda: short.finished)
    assert sum(sequence.finished for sequence in long) < 12


def test_after_a_take_over_others_neither_step_nor_cancel_and_a_failure_wakes_them():
    engine = Engine(StandIn())
    relayed = []
    engine.take_over(relayed.extend)
    [running] = submitted(engine)
    steps(engine, 3)
    [queued] = submitted(engine)

    def cancel_and_wait():
        engine.cancel([running])
        engine.wait(lambda: queued.finished)

    waiter = threading.Thread(target=cancel_and_wait, daemon=True)
    waiter.start()
    waiter.join(0.1)
    engine.abandon(error := OSError("gone"))
    waiter.join(10)
    assert not waiter.is_alive()
    assert [running.error, queued.error] == [error, error]
    assert relayed == [running]
    assert not running.cancelled
    assert not queued.answer


@pytest.mark.parametrize("is_running", [True, False])
def test_a_request_that_must_run_apart_holds_nobody_up_while_its_program_compiles(is_running):
    engine = Engine(device := StandIn(pages=64))
    device.is_too_large = lambda sizes: sizes.biases > 0 and sizes.rows > 1
    device.is_slow = lambda sizes: sizes.biases > 0
    earlier = submitted(engine, n=2)
    steps(engine, 3 if is_running else 200)
    [biased] = submitted(engine, **BIASED)
    later = submitted(engine, [4], new=5, n=2)
    for _ in range(200):
        if not all(sequence.finished for sequence in later):
            engine.step()
    assert_solo(*later)
    device.finish_compiling()
    finish(engine)
    assert_solo(*earlier, biased)
