"""The file of tokens that a drafter is trained on. It is written as it grows, and reused.

JSON Lines: a header, a record for each sequence, and an end mark once it is complete.
"""

import contextlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jspec.checkpoints.folders import naming
from jspec.trainer.batches import Document

FORMAT, VERSION = "jspec-data", 1


@dataclass
class Corpus:
    path: Path
    header: dict[str, Any]
    documents: list[Document] = field(default_factory=list)
    # Where an interrupted run takes up its sources again, and how long it had spent on them.
    consumed: int = 0
    seconds: float = 0.0
    complete: bool = False
    writes: bool = True  # of several processes, only one does
    size: int = 0  # of the file, as this run has left it

    @property
    def unanswered(self) -> int:
        """How many prompts were too long to be answered. A file may not say."""
        return self.header.get("unanswered", 0)

    @classmethod
    def create(cls, path: Path, header: dict[str, Any], *, writes: bool = True) -> "Corpus":
        corpus = cls(path, {"format": FORMAT, "version": VERSION, **header}, writes=writes)
        corpus._write(corpus.header)
        return corpus

    @classmethod
    def open(cls, path: Path, *, writes: bool = True) -> "Corpus":
        with path.open("rb") as file:
            header = _parse(file.readline())
            if not isinstance(header, dict) or header.get("format") != FORMAT:
                raise ValueError(f"{path} is not a file of jspec's training tokens: give your own file as --prompts")
            if (version := header.get("version")) != VERSION:
                raise ValueError(f"{path} has version {version!r}, and this jspec reads version {VERSION}")
            corpus = cls(path, header, writes=writes, size=file.tell())
            for number, line in enumerate(file, 2):
                if not line.endswith(b"\n") and _parse(line) != {"end": True}:
                    break  # cut short by a kill or a full disk
                corpus.size += len(line)
                try:
                    corpus._take(_parse(line))
                except (ValueError, TypeError, KeyError, OverflowError) as error:
                    cause = error if isinstance(error, ValueError) else "it needs `tokens` and `answers`"
                    raise ValueError(f"{path}, line {number}: {cause}") from None
        if writes and not corpus.complete:
            with path.open("r+b") as file:
                file.truncate(corpus.size)
        return corpus

    def append(self, document: Document, consumed: int, seconds: float) -> None:
        record = {"tokens": document.tokens.tolist(), "answers": document.answers}
        record |= {"consumed": consumed, "seconds": round(seconds, 1)}
        self._write(record)
        self._take(record)

    def finish(self) -> None:
        self._write({"end": True})
        self.complete = True

    def _write(self, record: dict[str, Any]) -> None:
        if not self.writes:
            return
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        size = self.path.stat().st_size if self.path.exists() else 0
        if size != self.size:
            raise OSError(f"another run is making {self.path}: start this one again once that file is complete")
        try:
            with naming(self.path), self.path.open("ab") as file:
                file.write(line)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(self.path, self.size)  # half a header would make it look like a stranger's file
            raise
        self.size += len(line)

    def _take(self, record: Any) -> None:
        if record is None:
            raise ValueError("this is not valid JSON")
        if record == {"end": True}:
            self.complete = True
            return
        tokens, vocab = np.array(record["tokens"]), self.header["vocab"]
        if tokens.ndim != 1 or tokens.dtype.kind != "i" or tokens.min() < 0 or tokens.max() >= vocab:
            raise ValueError(f"`tokens` must be a list of ids from 0 to {vocab - 1}")
        answers = [(start, end) for start, end in record["answers"]]
        if not all(type(start) is type(end) is int and 0 < start < end <= len(tokens) for start, end in answers):
            raise ValueError("`answers` must be spans [start, end) of `tokens`, after the first token")
        self.documents.append(Document(tokens.astype(np.int32), answers))
        self.consumed, self.seconds = record.get("consumed", self.consumed), record.get("seconds", self.seconds)


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
