"""Ctrl-C, in the library and in the command."""

import json
import signal
import subprocess
import sys

import pytest

import jspec
from jspec.serving import engine
from tests.helpers import assert_greedy, random_model, random_prompts


def test_an_interrupt_leaves_the_llm_usable(monkeypatch):
    llm, prompts = jspec.LLM(random_model(), batch_size=2), random_prompts(3, 9, 5)
    monkeypatch.setattr(jspec.llm, "BATCH_SECONDS", 0)
    calls, read = iter(range(3, -1, -1)), engine.read

    def interrupted(*arguments):
        if not next(calls, True):
            raise KeyboardInterrupt
        return read(*arguments)

    monkeypatch.setattr(engine, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompts, max_new_tokens=50)
    for prompt, result in zip(prompts, llm.generate(prompts, max_new_tokens=20), strict=True):
        assert_greedy(llm.target, prompt, result.tokens)


def test_an_interrupt_in_a_long_prompt_leaves_no_more_of_it_to_read(monkeypatch):
    llm, [prompt], read = jspec.LLM(random_model()), random_prompts(150), []
    llm.generate([prompt], max_new_tokens=4)

    def interrupted(fresh):
        read.append(fresh.cache.length.item())
        if len(read) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(engine.jax, "block_until_ready", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([prompt], max_new_tokens=4)
    monkeypatch.undo()
    assert read == [32, 64]
    assert_greedy(llm.target, prompt, llm.generate([prompt], max_new_tokens=4)[0].tokens)


def test_rows_that_finish_early_do_not_lengthen_the_wait_for_the_host(monkeypatch):
    """The host will wait for two and a half rounds, and every call ends after one."""
    llm, limits, clock = jspec.LLM(random_model(), batch_size=2), [], [0.0]
    advance = llm.engine.advance

    def timed(shape, state, scheduler, rounds, *rest):
        limits.append(rounds)
        clock[0] += jspec.llm.BATCH_SECONDS / 2.5
        return advance(shape, state, scheduler, rounds, *rest)

    monkeypatch.setattr(llm.engine, "advance", timed)
    monkeypatch.setattr(engine, "time", type("Clock", (), {"perf_counter": staticmethod(lambda: clock[0])}))
    llm.generate([[1]] * 20, max_new_tokens=2)
    assert limits == [1] + [2] * 9


@pytest.mark.slow
def test_an_interrupted_command_keeps_its_results(chat_model, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\n" * 20_000)
    # A test runner in the background may have been started with the signal ignored.
    script = "import runpy, signal; signal.signal(2, signal.default_int_handler); "
    script += "runpy.run_module('jspec.generate', run_name='__main__')"
    command = [sys.executable, "-c", script, "--model", chat_model, "--prompts", tmp_path / "prompts.txt", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        lines, errors = [first, *process.stdout], process.stderr.read()
    assert (process.returncode, errors.strip()) == (130, "")
    assert len(lines) < 20_000
    assert {json.loads(line)["text"] for line in lines} == {json.loads(first)["text"]}
