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

import numpy as np
import pytest

import jspec
from jspec.parallel import hosts
from jspec.runtime import host_caches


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
    assert len(list(tmp_path.glob("cache/*/compiled-*/jit_advance-*-cache"))) == 2


TWO_PROGRAMS = """
import sys, jax, numpy as np
from jspec.parallel import hosts
from jspec.runtime import disk_cache
hosts.connect(sys.argv[2], 2, int(sys.argv[-1]))
disk_cache.keep_compilations()
hits = []
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_hits") and hits.append(event))
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
x = hosts.to_devices(np.array([3, 4]), jax.NamedSharding(mesh, jax.P("x")))
for function in (jax.numpy.sum, jax.numpy.prod):
    print("result", jax.jit(function)(x), len(hits))
"""


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["JSPEC_CACHE", "JAX_COMPILATION_CACHE_DIR"])
def test_every_process_keeps_its_programs_and_all_compile_what_one_has_lost(variable, tmp_path):
    def loaded():
        with two_processes(program=("-c", TWO_PROGRAMS), **{variable: str(tmp_path)}) as both:
            outputs = [process.communicate() for process in both]
        first, second = (re.findall(r"result (\d+) (\d+)", out) for out, _ in outputs)
        assert first == second, outputs
        assert [result for result, _ in first] == ["7", "12"], outputs
        return [int(hits) for _, hits in first]

    assert [loaded(), loaded()] == [[0, 0], [1, 2]]
    [program] = tmp_path.glob("*/compiled-1-of-2/jit_sum-*-cache")
    os.truncate(program, 9)
    assert loaded() == [0, 1]


@pytest.mark.parametrize(
    ("history", "usable", "kept"),
    [(5, True, True), (6, True, False), (5, False, True)],
    ids=["same", "apart", "broken"],
)
def test_a_folder_is_trusted_only_beside_those_that_it_was_filled_with(history, usable, kept, tmp_path, monkeypatch):
    def with_another(own):
        return (
            (np.array([own[0], history]), np.stack([own[1]] * 2)) if isinstance(own, tuple) else np.array([own, usable])
        )

    monkeypatch.setattr(host_caches.multihost_utils, "process_allgather", with_another)
    (tmp_path / "history").write_text("5")
    (program := tmp_path / "jit_sum-0a-cache").touch()
    assert host_caches.reconcile(tmp_path, True) == usable
    assert program.exists() == kept == ((tmp_path / "history").read_text() == "5")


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
