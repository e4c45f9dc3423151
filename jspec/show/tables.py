"""Speeds and meshes, side by side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rich.filesize import decimal
from rich.table import Table

from jspec.benchmark import plan, report, sweep
from jspec.benchmark.prompts import PROMPTS
from jspec.llm import LLM
from jspec.result import Result, acceptance
from jspec.text.prompts import as_prompts
from pallas_kernels.timing import take_turns


def speeds(llms: Mapping[str, LLM], prompts: Any = PROMPTS[:4], **options: Any) -> Table:
    """Times each on one prompt at a time, side by side, against the first. Options are `generate`'s, one value each."""
    prompts = as_prompts(prompts)
    if not llms or not prompts:
        raise ValueError("speeds needs at least one LLM and one prompt")
    settings = sweep.by_one_law([x.drafter for x in llms.values()], {"max_new_tokens": 64, "temperature": 0} | options)

    def answer(llm: LLM, prompt: Any) -> Result:
        llm.warm_up([prompt], **settings)
        return llm.generate([prompt], **settings)[0]

    answers = take_turns({name: map(partial(answer, llm), prompts) for name, llm in llms.items()})
    first = next(iter(llms))
    rows: list[dict[str, Any]] = []
    for name, results in answers.items():
        speed = sum(x.decoded for x in results) / max(sum(x.stats.decode_seconds for x in results), 1e-9)
        same = sum(x.tokens == y.tokens for x, y in zip(results, answers[first], strict=True))
        row = {"name": name, "tokens_per_second": speed, "same": f"{same} of {len(prompts)}"}
        rows.append(row | acceptance(results, llms[name].drafter.draft_tokens))
        rows[-1]["speedup"] = speed / max(rows[0]["tokens_per_second"], 1e-9)
    columns = {key: report.COLUMNS[key] for key in ("tokens_per_second", "speedup", "tokens_per_round")}
    columns["speedup"] = (f"vs {first}", "{:.2f}x")
    return report.table(rows, {"name": ("", "{}"), **columns, "same": ("the same text", "{}")})


def meshes(llms: Sequence[LLM], rows: int = 8, length: int = 256) -> Table:
    """What one device holds, and what it sends in a round, by the compiler's account."""
    table = []
    for llm in llms:
        verify = "none" if llm.lossy else "auto"
        case = plan.PlannedCase(llm.target, llm.drafter, verify, rows, min(length, llm.max_length))
        figures = plan.plan(case)
        counts, totals = Counter[str](), Counter[str]()
        for one in figures.get("collectives", ()):  # a plan tells phases apart, which is more than a glance needs
            counts[what := "{kind} over {axis}".format(**one)] += one["count"]
            totals[what] += one["bytes"]
        sent = [f"{count} {what}, {decimal(totals[what])}" for what, count in counts.items()]
        sizes = {name: decimal(figures[name]) for name in ("target_bytes", "state_bytes") if name in figures}
        table.append({"mesh": figures["mesh"].replace(",", "\n"), "sent": "\n".join(sent) or "nothing"} | sizes)
    titles = {"mesh": "mesh", "target_bytes": "weights", "state_bytes": "cache", "sent": "sent in a round"}
    shown = report.table(table, {key: (title, "{}") for key, title in titles.items()})
    shown.leading = 1
    return shown
