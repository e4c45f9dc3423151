"""Which size each pass of prefill takes, and who waits for the large one. Nothing here compiles."""

import contextlib

import numpy as np
import pytest

from jspec.engine.device import Readiness
from jspec.engine.engine import Engine
from jspec.engine.sequence import Sequence, Status
from tests.engine.stand_in import VOCAB, StandIn
from tests.engine.test_host import BIASED, assert_solo, finish, steps, submitted

LARGE = 64  # and the stand-in's small pass holds 16


def prompt(length):
    return np.random.default_rng(length).integers(0, VOCAB, length).tolist()


def engine_with(readiness=Readiness.READY):
    device = StandIn(pages=128, large_pass=LARGE)
    device.large_pass_readiness = readiness
    return Engine(device), device


def passes(device):
    return [(large, sum(chunk.tokens for chunk in chunks)) for large, chunks in device.passes]


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([10], [(False, 10)]),
        ([32], [(False, 16), (False, 16)]),
        ([33], [(True, 33)]),
        ([150], [(True, 64), (True, 64), (False, 16), (False, 6)]),
        ([12, 13, 14], [(True, 39)]),
        ([20, 5, 6], [(False, 16), (False, 15)]),
    ],
)
def test_a_pass_is_large_if_more_than_half_of_it_is_filled(lengths, expected):
    engine, device = engine_with()
    sequences = [Sequence(prompt(length), length + 4) for length in lengths]
    engine.submit(sequences)
    finish(engine)
    assert passes(device) == expected
    assert bool(device.told_of_large_pass) == expected[0][0], "it compiles only when it is of use"
    assert_solo(*sequences)


def test_cached_tokens_fill_no_pass():
    engine, device = engine_with()
    submitted(engine, prompt(60), new=1)
    finish(engine)
    submitted(engine, [*prompt(60), 1, 2], new=1)
    finish(engine)
    assert passes(device) == [(True, 60), (False, 3)]


def test_a_long_prompt_takes_small_passes_while_the_large_one_compiles():
    engine, device = engine_with(Readiness.COMPILING)
    [sequence] = submitted(engine, prompt(160), new=4)
    steps(engine, 2)
    device.finish_large_pass()
    finish(engine)
    assert passes(device) == [(False, 16), (False, 16), (True, 64), (True, 64)]
    assert sequence.compile_seconds == 0
    assert_solo(sequence)


@pytest.mark.parametrize("outcome", [Readiness.READY, Readiness.FAILED])
def test_only_a_long_repeatable_call_waits_for_it(outcome):
    engine, device = engine_with(Readiness.COMPILING)
    [long] = submitted(engine, prompt(65), new=4, repeatable=True)
    [short] = submitted(engine, prompt(20), new=4, repeatable=True)
    engine.wait(lambda: short.finished)
    assert long.status is Status.WAITING

    device.passes.clear()
    engine.waiting_for_the_compiler = lambda: device.finish_large_pass(outcome) or contextlib.nullcontext()
    finish(engine)
    body = [(True, 64)] if outcome is Readiness.READY else [(False, 16)] * 4
    assert passes(device) == [*body, (False, 1)]
    assert_solo(long, short)


def test_a_running_row_does_not_wait_for_the_large_pass_of_a_newcomers_program():
    engine, device = engine_with()
    [running] = submitted(engine, prompt(65), new=150, repeatable=True, streamed=True)
    steps(engine, 4)
    device.large_pass_readiness = Readiness.COMPILING
    engine.waiting_for_the_compiler = pytest.fail
    [newcomer] = submitted(engine, **BIASED)
    finish(engine)
    assert_solo(running, newcomer)


def test_a_repeatable_prompts_last_token_takes_a_small_pass_as_it_will_when_the_rest_is_cached():
    engine, device = engine_with()
    sequences = [Sequence(prompt(length), length + 4, repeatable=True) for length in (20, 200, 45, 50, 55)]
    engine.submit(sequences)
    finish(engine)
    in_large_passes = [chunk for large, chunks in device.passes if large for chunk in chunks]
    assert sum(chunk.tokens for chunk in in_large_passes) > 250
    assert all(chunk.start + chunk.tokens < chunk.sequence.prompt_length for chunk in in_large_passes)
    assert_solo(*sequences)
