"""Speeds and meshes, side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.filesize import decimal
from rich.table import Table

from jspec.benchmark import plan, report, sweep
from jspec.benchmark.prompts import PROMPTS
from jspec.llm import LLM
from jspec.text.prompts import as_prompts


def speeds(llms: Mapping[str, LLM], prompts: Any = PROMPTS[:4], **options: Any) -> Table:
    """Times each on one prompt at a time, side by side, against the first. Options are `generate`'s, one value each."""
    settings, prompts = {"max_new_tokens": 64} | options, as_prompts(prompts)
    if not llms or not prompts:
        raise ValueError("speeds needs at least one LLM and one prompt")
    temperature = settings.pop("temperature", 0.0)
    cases = [sweep.Case(name, "auto", "auto", 1, temperature, llm) for name, llm in llms.items()]
    for prompt in prompts:
        sweep.take_turns(cases, [prompt], settings)
    rows, first = [case.figures(cases[0]) for case in cases], [result.tokens for result in cases[0].results]
    for row, case in zip(rows, cases, strict=True):
        same = sum(result.tokens == tokens for result, tokens in zip(case.results, first, strict=True))
        row["same"] = f"{same} of {len(first)}"
    columns = {key: report.COLUMNS[key] for key in ("tokens_per_second", "speedup", "tokens_per_round")}
    columns["speedup"] = (f"vs {cases[0].drafter}", "{:.2f}x")
    return report.table(rows, {"drafter": ("", "{}"), **columns, "same": ("the same text", "{}")})


def meshes(llms: Sequence[LLM], rows: int = 8, length: int = 256) -> Table:
    """What one device holds, and what it sends in a round, by the compiler's account."""
    table = []
    for llm in llms:
        figures = plan.plan(llm.engine, rows, min(length, llm.max_length))
        sent = [f"{x['count']} {x['kind']} over {x['axis']}, {decimal(x['bytes'])}" for x in _by_kind(figures)]
        sizes = {name: decimal(figures[name]) for name in ("target_bytes", "state_bytes") if name in figures}
        table.append({"mesh": figures["mesh"].replace(",", "\n"), "sent": "\n".join(sent) or "nothing"} | sizes)
    titles = {"mesh": "mesh", "target_bytes": "weights", "state_bytes": "cache", "sent": "sent in a round"}
    shown = report.table(table, {key: (title, "{}") for key, title in titles.items()})
    shown.leading = 1
    return shown


def _by_kind(figures: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A plan tells the phases of a round apart, which is more than a glance needs."""
    totals: dict[tuple[str, str], dict[str, Any]] = {}
    for one in figures.get("collectives", ()):
        total = totals.setdefault((one["axis"], one["kind"]), one | {"count": 0, "bytes": 0})
        total |= {name: total[name] + one[name] for name in ("count", "bytes")}
    return list(totals.values())
