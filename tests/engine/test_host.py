"""The host's state machine, against a stand-in for the programs. Nothing here compiles."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from jspec.engine import pace
from jspec.engine.engine import Engine
from jspec.engine.sequence import Sequence, Status
from jspec.engine.sizes import DoesNotFit
from tests.engine.stand_in import VOCAB, WINDOW, StandIn, solo

BIASED = {"biases": [(1, 1.0, 9)]}
STEMS = np.random.default_rng(0).integers(0, VOCAB, (2, 60)).tolist()


def submitted(engine, prompt=(1, 2, 3), new=100, n=1, **settings):
    sequences = [Sequence(prompt, len(prompt) + new, key=(0, sample), **settings) for sample in range(n)]
    engine.submit(sequences)
    return sequences


def steps(engine, count):
    for _ in range(count):
        engine.step()


def finish(engine):
    for _ in range(5000):
        if not engine.busy:
            return
        engine.step()
    raise AssertionError("the engine makes no progress")


def assert_solo(*sequences):
    assert [sequence.answer for sequence in sequences] == [solo(sequence) for sequence in sequences]


def test_the_host_imports_no_jax():
    subprocess.run(
        [sys.executable, "-c", "import sys, jspec.engine.engine; assert 'jax' not in sys.modules"], check=True
    )


@pytest.mark.parametrize(
    "device",
    [
        {},
        {"windows": (None, WINDOW)},
        {"shards": 2, "rows": 6},
        {"snapshots": 4},
        {"drafter_resumes": False},
        {"large_pass": 48, "windows": (None, WINDOW), "shards": 2, "rows": 6},
    ],
    ids=["whole", "windows", "shards", "recurrent", "replaying", "large"],
)
def test_no_order_of_events_leaks_a_page_or_changes_a_token(device):
    events = Counter()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.device = StandIn(**device)
            self.engine, self.sequences = Engine(self.device), []

        @rule(
            stem=st.integers(0, 5),
            length=st.integers(1, 60),
            ending=st.lists(st.integers(0, VOCAB - 1), max_size=3),
            new=st.integers(0, 45),
            n=st.integers(1, 3),
            extras=st.sampled_from([{}, {}, BIASED, {"stop_tokens": [7]}, {"repeatable": True}, {"streamed": True}]),
        )
        def submit(self, stem, length, ending, new, n, extras):
            texts = [text[:length] for text in STEMS] + [x.tokens.tolist()[-60:] for x in self.sequences[-4:]]
            self.sequences += submitted(self.engine, texts[stem % len(texts)] + ending, new, n, **extras)

        @precondition(lambda self: self.sequences)
        @rule(index=st.integers(0, 99))
        def cancel(self, index):
            self.engine.cancel([self.sequences[index % len(self.sequences)]])

        @precondition(lambda self: self.engine.admission.running)
        @rule()
        def change_the_weights(self):
            with self.engine.changing_weights(of_target=True):
                events["swapped"] += bool(self.engine.sequences)

        @rule(count=st.integers(1, 12))
        def step(self, count):
            for _ in range(count):
                self.engine.step()
                self.everything_is_in_one_place()

        @invariant()
        def everything_is_in_one_place(self):
            admission = self.engine.admission
            running = list(admission.running.values())
            assert Counter([*running, *admission.waiting]) == Counter(list(self.engine.sequences))
            assert all(x.status is Status.WAITING and x.pages is None for x in admission.waiting)
            assert all(x.status in (Status.PREFILLING, Status.DECODING) and x.unread >= 0 for x in running)
            for pools in admission.pools:
                for kind, pool in enumerate(pools):
                    tables = [x.pages.table[kind] for x in running if x.pages.pools is pools]
                    assert pool.users == Counter(page for table in tables for page in table.tolist() if page >= 0)
                    assert sorted([*pool.free, *pool.kept, *pool.users]) == list(range(16))
                    events["shared"] += max(pool.users.values(), default=0) > 1
                    events["evicting"] += not pool.free

        def teardown(self):
            finish(self.engine)
            self.everything_is_in_one_place()
            assert self.engine.usage().cache_bytes == 0
            events.update(self.device.events)
            for sequence in self.sequences:
                expected = solo(sequence, self.device.paging.windows)
                assert sequence.error is None
                assert sequence.answer == (expected[: sequence.answer_length] if sequence.cancelled else expected)
                events.update(cancelled=sequence.cancelled, reused=(sequence.cached_tokens or 0) > 8)

    chosen = settings(max_examples=60, stateful_step_count=30, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(Machine, settings=chosen)
    wanted = ["resumed", "shared", "evicting", "cancelled", "reused", "copied", "swapped"]
    wanted += ["large"] * ("large_pass" in device)
    assert min(events[name] for name in wanted + ["restored"] * ("snapshots" in device)) >= 5, events


def test_the_next_step_is_dispatched_before_the_last_is_read():
    engine = Engine(device := StandIn())
    [sequence] = submitted(engine, STEMS[0][:20])
    finish(engine)
    assert device.log[:6] == [
        *("dispatch prefill", "dispatch prefill", "read prefill"),
        *("dispatch rounds", "read prefill", "dispatch rounds"),
    ]
    assert "read rounds, read rounds" not in ", ".join(device.log)
    assert_solo(sequence)


def test_those_who_can_run_go_on_while_a_newcomers_program_compiles():
    engine = Engine(device := StandIn(pages=64))
    running = submitted(engine, new=200, n=2, streamed=True)
    steps(engine, 3)
    device.is_slow = lambda sizes: True
    [newcomer], [plain] = submitted(engine, **BIASED), submitted(engine, [4], new=9)
    for _ in range(12):
        before = running[0].answer_length
        steps(engine, 2)
        assert running[0].answer_length > before
    assert (newcomer.status, plain.status) == (Status.WAITING, Status.FINISHED)
    device.finish_compiling()
    steps(engine, 6)
    assert newcomer.status is running[0].status is Status.DECODING
    finish(engine)
    assert_solo(*running, newcomer, plain)
    assert running[0].compile_seconds == 0


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_call_starts_on_any_program_unless_another_would_round_differently(repeatable):
    engine = Engine(device := StandIn(pages=64))
    submitted(engine, new=1)
    finish(engine)
    device.is_slow = lambda sizes: True
    engine.waiting_for_the_compiler = lambda: device.finish_compiling() or pytest.MonkeyPatch.context()
    sequences = submitted(engine, n=3, repeatable=repeatable)
    steps(engine, 3)
    assert device.sizes.rows == (4 if repeatable else 1)
    assert not device.compiling  # a brief call would not be worth it
    steps(engine, 9)
    device.finish_compiling()
    finish(engine)
    assert device.sizes.rows == 4
    assert_solo(*sequences)


def test_a_program_that_does_not_fit_fails_only_the_request_that_needs_it():
    engine = Engine(device := StandIn(pages=64))
    device.is_too_large = lambda sizes: sizes.biases > 0
    running = submitted(engine, n=2)
    steps(engine, 3)
    [refused], later = submitted(engine, **BIASED), submitted(engine, [4])
    finish(engine)
    assert isinstance(refused.error, DoesNotFit)
    assert_solo(*running, *later)


def test_requests_that_fit_only_apart_take_turns():
    engine = Engine(device := StandIn(pages=64))
    device.is_too_large = lambda sizes: sizes.biases > 0 and sizes.rows > 1
    running = submitted(engine, n=2)
    steps(engine, 3)
    [biased], later = submitted(engine, **BIASED), submitted(engine, [4], n=6)
    finish(engine)
    assert_solo(*running, biased, *later)


def test_rows_that_finish_early_do_not_lengthen_the_wait_for_the_host(monkeypatch):
    """The host will wait for two and a half rounds, and every step ends after one."""
    monkeypatch.setattr(pace, "LONGEST_STEP_SECONDS", 2.5 * 0.05)
    engine, limits = Engine(device := StandIn(rows=2)), []
    decode = device.decode
    device.decode = lambda sequences, rounds, least: limits.append(rounds) or decode(sequences, rounds, least)
    submitted(engine, new=2, n=20)
    finish(engine)
    assert (limits[0], max(limits)) == (1, 2)
