"""`python -m jspec.serve` under load: many clients for minutes beside `LLM.generate`, and a few beside llama-server.

Decoding is greedy, and runs to each request's limit. Every request has a salt of its own, so nobody gains from cached
prefixes. Every rate is tokens over the time on the wall, prefill included. Resident memory is read on Linux.
"""

import argparse
import asyncio
import contextlib
import itertools
import mmap
import os
import random
import shlex
import statistics
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import clients
import contenders
from clients import Job, Tally

import jspec
from jspec.text.prompt_files import read_prompts
from jspec.text.prompts import encode
from pallas_kernels.timing import take_turns

SOAK_CLIENTS = 64
PEER_CLIENTS = 8
LEAVING_SHARE = 0.1
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}


class Question(NamedTuple):
    prompt: Any
    limit: int
    leaves_after: int | None


def questions(count: int) -> list[Question]:
    """The file's prompts over and over, with limits from half to one and a half of --max-new-tokens."""
    prompts = [entry.prompt for entry in read_prompts(args.prompts)]
    generator = random.Random(0)
    made = []
    for prompt in itertools.islice(itertools.cycle(prompts), count):
        limit = generator.randint(args.max_new_tokens // 2, args.max_new_tokens * 3 // 2)
        leaves = generator.random() < LEAVING_SHARE
        made.append(Question(prompt, limit, limit // 2 if leaves else None))
    return made


def settings() -> dict[str, Any]:
    """Of the server and of `LLM` alike."""
    given = {name: getattr(args, name) for name in ("model", "drafter", "quantize", "batch_size", "cache_tokens")}
    return {name: value for name, value in given.items() if value is not None}


def our_server() -> contextlib.AbstractContextManager[contenders.Listening]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings().items()]
    return contenders.listening([sys.executable, "-m", "jspec.serve", *flags], quiet=False)


def salt() -> str:
    return uuid.uuid4().hex


def resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def generate_rate(llm: jspec.LLM, asked: list[Question]) -> float:
    """Where a client would leave, the answer ends."""
    prompts = [question.prompt for question in asked]
    limits = [question.leaves_after or question.limit for question in asked]
    llm.warm_up(prompts, max_new_tokens=limits, **GREEDY)
    began = time.perf_counter()
    results = llm.generate(prompts, max_new_tokens=limits, cache_salt=[salt() for _ in asked], **GREEDY)
    return sum(len(result.tokens) for result in results) / (time.perf_counter() - began)


def chats(asked: list[Question], seconds: float) -> Iterator[Job]:
    end = time.perf_counter() + seconds
    for prompt, limit, leaves_after in itertools.cycle(asked):
        if time.perf_counter() > end:
            return
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body = {"model": args.model, "messages": messages, "max_tokens": limit, "cache_salt": salt(), **GREEDY}
        yield Job("/v1/chat/completions", body, leaves_after)


async def watched_load(server: contenders.Listening, jobs: Iterator[Job]) -> tuple[Tally, list[float]]:
    """Also returns the server's resident memory, four times a second."""
    megabytes = []
    loading = asyncio.create_task(clients.load(server.port, jobs, SOAK_CLIENTS))
    while not loading.done():
        megabytes.append(resident_megabytes(server.process.pid))
        await asyncio.wait([loading], timeout=0.25)
    return loading.result(), megabytes


def report_failures(failures: list[str]) -> None:
    print(f"  {len(failures)} failures")
    for failure, count in Counter(failures).most_common(5):
        print(f"    {count} times: {failure}")


def soak() -> None:
    asked = questions(args.requests)
    llm = jspec.LLM(**settings())
    generate_rate(llm, asked[: llm.batch_size])  # touches its memory, and lets a scheduler measure its costs
    with our_server() as server:
        before = generate_rate(llm, asked)
        used = time.process_time()
        tally, megabytes = asyncio.run(watched_load(server, chats(asked, 60 * args.minutes)))
        used = time.process_time() - used
        after = generate_rate(llm, asked)
        gauges = [line for line in server.ask("metrics").decode().splitlines() if "num_requests_" in line]

    print(f"{SOAK_CLIENTS} clients for {tally.seconds:.0f} s, on {used / tally.seconds:.1%} of a core:")
    print(f"  {tally.finished} answers, and {tally.disconnected} clients that left in mid-answer")
    report_failures(tally.failures)
    quarters = [megabytes[len(megabytes) * part // 4 : len(megabytes) * (part + 1) // 4 + 1] for part in range(4)]
    print("  the most resident memory in each quarter:", ", ".join(f"{max(part):.0f}" for part in quarters), "MB")
    print("  afterwards:", "; ".join(line for line in gauges if not line.startswith("#")))
    print(f"  exit status after SIGTERM: {server.process.returncode}")
    share = tally.rate / statistics.mean([before, after])
    print(f"  {tally.rate:.1f} tokens/s, {share:.1%} of generate's: {before:.1f} before, and {after:.1f} after")


def peer() -> None:
    """Both get the same token ids, so that no template differs."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    asked = [(encode(question.prompt, tokenizer), question.limit) for question in questions(args.turn_requests)]
    length = max(len(ids) + limit for ids, limit in asked) + 1

    def turn(server: contenders.Listening, count: int, is_ours: bool) -> Tally:
        def job(ids: list[int], limit: int) -> Job:
            uncached = {"cache_salt": salt()} if is_ours else {"cache_prompt": False}
            return Job("/v1/completions", {"model": args.model, "prompt": ids, "max_tokens": limit} | uncached | GREEDY)

        return asyncio.run(clients.load(server.port, itertools.starmap(job, asked[:count]), PEER_CLIENTS))

    def turns(server: contenders.Listening, is_ours: bool) -> Iterator[Tally]:
        """The first is short, and is not timed."""
        for count in [PEER_CLIENTS] + [len(asked)] * args.turns:
            yield turn(server, count, is_ours)

    program, weights = args.llama_cpp
    arguments = ["--model", weights, *shlex.split(args.llama_flags)]
    command = contenders.llama_command(program, arguments, PEER_CLIENTS, length, os.cpu_count() or 1)
    with our_server() as ours, contenders.listening(command) as theirs:
        tallies = take_turns({"jspec": turns(ours, True), "llama-server": turns(theirs, False)})

    print(f"{PEER_CLIENTS} clients, in {args.turns} turns of {len(asked)} requests:")
    rates = {}
    for name, [first, *timed] in tallies.items():
        rates[name] = sum(tally.tokens for tally in timed) / sum(tally.seconds for tally in timed)
        print(f"{name}: {rates[name]:.1f} tokens/s; by turn,", ", ".join(f"{tally.rate:.1f}" for tally in timed))
        report_failures([failure for tally in [first, *timed] for failure in tally.failures])
    if rates["llama-server"]:
        print(f"jspec over llama-server: {rates['jspec'] / rates['llama-server']:.2f}x")


PARTS = {"soak": soak, "peer": peer}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=PARTS)
parser.add_argument("--prompts", required=True, metavar="FILE")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--drafter", help="jspec's; by default, none")
parser.add_argument("--quantize", choices=["int8", "int4"], help="jspec's target; give llama.cpp Q8_0 or Q4_0")
parser.add_argument("--batch-size", type=int)
parser.add_argument("--cache-tokens", type=int, default=16_384, help="memory grows until the pool has been filled once")
parser.add_argument("--max-new-tokens", type=int, default=128, help="the mean of the requests' limits")
parser.add_argument("--minutes", type=float, default=5, help="soak: for how long clients send requests")
parser.add_argument("--requests", type=int, default=240, help="soak: what generate is timed on, and the clients repeat")
parser.add_argument("--llama-cpp", nargs=2, metavar=("SERVER", "MODEL"), help="peer: llama-server, and a GGUF file")
parser.add_argument("--llama-flags", default="", help="peer: more of its flags, as in --llama-flags='--kv-unified'")
parser.add_argument("--turns", type=int, default=3, help="peer: for each server")
parser.add_argument("--turn-requests", type=int, default=32, help="peer: in each turn")
args = parser.parse_args()
if args.part == "peer" and not args.llama_cpp:
    parser.error("peer needs --llama-cpp")
PARTS[args.part]()
