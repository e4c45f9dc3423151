"""The peak resident memory of one generation on a CPU, against the bytes of the weights and caches that it holds."""

import resource
import sys

import jspec
from jspec.benchmark.profile import device_bytes


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", drafter: str = "ngram+HuggingFaceTB/SmolLM2-135M-Instruct"
) -> None:
    llm = jspec.LLM(model, drafter)
    [result] = llm.generate("Why is the sky blue?")
    tokens = result.stats.prompt_tokens + len(result.tokens)  # the rest of a cache is reserved, and never touched
    held = device_bytes((llm.target, llm.drafter)) + llm.engine.row_bytes(tokens)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"weights and caches {held / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, ratio {peak / held:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
