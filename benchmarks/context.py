"""What a long context adds to a round. The caches are not prefilled."""

import sys
from typing import Any

import jspec
from jspec.benchmark import profile
from jspec.serving.jobs import Job
from pallas_kernels.timing import race

SHORT, LONG, LARGE = 128, 4096, 8192


class Repeat(jspec.Drafter):
    """Always fills its draft, where a lookup would find nothing."""

    def propose(self, target: Any, memory: Any, context: Any, depth: Any) -> tuple[jspec.Draft, Any]:
        return jspec.Draft.chain(context.root, context.read(context.lengths - 3, 3)), memory


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    target = jspec.load_model(model)
    cases = {"short": SHORT, "long": LONG}
    for nodes, engine in {
        1: jspec.LLM(target).engine,
        4: jspec.LLM(target, Repeat(draft_tokens=3), draft_tokens=3).engine,
    }.items():
        laps = {}
        for name, length in cases.items():
            job = Job([0], LARGE)
            laps[name] = profile.round_stopwatch(engine, engine.shape([job], 1), job, length, rounds=4)
        print(f"{nodes} nodes:", "; ".join(f"{name} {1e3 * x:.0f} ms" for name, x in race(laps, 9).items()))
    traffic = (LONG - SHORT) * profile.cache_traffic(target) / profile.bandwidth(target.placement)
    print(f"Reading the longer cache at the device's bandwidth takes {1e3 * traffic:.0f} ms.")


if __name__ == "__main__":
    main(*sys.argv[1:])
