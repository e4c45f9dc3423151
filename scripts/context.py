"""What a long context adds to a round. The prefix cache keeps each context between laps."""

import sys

import jspec
from jspec.benchmark import profile
from pallas_kernels.timing import race

SHORT, LONG = 128, 4096

target = jspec.load_model(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-1.7B-Instruct")
for guesses in (0, 3):
    drafter = profile.Filler(guesses, draft_tokens=guesses)
    llm = profile.contender(target, drafter, 1, SHORT + LONG, draft_tokens=guesses or "auto", prefix_cache=True)
    seconds = race({length: profile.round_stopwatch(llm, list(range(length)), 4) for length in (SHORT, LONG)}, 9)
    print(f"{drafter.nodes} nodes:", "; ".join(f"{length} tokens, {1e3 * x:.0f} ms" for length, x in seconds.items()))
traffic = profile.cache_traffic(target, LONG - SHORT) / profile.bandwidth(target.placement)
print(f"Reading the longer cache at the device's bandwidth takes {1e3 * traffic:.0f} ms.")
