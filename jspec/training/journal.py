"""What a run says about itself: a line of JSON for each update, and a plot."""

import contextlib
import io
import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.checkpoints.files import write_whole
from jspec.checkpoints.folders import naming

HELD_BACK = {"tokens_per_round": "Tokens per round on held-back prompts", "perplexity": "Perplexity of held-back text"}


class Journal:
    def __init__(self, out: Path, step: int) -> None:
        """Forgets the updates after `step`, which a resumed run makes again."""
        self.out, self.writes = out, jax.process_index() == 0
        self.records = read(out, step)
        if self.writes:
            write_whole(out / "log.jsonl", "".join(json.dumps(record) + "\n" for record in self.records).encode())

    def add(self, record: dict[str, Any]) -> None:
        record = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in record.items()}
        self.records.append(record)
        if self.writes:
            path = self.out / "log.jsonl"
            with naming(path), path.open("a") as file:
                file.write(json.dumps(record) + "\n")

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        draw(figure := Figure(figsize=(9, 3.2), layout="constrained"), self.records)
        figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
        write_whole(path, picture.getvalue())


def read(out: Path, last_step: float = math.inf) -> list[dict[str, Any]]:
    path, records = out / "log.jsonl", []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError, TypeError, KeyError):  # the last may be cut short
            records += [record] if (record := json.loads(line))["step"] <= last_step else []
    return records


def draw(figure: Any, records: list[dict[str, Any]]) -> None:
    def series(name: str) -> np.ndarray:
        return np.array([(r["step"], r[name]) for r in records if r.get(name) is not None]).reshape(-1, 2).T

    left, right = figure.subplots(1, 2, sharex=True)
    steps, losses = series("loss")
    left.plot(steps, losses, color="C0", alpha=0.3, linewidth=0.7)
    if window := len(steps) // 30:
        left.plot(steps[window - 1 :], np.convolve(losses, np.ones(window) / window, "valid"), color="C0")
    left.set(xlabel="update", ylabel="loss", title="Training loss")
    name = max(HELD_BACK, key=lambda name: series(name).size)
    steps, values = series(name)
    right.plot(steps, values, "o-", color="C1")
    right.set(
        xlabel="update", ylabel=name.replace("_", " "), title=HELD_BACK[name], ylim=(1, 1.1 * max(values, default=1))
    )
