"""Tokens a second under a JSON schema and without one, plain and with a drafter, at each size of batch.

Only decoding is timed. The prompts ask for the schema's format, so that the free answers are of the same kind.
"""

import argparse
import statistics

import jspec

SUBJECTS = ("cities", "rivers", "animals", "planets", "fruits", "instruments", "sports", "metals")
ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "description": {"type": "string"}, "rank": {"type": "integer"}},
    "required": ["name", "description", "rank"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 8}  # so that no answer ends before its limit


def prompts_for(batch: int) -> list[str]:
    request = 'List ten {} as a JSON array of objects with the keys "name", "description" and "rank".'
    return [request.format(SUBJECTS[row % len(SUBJECTS)]) for row in range(batch)]


def measure(llm: jspec.LLM, batch: int, options: dict) -> tuple[float, float]:
    """Returns tokens a second, and milliseconds a round."""
    before = llm.usage
    llm.generate(prompts_for(batch), temperature=0.0, **options)
    after = llm.usage
    seconds = after.decode_seconds - before.decode_seconds
    return (after.tokens - before.tokens) / seconds, 1000 * seconds / (after.rounds - before.rounds)


def compare(llm: jspec.LLM, batch: int, new_tokens: int, laps: int) -> None:
    cases = {
        "free": {"max_new_tokens": new_tokens, "ignore_eos": True},
        "schema": {"max_new_tokens": new_tokens, "json_schema": SCHEMA},
    }
    for options in cases.values():
        llm.warm_up(prompts_for(batch), temperature=0.0, **options)
        measure(llm, batch, options)
    figures: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for _ in range(laps):  # in turns, so that a change in the machine's load meets both
        for name, options in cases.items():
            figures[name].append(measure(llm, batch, options))
    for name, measured in figures.items():
        speeds, rounds = zip(*measured, strict=True)
        print(
            f"  batch {batch}, {name:>6}: {statistics.median(speeds):6.1f} tokens/s "
            f"({min(speeds):.1f} to {max(speeds):.1f}), {statistics.median(rounds):.1f} ms a round",
            flush=True,
        )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--drafters", nargs="+", default=["none", "ngram"])
parser.add_argument("--draft-tokens", type=int, help="by default, the scheduler chooses")
parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
parser.add_argument("--new-tokens", type=int, default=96)
parser.add_argument("--laps", type=int, default=3)
arguments = parser.parse_args()

for drafter in arguments.drafters:
    print(f"drafter: {drafter}")
    for batch in arguments.batches:
        if drafter == "none":
            llm = jspec.LLM(arguments.model, None, batch_size=batch)
        else:
            llm = jspec.LLM(arguments.model, drafter, batch_size=batch, draft_tokens=arguments.draft_tokens)
        compare(llm, batch, arguments.new_tokens, arguments.laps)
