"""What the prefix cache, pages, packed prefill, threads and refilling gain. Resident memory is read on Linux."""

import argparse
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import jspec
from jspec.benchmark.profile import cache_traffic, metered
from jspec.benchmark.prompts import PROMPTS
from pallas_kernels.timing import elapsed, race, take_turns


def ids(length: int, rows: int = 1) -> list[list[int]]:
    return random.integers(100, 1000, (rows, max(1, length // args.shrink))).tolist()


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def timed(llm: jspec.LLM, calls: list, **options: object) -> Iterator[tuple[float, int]]:
    """A lap for each call's prompts: its seconds, and the tokens that it prefilled."""
    for prompts in calls:
        llm.warm_up(prompts, **options)
        with metered(llm) as spent:
            seconds = elapsed(llm.generate, prompts, ignore_eos=True, **options)
        yield seconds, spent["prefilled"]


def chat() -> None:
    on, off = uncached(prefix_cache=True), uncached()
    system = on.tokenizer.decode(on.tokenizer.encode(" ".join(PROMPTS * 12))[: 1500 // args.shrink])
    messages = [{"role": "system", "content": system}]
    for question in PROMPTS[:3]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": on.generate(messages, max_new_tokens=16)[0].text})
    messages.append({"role": "user", "content": PROMPTS[3]})

    def turn(llm: jspec.LLM) -> Iterator[tuple[float, jspec.Result]]:
        llm.warm_up(messages, max_new_tokens=16)
        seconds = elapsed(next, stream := llm.stream(messages, max_new_tokens=16))
        list(stream)
        yield seconds, stream.result

    [(fast, a)], [(slow, b)] = take_turns({"on": turn(on), "off": turn(off)}).values()
    print(f"turn 4, {a.stats.cached_tokens} of {a.stats.prompt_tokens} tokens cached, equal: {a.tokens == b.tokens};")
    print(f"  the first token after {fast:.2f} s against {slow:.2f} s, {slow / fast:.1f}x")


def samples() -> None:
    contenders = {n: timed(uncached(), [ids(1500)], n=n, temperature=1, max_new_tokens=8) for n in (1, 8)}
    for n, [(seconds, prefilled)] in take_turns(contenders).items():
        print(f"n={n}: {prefilled} tokens prefilled, {seconds:.1f} s")


def memory() -> None:
    llm, prompts = uncached(batch_size=64), ids(4000) + ids(30, 63)
    llm.warm_up(prompts, max_new_tokens=32)
    before, dense = resident(), 64 * cache_traffic(target, len(prompts[0]) + 32)
    growth = max(resident() for _ in llm.results(prompts, max_new_tokens=32, ignore_eos=True)) - before
    print(f"one long prompt among 63: {llm.usage.peak_cache_bytes / 1e6:.0f} MB of pages,", end=" ")
    print(f"{growth / 1e6:.0f} MB more resident; 64 rows of the longest would take {dense / 1e6:.0f} MB")


def packing() -> None:
    llm, cases = uncached(), {"many": ids(20, 64), "one": ids(1280)}
    laps = take_turns({name: timed(llm, [prompts] * 2, max_new_tokens=1) for name, prompts in cases.items()})
    (many, _), (one, _) = map(min, laps.values())
    print(f"prefill: 64 short prompts in {many:.1f} s, as many tokens in one in {one:.1f} s, ratio {many / one:.2f}")


def threads() -> None:
    llm, prompts = uncached(), ids(20, 8)
    answer = partial(llm.generate, max_new_tokens=32, ignore_eos=True)
    for rows in (1, 2, 4, 8):
        llm.warm_up(prompts[:rows], max_new_tokens=32)
    with ThreadPoolExecutor(8) as pool:
        ways = {"together": lambda: list(pool.map(answer, prompts)), "apart": lambda: list(map(answer, prompts))}
        together, apart = race({name: partial(elapsed, way) for name, way in ways.items()}, 1).values()
    print(f"eight threads: {together:.1f} s, and {apart:.1f} s one after another, {apart / together:.1f}x")


def refilling() -> None:
    llm, prompts = uncached(batch_size=8), ids(16, 32)
    llm.warm_up(prompts, max_new_tokens=256)

    def seconds(rows: int, limits: np.ndarray) -> float:
        groups = limits.reshape(-1, rows)
        return sum(elapsed(llm.generate, prompts[:rows], max_new_tokens=x, ignore_eos=True) for x in groups)

    for law in (np.linspace, np.geomspace):
        turns = random.permutation(law(8, 256, 64).astype(int) // args.shrink + 1).reshape(2, 32)
        fixed, refilled = map(sum, take_turns({n: map(partial(seconds, n), turns) for n in (8, 32)}).values())
        print(f"answers of {law.__name__}(8, 256): {fixed:.0f} s in fixed batches of 8, {refilled:.0f} s refilled")
    for count in (24, 240):
        most = max(resident() for _ in llm.results(ids(16, count), max_new_tokens=8))
        print(f"{count} prompts: at most {most / 1e6:.0f} MB resident")


PARTS = {part.__name__: part for part in (memory, chat, samples, packing, threads, refilling)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS)[:-1], help="by default, all but refilling")
parser.add_argument("--shrink", type=int, default=1, help="divide the lengths of the prompts by this, for a trial")
args, random = parser.parse_args(), np.random.default_rng(0)
target = jspec.load_model(args.model)
uncached = partial(jspec.LLM, target, prefix_cache=False, cache_tokens=16_384)
for name in args.parts:
    PARTS[name]()
