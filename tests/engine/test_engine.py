"""Many callers, one engine."""

import asyncio
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import jspec
from jspec.engine import capacity
from jspec.engine.admission import Admission
from jspec.methods.vanilla import Vanilla
from jspec.parallel import traits
from tests.engine.test_prefixes import GEMMA
from tests.helpers import assert_greedy, perturbed, random_model, random_prompts
from tests.scheduling import fixed

QUESTIONS = [f"Question {seed}. " * (1 + seed) for seed in range(8)]
OPTIONS = {"max_new_tokens": 60, "temperature": 1.0, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(chat_model):
    llm = jspec.LLM(chat_model, "ngram", batch_size=4)
    for count in (1, 2, 4):
        llm.warm_up(["Hi"] * count)
    return llm


@pytest.fixture(scope="module")
def solo(llm):
    return [llm.generate(QUESTIONS[seed], seed=seed, **OPTIONS)[0] for seed in range(8)]


@pytest.mark.slow
@pytest.mark.smoke
def test_threads_that_stream_and_cancel_at_random_get_their_solo_tokens(llm, solo, monkeypatch):
    together, decode = [], llm.runner.decode
    monkeypatch.setattr(llm.runner, "decode", lambda rows, *x: together.append(len(rows)) or decode(rows, *x))

    def caller(seed):
        luck, ends = random.Random(seed), Counter()
        for _ in range(6):
            ask = luck.choice([llm.stream, llm.submit])
            answer, text, patience = ask(QUESTIONS[seed], seed=seed, **OPTIONS), "", luck.choice([1, 2, 99])
            for count, piece in enumerate(answer, 1):
                text += piece
                if count == patience:
                    (answer.close if ask == llm.stream else answer.cancel)()
            result = answer.result if ask == llm.stream else answer.result()
            if result is None:
                assert solo[seed].text.startswith(text)
                continue
            assert (result.tokens, result.text) == (solo[seed].tokens[: len(result.tokens)], text)
            assert (result.finish_reason == "length") == (len(result.tokens) == 60)
            ends[result.finish_reason] += 1
        return ends

    with ThreadPoolExecutor(8) as pool:
        assert set(sum(pool.map(caller, range(8)), Counter())) == {"length", "cancelled"}
    assert max(together) == 4
    llm.engine.wait(lambda: not llm.engine.busy)
    assert llm.usage.cache_bytes == 0


def test_tasks_await_iterate_and_cancel(llm, solo):
    def ask(seed):
        return llm.submit(QUESTIONS[seed], seed=seed, **OPTIONS)

    async def read(seed):
        return "".join([piece async for piece in ask(seed)])

    async def main():
        task = asyncio.ensure_future(endless := llm.submit("Hi", **OPTIONS | {"max_new_tokens": 240}))
        await asyncio.sleep(0)
        task.cancel()
        return await asyncio.gather(*map(ask, range(4)), *map(read, range(4, 8)), endless)

    *answers, cancelled = asyncio.run(main())
    assert [result.tokens for result in answers[:4]] == [result.tokens for result in solo[:4]]
    assert answers[4:] == [result.text for result in solo[4:]]
    assert cancelled.finish_reason == "cancelled"


def test_a_running_stream_goes_on_between_the_chunks_of_a_long_prompt(llm):
    stream, progress = llm.stream("Hi", **OPTIONS), []
    next(stream)
    [running] = llm.engine.sequences
    llm.engine.submit(sequences := llm._sequences(random_prompts(200), {"max_new_tokens": 1}))
    sequences[0].listener = lambda: progress.append(len(running.tokens))
    llm.engine.wait(lambda: sequences[0].finished)
    stream.close()
    assert len(set(progress)) == len(progress) == 7


def test_a_failure_reaches_every_caller_and_leaves_the_llm_usable(llm, solo, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(llm.runner, "decode", lambda *_: 1 / 0)
        for request in [llm.submit("Hi", **OPTIONS) for _ in range(3)]:
            with pytest.raises(ZeroDivisionError):
                request.result()
    assert llm.submit(QUESTIONS[0], seed=0, **OPTIONS).result().tokens == solo[0].tokens


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, GEMMA], ids=["whole", "windows"])
def test_no_order_of_events_leaks_a_page_or_changes_a_token(changes, monkeypatch):
    monkeypatch.setitem(traits.BY_PLATFORM, "cpu", traits.CPU._replace(page=8))
    monkeypatch.setattr(capacity, "ROW_BUCKETS", (4,))
    target, events, stems = random_model(**changes), Counter(), random_prompts(60, 60)
    llm = fixed(target, Vanilla(perturbed(target), draft_tokens=2), batch_size=4, cache_tokens=112)
    engine, release = llm.engine, Admission.release
    monkeypatch.setattr("jspec.engine.pace.LONGEST_STEP_SECONDS", 0)  # one round a step, so that no clock has a say

    def counted(self, sequence):
        events["preempted"] += not sequence.finished
        release(self, sequence)

    monkeypatch.setattr(Admission, "release", counted)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.sequences = []

        @rule(
            stem=st.integers(0, 5),
            length=st.integers(1, 60),
            ending=st.lists(st.integers(0, 31), max_size=3),
            count=st.integers(0, 45),
            n=st.integers(1, 3),
        )
        def submit(self, stem, length, ending, count, n):
            texts = stems + [sequence.tokens.tolist()[-60:] for sequence in self.sequences[-4:]]
            prompt = texts[stem % len(texts)][:length] + ending
            engine.submit(sequences := llm._sequences([prompt], {"max_new_tokens": count, "n": n, "temperature": 0}))
            self.sequences += sequences

        @precondition(lambda self: self.sequences)
        @rule(index=st.integers(0, 99))
        def cancel(self, index):
            engine.cancel([self.sequences[index % len(self.sequences)]])

        @rule(count=st.integers(1, 12))
        def step(self, count):
            for _ in range(count):
                engine.step()
                self.every_page_is_in_one_place()

        @invariant()
        def every_page_is_in_one_place(self):
            for kind, pool in enumerate(engine.admission.pools[0] if engine.admission.pools else []):
                tables = [x.pages.table[kind] for x in engine.admission.running.values()]
                assert pool.users == Counter(page for table in tables for page in table.tolist() if page >= 0)
                assert sorted([*pool.free, *pool.kept, *pool.users]) == list(
                    range(engine.admission.sizes.paging.pages[kind])
                )
                events["shared"] += max(pool.users.values(), default=0) > 1
                events["evicting"] += not pool.free

        def teardown(self):
            engine.wait(lambda: not engine.busy)
            self.every_page_is_in_one_place()
            assert llm.usage.cache_bytes == 0
            for sequence in self.sequences:
                assert sequence.error is None
                assert sequence.cancelled or len(sequence.tokens) == sequence.max_length
                assert_greedy(target, sequence.prompt, sequence.answer)
                events.update(cancelled=sequence.cancelled, reused=(sequence.cached_tokens or 0) > 8)

    chosen = settings(max_examples=25, stateful_step_count=25, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(Machine, settings=chosen)
    assert min(events[name] for name in ("preempted", "shared", "evicting", "cancelled", "reused")) >= 5, events


@pytest.mark.slow
def test_a_task_in_another_thread_is_served_after_the_main_one_has_ended():
    script = """
import asyncio, threading, jspec, jspec.testing
llm = jspec.LLM(jspec.testing.tiny_model())
llm.warm_up([1])
async def serve():
    threading.main_thread().join()
    print(len((await llm.submit([1], max_new_tokens=5)).tokens))
threading.Thread(target=asyncio.run, args=[serve()]).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=600) == "5\n"
