"""How the engine behaves under change: a stream's pauses, a drafter that does not pay, and ten minutes of mixed use."""

import argparse
import dataclasses
import itertools
import os
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil

import jspec
from jspec.benchmark.profile import metered
from jspec.methods.vanilla import Vanilla
from jspec.models.transformer import Transformer
from jspec.models.weights import map_tensors, to_tensors

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "A shop sells 14 pens a day. How many does it sell in 3 weeks?",
    "Give me three tips for sleeping better.",
    "Explain recursion to a child.",
    "Write a short poem about rain.",
    "What is the capital of Peru, and what is it known for?",
    "Summarise the plot of Hamlet.",
]
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string", "maxLength": 20}}, "required": ["answer"]}
OPTIONS = [
    {},
    {"top_p": 0.9, "top_k": 40},
    {"repetition_penalty": 1.2},
    {"logit_bias": {28: -5}},
    {"min_new_tokens": 8},
    {"logprobs": "sampled", "top_logprobs": 5},
    {"regex": "[A-Z][a-z ]{5,40}\\."},
    {"json_schema": SCHEMA},
    {"choices": ["yes", "no"]},
    {"stop": ["."]},
]


def wait_for_the_compiler() -> None:
    while any(thread.name == "jspec-compiler" for thread in threading.enumerate()):
        time.sleep(0.1)


def pause(args: argparse.Namespace) -> None:
    """The longest gap in a stream while newcomers bring each kind of option and fill the batch, from an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JSPEC_CACHE"] = cache
        llm = jspec.LLM(args.model, args.drafter)
        stream = llm.submit(PROMPTS[0], max_new_tokens=8000, ignore_eos=True)
        pieces = iter(stream)
        next(pieces)

        def newcomers() -> None:
            for options in OPTIONS:
                llm.generate(PROMPTS[1], max_new_tokens=16, temperature=0.8, **options)
            requests = [
                llm.submit(prompt, max_new_tokens=32, temperature=0.8, **options)
                for prompt, options in zip(PROMPTS * 3, itertools.cycle(OPTIONS))
            ]
            for request in requests:
                request.result()
            llm.warm_up(PROMPTS * 2, regex="a")
            llm.generate(PROMPTS * 2, max_new_tokens=32, regex="[a-z ]+")
            stream.cancel()

        arrivals = threading.Thread(target=newcomers)
        arrivals.start()
        times = [time.perf_counter(), *(time.perf_counter() for _ in pieces)]
        arrivals.join()
        gaps = np.diff(times)
        ending = stream.result().finish_reason
        print(f"{len(gaps)} pieces in {gaps.sum():.0f} s, ending with {ending!r}")
        print(f"the median gap is {np.median(gaps):.3f} s, and the longest {gaps.max():.2f} s")
        wait_for_the_compiler()  # before its folder goes


def useless_drafter(target: Transformer) -> Vanilla:
    """Two of the target's layers, with a shuffled embedding."""
    config = dataclasses.replace(target.config, windows=target.config.windows[:2])
    tensors = to_tensors(target)
    tensors["embed_tokens.weight"] = np.random.default_rng(0).permutation(tensors["embed_tokens.weight"])
    small = Transformer(config, target.dtype, target.placement)
    return Vanilla(map_tensors(lambda name, _: jax.numpy.asarray(tensors[name]), small), draft_tokens=7)


def useless(args: argparse.Namespace) -> None:
    """Decoding with a drafter that is never right, and with n-gram, over plain decoding."""
    target = jspec.load_model(args.model)
    drafters = {"plain": None, "useless": useless_drafter(target), "n-gram": "ngram"}
    for rows in (1, 8):
        llms = {
            name: jspec.LLM(target, drafter, batch_size=rows, prefix_cache=False) for name, drafter in drafters.items()
        }
        speeds: dict[str, list[float]] = {name: [] for name in llms}
        for lap in range(args.laps + 1):
            for name, llm in llms.items():
                with metered(llm) as spent:
                    llm.generate((PROMPTS * 2)[lap % 8 :][:rows], max_new_tokens=64, ignore_eos=True)
                speeds[name].append(spent["tokens"] / spent["decode_seconds"])
            wait_for_the_compiler()
        plain = np.array(speeds.pop("plain")[1:])
        ratios = ", ".join(f"{name} {np.median(own[1:] / plain):.2f}" for name, own in speeds.items())
        print(f"batch {rows}: plain {np.median(plain):.0f} tokens/s, {ratios}")


def soak(args: argparse.Namespace) -> None:
    """Eight clients with mixed options, who cancel now and then, while the weights are replaced by equal ones."""
    llm = jspec.LLM(args.model, args.drafter)
    weights = jspec.load_model(args.model)
    cases = [
        (prompt, {"max_new_tokens": 32, "temperature": 0.8, "seed": seed, **options})
        for seed, (prompt, options) in enumerate(zip(PROMPTS * 5, itertools.cycle(OPTIONS)))
    ]
    solo = [llm.generate(prompt, **options)[0] for prompt, options in cases]
    deadline = time.monotonic() + 60 * args.minutes

    def client(seed: int) -> Counter[str]:
        choices = random.Random(seed)
        counts = Counter[str]()
        while time.monotonic() < deadline:
            index = choices.randrange(len(cases))
            request = llm.submit(cases[index][0], **cases[index][1])
            if choices.random() < 0.2:
                next(iter(request), None)
                request.cancel()
            result = request.result()
            cancelled = result.finish_reason == "cancelled"
            expected = solo[index].tokens[: len(result.tokens)] if cancelled else solo[index].tokens
            counts.update(results=1, cancelled=cancelled, different=result.tokens != expected)
            counts.update(across_an_update=bool(result.stats.weights_changed_at))
        return counts

    resident = []
    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, seed) for seed in range(8)]
        while time.monotonic() < deadline:
            time.sleep(15)
            resident.append(psutil.Process().memory_info().rss / 1e6)
            llm.update_weights(weights)
    totals = {name: sum(client.result()[name] for client in clients) for name in clients[0].result()}
    print(totals, f"with {len(resident)} updates")
    quarters = np.array_split(resident, 4)
    print("resident MB, by quarter:", [round(statistics.median(quarter)) for quarter in quarters])


PARTS = {"pause": pause, "useless": useless, "soak": soak}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=PARTS)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--drafter", default="ngram")
parser.add_argument("--laps", type=int, default=8)
parser.add_argument("--minutes", type=float, default=10)
arguments = parser.parse_args()
PARTS[arguments.part](arguments)
