"""One call for every contender in a comparison, jspec behind that call, and a way to start a server."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jspec
from jspec.benchmark import profile


class Workload(NamedTuple):
    """A batch of prompts. Each gets exactly `new_tokens`, since the end of text is banned, and no cut-off applies."""

    prompts: list[list[int]]
    new_tokens: int
    temperature: float = 0.0

    @property
    def is_prefill(self) -> bool:
        return self.new_tokens == 1

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))


class Timing(NamedTuple):
    """By the contender's own clock: of the prompts for a prefill, and else of the tokens after the first pass."""

    tokens: int
    seconds: float


Contender = Callable[[Workload], Timing]


def speed(timings: Sequence[Timing]) -> float:
    """Tokens a second, over all the timings."""
    return sum(timing.tokens for timing in timings) / sum(timing.seconds for timing in timings)


def jspec_options(workload: Workload) -> dict[str, Any]:
    options: dict[str, Any] = {"max_new_tokens": workload.new_tokens, "min_new_tokens": workload.new_tokens}
    if workload.temperature:  # or the model's generation config could add cut-offs
        options |= {"top_k": 0, "top_p": 1, "min_p": 0}
    return options | {"temperature": workload.temperature}


def time_jspec(llm: jspec.LLM, salt: str, workload: Workload) -> Timing:
    """A drafter that learns knows only the earlier answers that had this salt."""
    with profile.metered(llm) as spent:
        results = llm.generate(workload.prompts, cache_salt=salt, **jspec_options(workload))
    if workload.is_prefill:
        return Timing(spent["prefilled"], spent["prefill_seconds"])
    return Timing(sum(result.decoded for result in results), spent["decode_seconds"])


def warm_up_jspec(llm: jspec.LLM, rehearsal: Workload, measured: Sequence[Workload]) -> None:
    """Compiles for the measured workloads without running them, and rehearses until the survey of costs is over."""
    for workload in [rehearsal, *measured]:
        llm.warm_up(workload.prompts, **jspec_options(workload))
    time_jspec(llm, "rehearsal", rehearsal)
    while any(curve.survey for curve in llm.runner.schedules._curves.values()):
        time_jspec(llm, "rehearsal", rehearsal)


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


def llama_sizes(rows: int, length: int, threads: int) -> list[str]:
    """Flags that llama.cpp's server and ik_llama.cpp's both take. Neither then keeps prompts outside its slots."""
    return ["--parallel", str(rows), "--ctx-size", str(rows * length), "--threads", str(threads), "--cache-ram", "0"]


def llama_command(server: str, arguments: list[str], rows: int, length: int, threads: int) -> list[str]:
    return [server, "--offline", *llama_sizes(rows, length, threads), *arguments]
