"""Serves `compare.py`: one greedy generation with transformers for each line of JSON on standard input.

It imports nothing from jspec, so it can run in another environment.
"""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM


class Clock:
    """A streamer that notes when each batch of tokens arrives. The first batch is the prompt."""

    def __init__(self) -> None:
        self.arrivals: list[tuple[float, int]] = []

    def put(self, tokens: Any) -> None:
        self.arrivals.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass


def main(model: str, drafter: str, dtype: str) -> None:
    target, assistant = (AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for name in (model, drafter))
    modes = {"plain": {}, "assisted": {"assistant_model": assistant}, "lookup": {"prompt_lookup_num_tokens": 3}}
    for line in sys.stdin:
        request, clock = json.loads(line), Clock()
        prompt = torch.tensor([request["prompt"]])
        target.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request["max_new_tokens"],
            do_sample=False,
            streamer=clock,
            **modes[request["mode"]],
        )
        # The first pass reads the prompt, so neither its time nor its tokens count as decoding.
        began, first, *later = clock.arrivals
        decoding = {"tokens": sum(count for _, count in later), "seconds": clock.arrivals[-1][0] - first[0]}
        print(json.dumps(decoding | {"prompt_tokens": began[1], "prefill_seconds": first[0] - began[0]}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
