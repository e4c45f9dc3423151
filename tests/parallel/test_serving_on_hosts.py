"""`python -m jspec.serve` as two real processes on loopback."""

import contextlib
import json
import os
import re
import signal
import time
from pathlib import Path

import httpx2
import pytest

import jspec
from jspec.parallel import hosts
from tests.parallel.test_hosts import two_processes

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

SEEDED = {"temperature": 1, "seed": 3, "ignore_eos": True}
LONG = 200


@contextlib.contextmanager
def serving(model):
    arguments = "--model", model, "--served-model-name", "toy", "--mesh", "tensor=2", "--batch-size", 2, "--port", 0
    with two_processes(*arguments, program=("-m", "jspec.serve")) as both:
        address = re.search(r"http://127\.0\.0\.1:\d+", both[0].stdout.readline())
        assert address, both[0].communicate()
        with httpx2.Client(base_url=address[0], timeout=200, trust_env=False) as client:
            yield both, client


def body(prompt, max_tokens, **more):
    messages = [{"role": "user", "content": prompt}]
    return {"model": "toy", "messages": messages, "max_tokens": max_tokens, "return_token_ids": True} | SEEDED | more


def ask(client, *arguments, **more):
    return client.post("/v1/chat/completions", json=body(*arguments, **more))


@contextlib.contextmanager
def streaming(client, prompt):
    """Yields the lists of tokens as they come."""
    with client.stream("POST", "/v1/chat/completions", json=body(prompt, LONG, stream=True)) as response:
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: {"))
        choices = (choice for event in events for choice in json.loads(event)["choices"])
        yield (choice["token_ids"] for choice in choices if choice.get("token_ids"))


def cpu_seconds(process):
    user, system = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize("signalled", [[1, 0], [0]])
def test_process_0_serves_the_tokens_of_one_process_and_sigterm_ends_both(chat_model, signalled):
    llm = jspec.LLM(chat_model)
    [expected] = llm.generate("Hi", max_new_tokens=LONG, **SEEDED)
    with serving(chat_model) as (both, client):
        with streaming(client, "This client leaves") as pieces:
            next(pieces)
            assert ask(client, "Hi", 12).json()["choices"][0]["token_ids"] == expected.tokens[:12]
        assert ask(client, "Hi", 12, logit_bias={"100000": 1}).status_code == 400

        with streaming(client, "Hi") as pieces:
            tokens = next(pieces)
            for index in signalled:
                both[index].send_signal(signal.SIGTERM)
            tokens += [token for piece in pieces for token in piece]
        outputs = [process.communicate() for process in both]
    assert tokens == expected.tokens
    assert [process.returncode for process in both] == [0, 0], outputs


def test_a_long_idle_time_costs_nothing_and_constraints_and_scores_follow_it(chat_model):
    with serving(chat_model) as (both, client):
        before = sum(map(cpu_seconds, both))
        time.sleep(2 * hosts.HEARTBEAT_SECONDS)
        assert sum(map(cpu_seconds, both)) - before < 0.05 * 2 * hosts.HEARTBEAT_SECONDS

        with streaming(client, "Hi") as pieces:
            tokens = next(pieces)
            echo = {"model": "toy", "prompt": [5, 6, 7], "max_tokens": 1, "echo": True, "logprobs": 1}
            [scored] = client.post("/v1/completions", json=echo).json()["choices"]
            digits = ask(client, "Hi", 12, ignore_eos=False, structured_outputs={"regex": "[0-9]{5}"}).json()
            tokens += [token for piece in pieces for token in piece]
        llm = jspec.LLM(chat_model)
        assert scored["logprobs"]["token_logprobs"][1:3] == pytest.approx(llm.score([5], [6, 7])[0], abs=1e-4)
        assert re.fullmatch("[0-9]{5}", digits["choices"][0]["message"]["content"])
        assert tokens == llm.generate("Hi", max_new_tokens=LONG, **SEEDED)[0].tokens

        both[1].kill()
        with contextlib.suppress(httpx2.TransportError):  # jax's own watchdog may be first
            assert ask(client, "Hi", 12).status_code >= 500
        assert both[0].wait(4 * hosts.HEARTBEAT_SECONDS) != 0
