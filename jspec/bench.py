"""Measures speculative decoding against plain decoding, side by side in one run.

  python -m jspec.bench
  python -m jspec.bench --model M --drafter D1 D2 --draft-tokens 3 5 --batch-size 1 8

Every combination of the drafters, depths, batch sizes and temperatures is measured.
"""

import json
from collections.abc import Sequence

from jspec import options
from jspec.benchmark.prompts import PROMPTS
from jspec.cli import command, flags
from jspec.cli.prompt_files import Entry, read_prompts
from jspec.validation import check_integer

SWEPT = ("drafter", "draft_tokens", "batch_size", "temperature")


def parser() -> command.Parser:
    parser = command.Parser("bench", __doc__)
    parser.add_argument("--prompts", metavar="FILE", help="in place of the built-in prompts")
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N prompts")
    parser.add_argument("--json", **flags.switch("print one line of JSON for each case, in place of the table"))
    flags.add(parser, "model and drafters", flags.MODEL, SWEPT)
    flags.add(parser, "generation (64 greedy tokens by default)", flags.GENERATION, SWEPT)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    values = parser().values(arguments)
    entries = (
        read_prompts(values["prompts"]) if "prompts" in values else [Entry("a built-in prompt", p) for p in PROMPTS]
    )
    entries = entries[: check_integer("limit", values.get("limit", len(entries)), 1)]
    settings = {"max_new_tokens": 64} | flags.pick(values, flags.GENERATION.keys() - SWEPT)
    check_integer("max_new_tokens", settings["max_new_tokens"], 2)
    for temperature in values.get("temperature", [0]):
        options.per_prompt(settings | {"temperature": temperature}, {}, 1)

    from jspec.benchmark import report, sweep

    cases = sweep.build_cases(**flags.pick(values, [*flags.MODEL, *SWEPT]))
    prompts = [entry.prompt for entry in entries]
    with command.locating(entries):
        cases[0].llm.results(prompts, **settings)  # checks the prompts, and runs nothing
    rows = sweep.measure(cases, prompts, settings)
    if values.get("json"):
        print("\n".join(map(json.dumps, rows)))
    else:
        report.print_table(rows)


if __name__ == "__main__":
    command.run(main)
