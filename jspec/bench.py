"""Measures speculative decoding against plain decoding, side by side in one run.

  python -m jspec.bench
  python -m jspec.bench --model M --drafter D1 D2 --draft-tokens 3 5 --batch-size 1 8 --plot sweep.png
  python -m jspec.bench --model M --drafter STUDENT --verify auto none --quality
  python -m jspec.bench --accelerator
  python -m jspec.bench --plan v5e:4x4 --model M --mesh data=2,tensor=8
  python -m jspec.bench --audit h100:1 --model M --drafter D

Every combination of the drafters, depths, verifiers, batch sizes and temperatures is measured. --plan runs nothing:
from configs alone, it compiles the loop for a slice, and prints the memory and the communication that it would take.
--audit does the same for a round's waits for the host, launches and bytes, and predicts its cost.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jspec.benchmark.prompts import PROMPTS
from jspec.cli import command, flags
from jspec.interface import options
from jspec.runtime import progress
from jspec.runtime.validation import check_integer
from jspec.text.prompt_files import Entry
from jspec.text.prompts import encode

SWEPT = ("drafter", "draft_tokens", "verify", "batch_size", "temperature")


def parser() -> command.Parser:
    parser = command.Parser("bench", __doc__)
    parser.add_argument("--prompts", metavar="FILE", help="in place of the built-in prompts")
    parser.add_argument("--encoding", **flags.ENCODING)
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N prompts")
    parser.add_argument("--quality", **flags.switch("also report the text's perplexity under the model, and diversity"))
    parser.add_argument("--judge", metavar="ID|DIR", help="the same, with the perplexity under this model")
    parser.add_argument("--accelerator", **flags.switch("check and time the kernels and every method, with no network"))
    parser.add_argument(
        "--parts", nargs="+", metavar="PART", help="of --accelerator: kernels, models, rounds, kforcing"
    )
    parser.add_argument("--plan", metavar="SLICE", help="such as v5e:4x4 or h100:8; caches hold --max-length tokens")
    parser.add_argument("--audit", metavar="SLICE", nargs="?", const="h100:1", help="the same; h100:1 by default")
    parser.add_argument("--json", **flags.switch("print one line of JSON for each case, in place of the table"))
    parser.add_argument("--plot", metavar="FILE", help="also draw the sweep, as PNG, SVG or PDF")
    flags.add(parser, "model and drafters", flags.MODEL, SWEPT)
    flags.add(parser, "generation (64 greedy tokens by default)", flags.GENERATION, SWEPT)
    flags.add(parser, "several hosts (run the same command on each)", flags.HOSTS)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    values = parser().values(arguments)
    if "parts" in values and not values.get("accelerator"):
        raise ValueError("--parts chooses among those of --accelerator: give that too")
    (_plan if values.keys() & {"plan", "audit"} else _accelerator if values.get("accelerator") else _measure)(values)


def _accelerator(values: command.Values) -> None:
    taken, preset = ("batch_size", "dtype", "kernels", "parts"), parser().values([])
    for name, value in values.items():
        if name not in ("accelerator", "json", *taken) and value != preset.get(name):
            raise ValueError(f"--accelerator runs fixed cases: leave out --{name.replace('_', '-')}")

    from jspec.benchmark import accelerator, report

    failed = late = False
    for rows in accelerator.run(**flags.pick(values, taken)):
        (_print_json if values.get("json") else report.print_part)(rows)
        failed |= any("failure" in row and row.get("contender", "Pallas") == "Pallas" for row in rows)
        late |= any(row.get("skipped") == accelerator.LATE for row in rows)
    if late:
        os._exit(failed)  # a normal exit would wait for the compilers that were given up
    if failed:
        sys.exit(1)


def _plan(values: command.Values) -> None:
    for name in ("plot", "accelerator", "prompts", "limit", "quality", "judge", *["audit"] * ("plan" in values)):
        if values.get(name):
            raise ValueError(f"a plan measures nothing: leave out --{name}")
    os.environ["JAX_PLATFORMS"] = "cpu"  # a plan must not claim this machine's accelerator

    from jspec.benchmark import audit, plan, report

    settings = flags.pick(values, flags.MODEL)
    if "plan" in values:
        results = plan.plans(values["plan"], **settings)
    else:
        given = flags.pick(values, flags.GENERATION.keys() - SWEPT)
        each = [options.per_prompt(given | {"temperature": x}, {}, 1)[0] for x in values.get("temperature", [0])]
        results = audit.audits(values["audit"], options=each, **settings)
    show = report.print_plan if "plan" in values else report.print_audit
    remaining = iter(results)
    while True:
        with progress.step("Compiling for the slice"):
            figures = next(remaining, None)
        if figures is None:
            return
        if values.get("json"):
            _print_json([figures])
        else:
            show(figures)


def _measure(values: command.Values) -> None:
    entries = command.entries(values) or [Entry("a built-in prompt", prompt) for prompt in PROMPTS]
    entries = entries[: check_integer("limit", values.get("limit", len(entries)), 1)]
    settings: Any = {"max_new_tokens": 64} | flags.pick(values, flags.GENERATION.keys() - SWEPT)
    check_integer("max_new_tokens", settings["max_new_tokens"], 2)
    for temperature in values.get("temperature", [0]):
        options.per_prompt(settings | {"temperature": temperature}, {}, 1)
    picture = Path(values["plot"]).expanduser() if "plot" in values else None

    from jspec.benchmark import plot, quality, report, sweep
    from jspec.checkpoints.model import load_model
    from jspec.llm import LLM

    if picture:
        plot.check_destination(picture)
    with command.joined(values) as first:
        loading = flags.pick(values, flags.LOADING)
        target = load_model(values["model"], **loading)
        placing = flags.pick(loading, ("dtype", "mesh", "kernels"))  # a judge is a model of its own
        judge = load_model(values["judge"], **placing) if "judge" in values else target
        cases = sweep.build_cases(target, **flags.pick(values, (*SWEPT, *options.SIZING)))
        others = flags.pick(values, flags.MODEL.keys() - {"model", *loading, *SWEPT, *options.SIZING})
        plain, prompts = LLM(target, **others), [entry.prompt for entry in entries]
        with command.locating(entries):
            plain.results(prompts, **settings)  # checks the prompts, and runs nothing
        form = flags.pick(values, ("raw", "chat_template_kwargs", "tools"))
        ids = [encode(prompt, plain.tokenizer, **form) for prompt in prompts for _ in range(values.get("n", 1))]
        if values.get("quality") or "judge" in values:
            others["judge"] = quality.Judge(judge, target, plain.tokenizer, ids)
        length = min(max(map(len, ids)) + settings["max_new_tokens"], plain.max_length)
        rows = sweep.measure(target, cases, prompts, length, settings, **others)
        (_print_json if values.get("json") else report.print_sweep)(rows)
        if picture and first:
            plot.save(rows, picture)


def _print_json(rows: Sequence[dict[str, Any]]) -> None:
    print("\n".join(map(json.dumps, rows)), flush=True)


if __name__ == "__main__":
    command.run(main)
