"""Refilling against fixed batches, on answers of 8 to 256 tokens. Then ten times the prompts. Prefill is included."""

import mmap
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jspec

ROWS, PROMPT = 8, list(range(100, 116))


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    llm, resident = jspec.LLM(model, batch_size=ROWS), []

    def seconds(limits: Sequence[int]) -> float:
        prompts, began = [PROMPT] * len(limits), time.perf_counter()
        for _ in llm.results(prompts, max_new_tokens=limits, ignore_eos=True):
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
        return time.perf_counter() - began

    laws = {"evenly spread": np.linspace(8, 256, 6 * ROWS), "even in their logarithm": np.geomspace(8, 256, 8 * ROWS)}
    for limit in (8, 256):
        llm.warm_up([PROMPT] * ROWS, max_new_tokens=limit)
    for name, law in laws.items():
        limits = np.random.default_rng(0).permutation(law.round().astype(int))
        groups = limits.reshape(-1, ROWS).tolist()
        before = sum(map(seconds, groups[::2]))  # half before and half after, since speeds drift
        refilled, fixed = seconds(limits.tolist()), before + sum(map(seconds, groups[1::2]))
        print(f"{len(limits)} lengths, {name}: {fixed:.0f} s fixed, {refilled:.0f} s refilled, {fixed / refilled:.2f}x")
    for count in (24, 240):
        resident.clear()
        print(f"{count} prompts: {seconds([8] * count):.1f} s, at most {max(resident) / 1e6:.0f} MB resident")


if __name__ == "__main__":
    main(*sys.argv[1:])
