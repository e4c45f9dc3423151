"""Prints the seconds of one plain step in transformers, on random weights. It runs as a process of its own, first,
because jspec never imports PyTorch and the two would compete for the device's memory."""

import json
import sys
import time
from typing import Any


def main(raw: dict[str, Any], length: int, steps: int) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and length > 128:
        sys.exit("PyTorch has no GPU here")
    with torch.device(device):
        model: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(**raw), dtype=getattr(torch, raw["dtype"]))
    prompt = torch.randint(raw["vocab_size"], (1, length), device=device)

    def seconds(tokens: int) -> float:
        began = time.perf_counter()
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **limits).cpu()
        return time.perf_counter() - began

    model.eval()
    many, one = (min(seconds(tokens) for _ in range(3)) for tokens in (steps + 1, 1))
    print((many - one) / steps)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
