"""A sweep as a picture."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter


def plot(rows: Sequence[Mapping[str, Any]]) -> Figure:
    """Speed against plain decoding at each batch size, and acceptance by position at the smallest."""
    sizes = sorted({row["batch_size"] for row in rows})
    lines: dict[str, dict[int, Mapping[str, Any]]] = {}
    for row in [row for row in rows if row["drafter"] != "none"] or rows:
        lines.setdefault(_label(row, rows), {})[row["batch_size"]] = row

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for index, (label, cases) in enumerate(lines.items()):
        places = [sizes.index(size) + 0.8 * ((index + 0.5) / len(lines) - 0.5) for size in cases]
        colour = colormaps["tab20"](index * 2 % 20 + index // 10 % 2)  # ten strong colours, then ten pale ones
        left.bar(places, [row["speedup"] for row in cases.values()], 0.8 / len(lines), color=colour, label=label)
        shares = cases[min(cases)]["acceptance_by_position"]
        right.plot(range(1, len(shares) + 1), shares, "o-", color=colour)
    left.axhline(1, color="black", linewidth=1)
    left.set(xticks=range(len(sizes)), xticklabels=sizes, xlabel="batch size", title="Speed over plain decoding")
    right.set(xlabel="position in the draft", ylim=(0, 1.02), title=f"Rounds that accept it, at batch {sizes[0]}")
    right.xaxis.set_major_locator(MaxNLocator(integer=True))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _label(row: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> str:
    """Names only the settings that vary."""
    names = {"draft_tokens": "depth", "verify": "verify", "temperature": "T"}
    varying = [key for key in names if len({other[key] for other in rows if other["drafter"] != "none"}) > 1]
    drafter = "+".join(PurePath(part).name for part in row["drafter"].split("+", 1))
    return ", ".join([drafter, *(f"{names[key]} {row[key]}" for key in varying)]).replace("$", r"\$")
