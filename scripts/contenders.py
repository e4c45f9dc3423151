"""jspec, transformers and llama.cpp behind one call: greedy decoding of the same token ids, timed by each itself."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jspec
from jspec.benchmark import profile, transformers_worker


class Timing(NamedTuple):
    tokens: int  # after the first
    decode_seconds: float
    prefill_seconds: float


Contender = Callable[[list[list[int]], int], Timing]  # a batch runs to the limit, past any end of text

DRAFT = "--spec-type draft-simple --spec-draft-n-max {} --spec-draft-p-min {}"
BOTH = "--spec-type ngram-simple,draft-simple --spec-draft-n-max {}"
MATCH = " --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
LLAMA_FLAGS = {  # to try, for each mode
    "plain": [""],
    "draft model": [DRAFT.format(*x) for x in [(2, 0), (3, 0), (3, 0.5), (7, 0.6)]],
    "n-gram": ["--spec-type ngram-simple" + MATCH.format(*x) for x in [(1, 2), (2, 3), (3, 5)]],
    "both": [BOTH.format(3), *((BOTH + MATCH).format(*x) for x in [(2, 3, 3), (3, 3, 5), (3, 4, 7)])],
}


def ours(llm: jspec.LLM, prompts: list[list[int]], limit: int) -> Timing:
    with profile.metered(llm) as spent:
        results = llm.generate(prompts, max_new_tokens=limit, temperature=0, ignore_eos=len(prompts) > 1)
    return Timing(sum(result.decoded for result in results), spent["decode_seconds"], spent["prefill_seconds"])


@contextlib.contextmanager
def transformers(command: list[str]) -> Iterator[Callable[[str, list[list[int]], int], Timing]]:
    """Yields a contender that takes a mode first."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def run(mode: str, prompts: list[list[int]], limit: int) -> Timing:
            assert worker.stdout is not None
            print(transformers_worker.request(mode, prompts[0], limit), end="", file=worker.stdin, flush=True)
            if not (answer := worker.stdout.readline()):
                raise OSError(f"the transformers worker has ended: does {command[0]} have torch and transformers?")
            return Timing(**json.loads(answer))

        yield run


class Listening(NamedTuple):
    process: subprocess.Popen
    port: int

    def ask(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}/{path}", body and json.dumps(body).encode()) as response:
            return response.read()


@contextlib.contextmanager
def listening(command: list[str], *, quiet: bool = True) -> Iterator[Listening]:
    """Starts a server on a free port of the loopback address, and waits until it is healthy."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL if quiet else None) as process:
        server = Listening(process, port)
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    server.ask("health")
                    break
                time.sleep(0.2)
            else:
                raise OSError(f"this ended with status {process.returncode}: {' '.join(command)}")
            yield server
        finally:
            process.terminate()


def llama_command(server: str, arguments: list[str], rows: int, length: int, threads: int) -> list[str]:
    sizes = ["--parallel", str(rows), "--ctx-size", str(rows * length), "--threads", str(threads), "--cache-ram", "0"]
    return [server, "--offline", *sizes, *arguments]


@contextlib.contextmanager
def llama_cpp(server: str, arguments: list[str], rows: int, length: int, threads: int) -> Iterator[Contender]:
    """A server of its own on the loopback address, which sleeps between requests."""

    def complete(limit: int, cached: bool, slot: int, prompt: list[int]) -> dict[str, Any]:
        body = {"prompt": prompt, "n_predict": limit, "temperature": 0, "ignore_eos": rows > 1}
        return json.loads(running.ask("completion", body | {"cache_prompt": cached, "id_slot": slot}))["timings"]

    def run(prompts: list[list[int]], limit: int) -> Timing:
        if rows == 1:
            t = complete(limit, False, 0, prompts[0])
            return Timing(t["predicted_n"] - 1, t["predicted_ms"] / 1e3, t["prompt_ms"] / 1e3)
        # The server mixes prefill with decoding, so the prompts are read first. Then each token takes one step.
        with ThreadPoolExecutor(rows) as pool:
            began = time.perf_counter()
            list(pool.map(partial(complete, 1, False), range(rows), prompts))
            read = time.perf_counter()
            tokens = sum(t["predicted_n"] for t in pool.map(partial(complete, limit, True), range(rows), prompts))
        return Timing(tokens, time.perf_counter() - read, read - began)

    with listening(llama_command(server, arguments, rows, length, threads)) as running:
        yield run
