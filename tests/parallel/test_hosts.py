"""Two real processes on loopback, with one CPU device each."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading

import pytest

import jspec
from jspec.parallel import hosts


@contextlib.contextmanager
def two_processes(*arguments, program=("-m", "jspec.generate"), **environment):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num-processes", "2", "--process-id"]
    command = [sys.executable, *program, *map(str, arguments), *cluster]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | environment
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment}
    processes = [subprocess.Popen([*command, str(index)], text=True, **options) for index in range(2)]
    deadlines = [threading.Timer(240, process.kill) for process in processes]  # a hang must fail, not wait
    for deadline in deadlines:
        deadline.start()
    try:
        yield processes
    finally:
        for deadline in deadlines:
            deadline.cancel()
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["data=2", "tensor=2"])
def test_two_processes_give_the_result_of_one(chat_model, tmp_path, mesh):
    prompts = ["Hi", "Tell me a story", "Why?"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    settings = "--max-new-tokens", 12, "--temperature", 1, "--seed", 3, "--json", "--mesh", mesh
    arguments = "--model", chat_model, "--drafter", chat_model, "--prompts", tmp_path / "prompts.txt", *settings
    with two_processes(*arguments, JSPEC_CACHE=str(tmp_path / "cache")) as both:
        (out, err), (nothing, _) = (process.communicate() for process in both)
    assert [process.returncode for process in both] == [0, 0], err
    expected = jspec.LLM(chat_model).generate(prompts, max_new_tokens=12, temperature=1, seed=3)
    assert [json.loads(line)["tokens"] for line in out.splitlines()] == [result.tokens for result in expected]
    assert nothing == ""


TWO_CALLS = """
import sys, jax, jspec
from jspec.parallel import hosts
hosts.connect(sys.argv[3], 2, int(sys.argv[-1]))
compiled = []
def listen(event, seconds, fun_name="", **_):
    if event.endswith("backend_compile_duration") and fun_name in ("jit(prefill)", "jit(rounds)"):
        compiled.append(fun_name)
jax.monitoring.register_event_duration_secs_listener(listen)
print("result", jspec.LLM(sys.argv[1], mesh={"tensor": 2}).generate([3], max_new_tokens=4)[0].tokens, len(compiled))
"""


@pytest.mark.slow
def test_every_process_keeps_its_programs_and_all_compile_what_one_has_lost(chat_model, tmp_path):
    [expected] = jspec.LLM(chat_model).generate([3], max_new_tokens=4)

    def compiled():
        with two_processes(chat_model, program=("-c", TWO_CALLS), JSPEC_CACHE=str(tmp_path)) as both:
            outputs = [process.communicate() for process in both]
        [first], [second] = (re.findall(r"result (.*) (\d+)", out) for out, _ in outputs)
        assert first == second, outputs
        assert first[0] == str(expected.tokens)
        return int(first[1])

    assert [compiled(), compiled()] == [2, 0]
    os.truncate(max(tmp_path.rglob("*.jspec"), key=lambda path: path.stat().st_size), 9)
    assert compiled() == 1


def test_jaxs_own_cache_is_refused_where_it_would_deadlock(monkeypatch):
    monkeypatch.setattr(hosts.jax, "process_count", lambda: 2)
    with pytest.raises(ValueError, match="unset JAX_COMPILATION_CACHE_DIR"):
        hosts.check_compilation_cache()


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "how"), [(0, signal.SIGKILL), (1, signal.SIGTERM)])
def test_when_one_is_killed_the_other_ends_with_an_error(chat_model, tmp_path, victim, how):
    (tmp_path / "prompts.txt").write_text("Hi\n" * 10_000)
    with two_processes("--model", chat_model, "--prompts", tmp_path / "prompts.txt", "--json", "--ignore-eos") as both:
        assert json.loads(both[0].stdout.readline())["tokens"]
        both[victim].send_signal(how)
        _, err = both[1 - victim].communicate(timeout=4 * hosts.HEARTBEAT_SECONDS)
    assert both[1 - victim].returncode != 0
    assert "another process has ended" in err or "Terminating process" in err  # jax's own watchdog may be first


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_processes": 2}, "give all of"),
        ({"coordinator": "localhost", "num_processes": 2, "process_id": 0}, "HOST:PORT"),
        ({"coordinator": "localhost:1234", "num_processes": 2, "process_id": 2}, "process_id=2 is out of range"),
    ],
)
def test_bad_settings_are_refused_before_connecting(settings, message):
    with pytest.raises(ValueError, match=message):
        hosts.connect(**settings)
