"""What a long context, and a large cache that is nearly empty, add to a round. The caches are not prefilled."""

import sys

import jspec
from jspec.benchmark import profile
from jspec.decoding.jobs import Job
from pallas_kernels.timing import race

SHORT, LONG, LARGE = 128, 4096, 8192


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    target = jspec.load_model(model)
    cases = {"short": (SHORT, 2 * SHORT), "short, in a large cache": (SHORT, LARGE), "long": (LONG, LARGE)}
    for nodes, engine in {1: jspec.LLM(target).engine, 4: jspec.LLM(target, "ngram", draft_tokens=3).engine}.items():
        laps = {}
        for name, (length, room) in cases.items():
            job = Job([0], room)
            laps[name] = profile.round_stopwatch(engine, engine.shape([job], 1), job, length, rounds=4)
        print(f"{nodes} nodes:", "; ".join(f"{name} {1e3 * x:.0f} ms" for name, x in race(laps).items()))
    traffic = (LONG - SHORT) * profile.cache_traffic(target) / profile.bandwidth(target.placement)
    print(f"Reading the longer cache at the device's bandwidth takes {1e3 * traffic:.0f} ms.")


if __name__ == "__main__":
    main(*sys.argv[1:])
