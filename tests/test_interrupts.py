"""Ctrl-C, in the library and in the command."""

import json
import signal
import subprocess
import sys

import pytest

import jspec
from jspec.engine.messages import Message
from tests.helpers import assert_greedy, random_model, random_prompts


def interrupt(monkeypatch, call):
    """While the host waits for the device, which by then has consumed the state."""
    calls, unpack = iter(range(call - 1, -1, -1)), Message.unpack_on_host

    def interrupted(*arguments):
        if not next(calls, True):
            raise KeyboardInterrupt
        return unpack(*arguments)

    monkeypatch.setattr(Message, "unpack_on_host", interrupted)


@pytest.mark.slow
def test_an_interrupt_leaves_the_llm_usable_and_the_work_of_others_whole(monkeypatch):
    llm, prompts = jspec.LLM(random_model(), batch_size=2), random_prompts(3, 9, 5)
    monkeypatch.setattr("jspec.engine.pace.LONGEST_STEP_SECONDS", 0)
    others = llm.results(prompts[:2], max_new_tokens=[2, 60])
    next(others)
    interrupt(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompts, max_new_tokens=50)
    results = [*llm.generate(prompts, max_new_tokens=20), next(others)]
    assert [len(result.tokens) for result in results] == [20, 20, 20, 60]
    for prompt, result in zip([*prompts, prompts[1]], results, strict=True):
        assert_greedy(llm.target, prompt, result.tokens)


@pytest.mark.slow
def test_an_interrupt_in_a_long_prompt_leaves_no_more_of_it_to_read(monkeypatch):
    llm, [prompt] = jspec.LLM(random_model(), batch_size=2), random_prompts(150)
    interrupt(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([prompt], max_new_tokens=4)
    assert_greedy(llm.target, [1], llm.generate([1], max_new_tokens=4)[0].tokens)
    assert (llm.usage.prefilled, llm.engine.busy) == (32 + 1, False)


@pytest.mark.slow
def test_an_interrupted_command_keeps_its_results(chat_model, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\n" * 20_000)
    command = [sys.executable, "-m", "jspec.generate", "--model", chat_model, "--json"]
    command += ["--prompts", tmp_path / "prompts.txt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        lines, errors = [first, *process.stdout], process.stderr.read()
    assert (process.returncode, errors.strip()) == (130, "")
    assert len(lines) < 20_000
    assert {json.loads(line)["text"] for line in lines} == {json.loads(first)["text"]}
