"""Saves what an `LLM`'s drafter has learned from the rows that had no salt."""

from pathlib import Path
from typing import Any

from jspec.decoding.drafter import Drafter
from jspec.methods.shared.saved_state import checksum_of, write_state
from jspec.models.transformer import Transformer
from jspec.parallel import hosts


class StateSaver:
    """Remembers what it has written. That, and the state that the drafter started from, is all that it will replace."""

    def __init__(self) -> None:
        self._written: dict[Path, str] = {}  # checksums

    def save(self, folder: Path, target: Transformer, drafter: Drafter, state: Any, initial: Any) -> None:
        """Every process calls this, and one writes."""
        hosts.write_on_first(
            lambda: self._save(folder.resolve(), target, drafter.without_salted(state), initial),
            f"save the drafter in {folder}",
        )

    def _save(self, folder: Path, target: Transformer, state: Any, initial: Any) -> None:
        replaceable = {checksum_of(initial)}
        if folder in self._written:
            replaceable.add(self._written[folder])
        self._written[folder] = write_state(folder, state, target, replaceable)
