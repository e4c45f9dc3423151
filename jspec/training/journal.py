"""What a run says about itself: a line of JSON for each update, a plot, and the model card."""

import contextlib
import io
import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml

from jspec.checkpoints.writing import write_whole


class Journal:
    def __init__(self, out: Path, step: int) -> None:
        """Forgets the updates after `step`, which a resumed run makes again."""
        self.out, self.writes = out, jax.process_index() == 0
        self.records: list[dict[str, Any]] = []
        path = out / "log.jsonl"
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with contextlib.suppress(ValueError, TypeError, KeyError):  # the last may be cut short
                self.records += [record] if (record := json.loads(line))["step"] <= step else []
        if self.writes:
            write_whole(path, "".join(json.dumps(record) + "\n" for record in self.records).encode())

    def add(self, record: dict[str, Any]) -> None:
        record = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in record.items()}
        self.records.append(record)
        if self.writes:
            with (self.out / "log.jsonl").open("a") as file:
                file.write(json.dumps(record) + "\n")

    def series(self, name: str) -> np.ndarray:
        """Steps and values."""
        return np.array([(r["step"], r[name]) for r in self.records if r.get(name) is not None]).reshape(-1, 2).T

    def plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 3.2), layout="constrained")
        left, right = figure.subplots(1, 2, sharex=True)
        steps, losses = self.series("loss")
        left.plot(steps, losses, color="C0", alpha=0.3, linewidth=0.7)
        if window := len(steps) // 30:
            left.plot(steps[window - 1 :], np.convolve(losses, np.ones(window) / window, "valid"), color="C0")
        left.set(xlabel="update", title="Training loss")
        steps, per_round = self.series("tokens_per_round")
        right.plot(steps, per_round, "o-", color="C1")
        right.set(xlabel="update", title="Tokens per round on held-back prompts", ylim=(1, 1.1 * max(per_round)))
        figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
        write_whole(self.out / "log.png", picture.getvalue())

    def card(self, model: str, on_hub: bool, settings: dict[str, Any], data: str, decoding: str) -> None:
        last = next(record for record in reversed(self.records) if "tokens_per_round" in record)
        tags = {"library_name": "jspec", "tags": ["speculative-decoding", settings["method"]]}
        by_position = ", ".join(f"{share:.0%}" for share in last["acceptance_by_position"])
        text = CARD.format(
            front=yaml.safe_dump(tags | ({"base_model": model} if on_hub else {})),
            model=model,
            recipe=yaml.safe_dump(
                {name: value for name, value in settings.items() if value is not None}, sort_keys=False
            ),
            **{"data": data, "decoding": decoding, "by_position": by_position, "minutes": last["seconds"] / 60},
            **{"method": settings["method"], "step": last["step"], "per_round": last["tokens_per_round"]},
        )
        write_whole(self.out / "README.md", text.encode())


CARD = """---
{front}---

# A drafter for {model} ({method})

It makes that model generate faster by speculative decoding, and does not change its output.

    python -m jspec.generate "Hello" --model {model} --drafter THIS_FOLDER

## Acceptance

**{per_round:.2f} tokens per round**, the target's own included, {decoding}.
The share of rounds that accept each position of the draft: {by_position}.

![The loss, and tokens per round](log.png)

## Recipe

{step} updates in {minutes:.1f} minutes, on {data}.

```yaml
{recipe}```
"""
