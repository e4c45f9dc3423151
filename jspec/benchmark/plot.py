"""A sweep as a picture."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jspec.benchmark import cases
from jspec.benchmark.cases import Row
from jspec.checkpoints.files import write_whole

CREATOR = "Drawn by jspec.bench"  # in a picture's metadata, so that a later run knows that it may replace it
Colour = tuple[float, float, float, float]


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"--plot {path} must be a .png, .svg or .pdf file in a folder that exists")
    if path.exists() and CREATOR.encode() not in path.read_bytes():
        raise FileExistsError(f"--plot {path} would overwrite a file that is not known to be a sweep's: name another")


def save(rows: Sequence[Row], path: Path) -> None:
    picture = io.BytesIO()
    plot(rows).savefig(picture, format=path.suffix[1:].lower(), dpi=120, metadata={"Creator": CREATOR})
    check_destination(path)
    write_whole(path, picture.getvalue())


def plot(rows: Sequence[Row]) -> Figure:
    """Speed against plain decoding at each batch size, and acceptance by position at the smallest."""
    sizes = sorted({row["batch_size"] for row in rows})
    series: dict[str, dict[int, Row]] = {}
    for row in [row for row in rows if row["drafter"] != "none"] or rows:
        series.setdefault(_label(row, rows), {})[row["batch_size"]] = row

    figure = Figure(figsize=(10, 4 + 0.12 * len(series)), layout="constrained")
    left, right = figure.subplots(1, 2)
    width = 0.8 / len(series)
    for index, (label, by_size) in enumerate(series.items()):
        colour = colormaps["tab20"](index * 2 % 20 + index // 10 % 2)  # ten strong colours, then ten pale ones
        places = [sizes.index(size) + (index + 0.5) * width - 0.4 for size in by_size]
        _draw_speeds(left, places, list(by_size.values()), width, colour, label)
        shares = by_size[min(by_size)]["acceptance_by_position"]
        right.plot(range(1, len(shares) + 1), shares, "o-", color=colour)

    left.axhline(1, color="black", linewidth=1, linestyle="--", label="plain decoding")
    left.set(title="Speed over plain decoding", xlabel="batch size", ylabel="speed-up (lines: middle half of answers)")
    left.set(xticks=range(len(sizes)), xticklabels=sizes)
    left.yaxis.set_major_formatter("{x:g}x")
    right.set(title=f"Acceptance at batch size {sizes[0]}", ylim=(0, 1.02))
    right.set(xlabel="position in the draft", ylabel="rounds that accept it")
    right.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_speeds(axes: Axes, places: list[float], rows: list[Row], width: float, colour: Colour, label: str) -> None:
    axes.bar(places, [row["speedup"] for row in rows], width, color=colour, label=label)
    for place, row in zip(places, rows, strict=True):
        axes.text(place, 0.05, f"{row['speedup']:.2f}x", ha="center", va="bottom", fontsize=8, rotation=90)
        if quartiles := row.get("speedup_quartiles"):
            axes.vlines(place, *quartiles, color="black", linewidth=1.2)


def _label(row: Row, rows: Sequence[Row]) -> str:
    label = cases.label(row, rows)
    if len({other["temperature"] for other in rows}) > 1:
        label += f", temperature {row['temperature']:g}"
    return label.replace("$", r"\$")
