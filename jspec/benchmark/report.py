"""Shows a benchmark's figures."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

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
CASE = {key: COLUMNS[key] for key in ("drafter", "draft_tokens", "verify", "batch_size", "temperature")}
PROFILE = CASE | {
    "acceptance": ("accepted by position, %", "{}"),
    "wasted": ("wasted", "{:.0%}"),
    "drafting_share": ("drafting", "{:.0%}"),
    "bandwidth_share": ("bandwidth", "{:.0%}"),
    "memory": ("memory (drafter)", "{}"),
}
QUALITY = {
    "perplexity": ("perplexity", "{:.2f}"),
    "distinct_pairs": ("distinct pairs", "{:.1%}"),
    "entropy": ("entropy", "{:.2f}"),
}


def table(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]] = COLUMNS) -> Table:
    """`columns` gives each key's title and format."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, (title, _) in enumerate(columns.values()):
        made.add_column(Text(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        cells = ("" if row.get(key) is None else form.format(row[key]) for key, (_, form) in columns.items())
        made.add_row(*(Text(printable(cell)) for cell in cells))
    return made


def print_table(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]] = COLUMNS) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table(rows, columns))


def print_sweep(rows: Sequence[Mapping[str, Any]]) -> None:
    """The speeds, and where the time and the memory go."""
    print_table(rows, COLUMNS | (QUALITY if "perplexity" in rows[0] else {}))
    print()
    print_table([{**row, **_in_words(row)} for row in rows], PROFILE)
    print(f"Verifying takes the time that drafting leaves. The device reads {decimal(int(rows[0]['bandwidth']))}/s.")
    if any(row["draft_tokens"] == "auto" for row in rows):
        print("At depth auto, the share of drafting is reckoned from the measured cost curve.")
    if any(row["lossy"] for row in rows):
        print("With verify none a student generates alone, which is lossy.")


def _in_words(row: Mapping[str, Any]) -> dict[str, str]:
    return {
        "acceptance": " ".join(f"{100 * share:.0f}" for share in row["acceptance_by_position"]),
        "memory": f"{decimal(row['peak_bytes'])} ({row['drafter_bytes'] / row['peak_bytes']:.0%})",
    }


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
    "rounds": {
        "method": ("method", "{}"),
        "nodes": ("nodes", "{}"),
        "milliseconds": ("round", "{:.2f} ms"),
        "plain_steps": ("in plain steps", "{:.2f}"),
        "bandwidth_share": ("bandwidth", "{:.0%}"),
    },
    "kforcing": COLUMNS,
}


def print_part(rows: Sequence[Mapping[str, Any]]) -> None:
    """One part of the accelerator's run."""
    print("{section} on {device}, at the shapes of {shapes}, with random weights".format(**rows[0]))
    remarks = {key: (key, "{}") for key in ("curve", "failure", "skipped") if any(key in row for row in rows)}
    print_table(rows, PARTS[rows[0]["section"]] | remarks)
    print(flush=True)
