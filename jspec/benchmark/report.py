"""Shows a benchmark's figures."""

import platform
import textwrap
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import jax
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from jspec.benchmark import cases
from jspec.text.colours import printable

COLUMNS = {
    "drafter": ("drafter", "{}"),
    "draft_tokens": ("depth", "{}"),
    "verify": ("verify", "{}"),
    "batch_size": ("batch", "{}"),
    "temperature": ("temp", "{:g}"),
    "tokens_per_second": ("tokens/s", "{:.1f}"),
    "speedup": ("vs plain", "{:.2f}x"),
    "tokens_per_round": ("per round", "{:.2f}"),
    "first_token_seconds": ("first token", "{:.2f} s"),
    "compile_seconds": ("compile", "{:.0f} s"),
}
CASE = {"number": ("case", "{}")}
SPEEDS = {"label": ("case", "{}")} | {key: COLUMNS[key] for key in ("tokens_per_second", "speedup")}
SPEEDS |= {"spread": ("middle half", "{}")}
SPEEDS |= {key: COLUMNS[key] for key in ("tokens_per_round", "first_token_seconds", "compile_seconds")}
PROFILE = CASE | {
    "acceptance": ("accepted by position, %", "{}"),
    "wasted": ("wasted", "{:.0%}"),
    "drafting_share": ("drafting", "{:.0%}"),
    "bandwidth_share": ("bandwidth", "{:.0%}"),
    "memory": ("memory (drafter)", "{}"),
}
QUALITY = CASE | {
    "perplexity": ("perplexity", "{:.2f}"),
    "distinct_pairs": ("distinct pairs", "{:.1%}"),
    "entropy": ("entropy", "{:.2f}"),
}
PAGE_WIDTH = 80  # of a sweep that is not printed on a terminal
FIGURE_WIDTH = 12  # a cell up to this wide is never wrapped, and only a longer word is broken


def table(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]] = COLUMNS) -> Table:
    """`columns` gives each key's title and format."""
    cells = [[_cell(row.get(key), form) for key, (_, form) in columns.items()] for row in rows]
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for index, (title, _) in enumerate(columns.values()):
        widest = max((len(line) for row in cells for line in row[index].splitlines()), default=0)
        # rich narrows the columns that have no width of their own. Those of figures only wrap a short title.
        words = title.split()
        width = None
        if index and widest <= FIGURE_WIDTH and len(words) <= 2:
            width = max(widest, *map(len, words), 1)
        made.add_column(Text(title), justify="right" if index else "left", overflow="fold", width=width)
    for row in cells:
        made.add_row(*map(Text, row))
    return made


def _cell(value: Any, form: str) -> str:
    return "" if value is None else printable(form.format(value))


def _console(width_in_a_file: int) -> Console:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = width_in_a_file
    return console


def print_table(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]] = COLUMNS) -> None:
    _console(200).print(table(rows, columns))


def print_sweep(rows: Sequence[Mapping[str, Any]]) -> None:
    """For each batch size, the speeds and where the time and the memory go. Then the best flags for each."""
    console = _console(PAGE_WIDTH)
    groups = cases.groups(rows)
    for title, group in groups.items():
        worded = []
        for number, row in enumerate(group, 1):
            label = cases.label(row, rows).replace("+", " + ")  # where a line may break
            worded.append({**row, **_in_words(row), "number": number, "label": f"{number}. {label}"})
        print(f"{title}\n")
        for columns in (SPEEDS, PROFILE, QUALITY) if "perplexity" in rows[0] else (SPEEDS, PROFILE):
            console.print(table(worded, columns))
            print()

    print(textwrap.fill(" ".join(_notes(rows)), console.width))
    print("\nThe best flags, with any others as they were given:")
    for title, group in groups.items():
        best = cases.best(group)
        print(textwrap.fill(f"{title}: {_verdict(best)}", console.width))
        print(f"  {printable(cases.flags(best))}")  # on one line however long, so that it can be copied


def _notes(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    notes = ["The middle half is that of the answers' own speeds, each against plain decoding's on the same prompt."]
    notes.append("Verifying takes the time that drafting leaves.")
    notes.append(f"The device reads {decimal(int(rows[0]['bandwidth']))}/s.")
    if any(row["draft_tokens"] == "auto" for row in rows):
        notes.append("At depth auto, the share of drafting is reckoned from the measured cost curve.")
    if any(row["lossy"] for row in rows):
        notes.append("With verify none a student generates alone, which is lossy, and so is never called the best.")
    return notes


def _verdict(best: Mapping[str, Any]) -> str:
    speed = f"{best['tokens_per_second']:.1f} tokens/s"
    if best["drafter"] == "none":
        return f"plain decoding, at {speed}"
    verdict = f"{speed}, {best['speedup']:.2f}x plain decoding"
    quartiles = best.get("speedup_quartiles")
    if quartiles and quartiles[0] <= 1:
        verdict += ", though plain decoding is within its spread"
    return verdict


def _in_words(row: Mapping[str, Any]) -> dict[str, str]:
    words = {
        "acceptance": " ".join(f"{100 * share:.0f}" for share in row["acceptance_by_position"]),
        "memory": f"{decimal(row['peak_bytes'])} ({row['drafter_bytes'] / row['peak_bytes']:.0%})",
    }
    if row["drafter"] != "none" and (quartiles := row.get("speedup_quartiles")):
        words["spread"] = "{:.2f}-{:.2f}x".format(*quartiles)
    return words


def print_plan(plan: Mapping[str, Any]) -> None:
    print("{topology}, mesh {mesh}, drafter {drafter}, verify {verify}:".format(**plan), end=" ")
    print("{rows} rows of {max_length} tokens, {nodes} nodes a round".format(**plan))
    if "refusal" in plan:
        weights = decimal(plan["target_bytes"] + plan["drafter_bytes"])
        print(f"On each chip, the weights take {weights} of {decimal(plan['chip_bytes'])}, and {plan['refusal']}")
        return
    parts = {"target": plan["target_bytes"], "drafter": plan["drafter_bytes"], "caches": plan["state_bytes"]}
    parts["the rest"] = plan["bytes"] - sum(parts.values())
    verdict = "fits" if plan["fits"] else "does not fit"
    print(f"On each chip, {decimal(plan['bytes'])} of {decimal(plan['chip_bytes'])}: it {verdict}.")
    print(", ".join(f"{name} {decimal(size)}" for name, size in parts.items()) + "\n")
    columns = {"phase": "phase", "axis": "axis", "kind": "collective", "count": "per round", "size": "from each chip"}
    rows = [row | {"size": decimal(row["bytes"])} for row in plan["collectives"]]
    if rows:
        print_table(rows, {key: (title, "{}") for key, title in columns.items()})
    else:
        print("A round has no collectives.")


def print_audit(audit: Mapping[str, Any]) -> None:
    kind = ("greedy", "sampled")[audit["sampling"]] + ", scheduled" * audit["scheduled"]
    print("{topology}, mesh {mesh}, drafter {drafter}, verify {verify},".format(**audit), kind, end=": ")
    print("a batch of {rows}, {max_length} tokens each, {nodes} nodes a round".format(**audit))
    print("  Compiled in {compile_seconds:.0f} s. In a round, on each chip:".format(**audit), end=" ")
    print("{waits} waits for the host, {launches} launches, {collectives} collectives.".format(**audit))
    moved, needed = audit["bytes"], audit["needed_bytes"]
    print(f"  It moves {decimal(moved)}, {moved / needed:.2f} times its {decimal(needed)} of weights and cache.")
    milliseconds, steps = 1e3 * audit["predicted_seconds"], audit["predicted_plain_steps"]
    print(f"  A prediction from peak bandwidth, not a measurement: {milliseconds:.1f} ms, or {steps:.2f} plain steps.")


PARTS = {
    "kernels": {
        "kernel": ("kernel", "{}"),
        "case": ("case", "{}"),
        "contender": ("through", "{}"),
        "microseconds": ("time", "{:.1f} us"),
        "speedup": ("vs the best but Pallas", "{:.2f}x"),
    },
    "models": {
        "model": ("model", "{}"),
        "through": ("through", "{}"),
        "prefill_tokens_per_second": ("prefill tokens/s", "{:,.0f}"),
        "milliseconds": ("step", "{:.2f} ms"),
        "bandwidth_share": ("bandwidth", "{:.0%}"),
        "equal_tokens": ("as XLA's", "{}"),
        "logprob_gap": ("logprob gap", "{:.3f}"),
    },
    "rounds": {
        "method": ("method", "{}"),
        "nodes": ("nodes", "{}"),
        "milliseconds": ("round", "{:.2f} ms"),
        "plain_steps": ("in plain steps", "{:.2f}"),
        "bandwidth_share": ("bandwidth", "{:.0%}"),
    },
    "kforcing": COLUMNS,
}


def print_environment() -> None:
    """What a reader of a report needs to know of the machine."""
    device = jax.devices()[0]
    print(f"{jax.device_count()} x {device.device_kind} ({' '.join(device.client.platform_version.split())})")
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "jaxlib", "flax"))
    print(f"Python {platform.python_version()}, {packages}\n", flush=True)


def print_part(rows: Sequence[Mapping[str, Any]]) -> None:
    """One part of the accelerator's run."""
    print("{section} on {device}, at the shapes of {shapes}, with random weights".format(**rows[0]))
    remarks = {key: (key, "{}") for key in ("curve", "failure", "skipped") if any(key in row for row in rows)}
    print_table(rows, PARTS[rows[0]["section"]] | remarks)
    print(flush=True)
