"""Times one greedy generation with transformers for each line of JSON on standard input.

It runs as a process of its own and imports nothing from jspec, so that PyTorch may be in another environment.
"""

import json
import sys
import time
from types import SimpleNamespace
from typing import Any


def command(model: str, drafter: str, dtype: str, python: str = sys.executable) -> list[str]:
    """`model` may be a config as JSON, for random weights on a GPU. -P keeps this folder's names from hiding others."""
    return [python, "-P", __file__, model, drafter, dtype]


def request(mode: str, prompt: list[int], tokens: int) -> str:
    return json.dumps([mode, prompt, tokens]) + "\n"


def main(model: str, drafter: str, dtype: Any) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if model.startswith("{"):
        config = AutoConfig.for_model(**json.loads(model))
        if not torch.cuda.is_available() and config.num_hidden_layers > 1:
            sys.exit("PyTorch has no GPU here")
        torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
        target: Any = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    else:
        target = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    assistant = None if drafter == "none" else AutoModelForCausalLM.from_pretrained(drafter, dtype=dtype)
    modes: Any = {"plain": {}, "assisted": {"assistant_model": assistant}, "lookup": {"prompt_lookup_num_tokens": 3}}
    arrivals: list[tuple[float, int]] = []  # of the prompt, and then of each pass's tokens
    clock = SimpleNamespace(put=lambda new: arrivals.append((time.perf_counter(), new.numel())), end=lambda: None)
    for mode, prompt, tokens in map(json.loads, sys.stdin):
        arrivals.clear()
        ids, settings = torch.tensor([prompt]), {"max_new_tokens": tokens, "do_sample": False, **modes[mode]}
        target.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings)
        # The first pass reads the prompt, so neither its time nor its tokens count as decoding.
        (began, _), (first, _), *later = arrivals
        decoding = {"tokens": sum(count for _, count in later), "decode_seconds": arrivals[-1][0] - first}
        print(json.dumps(decoding | {"prefill_seconds": first - began}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
