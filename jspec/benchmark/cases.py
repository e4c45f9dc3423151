"""Names the cases of a sweep for a reader, and picks the best."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

Row = Mapping[str, Any]


def label(row: Row, rows: Sequence[Row]) -> str:
    """The drafter, its depth if that varies among the rows, and its verifier unless that is the default."""
    if row["drafter"] == "none":
        return "plain"
    drafted = [other for other in rows if other["drafter"] != "none"]
    drafters = {other["drafter"] for other in drafted}
    is_ambiguous = len(set(map(_short, drafters))) < len(drafters)
    parts = [row["drafter"] if is_ambiguous else _short(row["drafter"])]
    if len({other["draft_tokens"] for other in drafted}) > 1:
        parts.append(f"depth {row['draft_tokens']}")
    if row["verify"] != "auto":
        parts.append(f"verify {row['verify']}")
    return ", ".join(parts)


def _short(drafter: str) -> str:
    return "+".join(PurePath(part).name or part for part in drafter.split("+", 1))


def groups(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows that were measured against each other, under a title."""
    found: dict[str, list[Row]] = {}
    for row in rows:
        found.setdefault(f"Batch size {row['batch_size']}, temperature {row['temperature']:g}", []).append(row)
    return found


def best(rows: Sequence[Row]) -> Row:
    """The fastest of those that keep the model's output."""
    return max((row for row in rows if not row["lossy"]), key=lambda row: row["tokens_per_second"])


def flags(row: Row) -> str:
    """For `python -m jspec.generate`."""
    words = ["--drafter", row["drafter"]]
    if row["drafter"] != "none":
        words += ["--draft-tokens", str(row["draft_tokens"])]
    if row["verify"] != "auto":
        words += ["--verify", row["verify"]]
    words += ["--batch-size", str(row["batch_size"])]
    return shlex.join(words)
