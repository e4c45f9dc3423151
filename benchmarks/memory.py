"""The peak resident memory of one generation on a CPU, against the bytes of the weights and caches that it holds."""

import resource
import sys

import jax

import jspec


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", drafter: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
) -> None:
    llm = jspec.LLM(model, drafter)
    held = 0
    for _ in llm.stream("Why is the sky blue?"):
        held = held or sum({array.unsafe_buffer_pointer(): array.nbytes for array in jax.live_arrays()}.values())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"weights and caches {held / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, ratio {peak / held:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
