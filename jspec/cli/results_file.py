"""The file that a bulk run writes. Lines are added at its end or replaced, and a kill at any moment loses none.

A replacement is first added to a journal beside the file. The journal is then merged into a copy of the file, which
takes the file's place in one step. A run that finds a journal begins by merging it.
"""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from jspec.cli.output import writing_to

MARK = "jspec"  # the first key of every line
LINE_START = f'{{"{MARK}": '.encode()
JOURNAL_VERSION = 1
SYNC_SECONDS = 30
WAY_OUT = "the lines so far are kept, so make room there and run the same command again"

# What a name promises, where that is not JSON Lines. `.json` is missing, since much JSON Lines goes by that name.
OTHER_FORMATS = {
    "Arrow": (".arrow", ".feather"),
    "CSV": (".csv",),
    "TSV": (".tsv",),
    "a spreadsheet": (".xlsx", ".xls", ".ods"),
    "a gzip file": (".gz", ".gzip", ".tgz"),
    "a compressed file": (".zst", ".zstd", ".bz2", ".xz", ".lz4"),
    "an archive": (".zip", ".tar", ".7z"),
    "a database": (".db", ".sqlite", ".sqlite3", ".duckdb"),
    "a pickle": (".pkl", ".pickle", ".pt"),
    "a binary format": (".npy", ".npz", ".h5", ".hdf5", ".safetensors", ".avro", ".orc", ".tfrecord", ".msgpack"),
    "YAML": (".yaml", ".yml"),
    "markup": (".xml", ".html", ".md"),
}


class Line(NamedTuple):
    where: str
    offset: int  # in bytes
    content: bytes
    values: dict[str, Any]

    @property
    def mark(self) -> dict[str, Any]:
        return self.values[MARK]

    @property
    def is_error(self) -> bool:
        return self.values.get("error") is not None


class Span(NamedTuple):
    """Lines that follow each other."""

    offset: int
    size: int
    digest: str

    @classmethod
    def of(cls, lines: Sequence[Line]) -> "Span":
        content = b"".join(line.content for line in lines)
        return cls(lines[0].offset, len(content), _digest(content))


class ResultsFile:
    has_fields = True  # whether its lines hold copies of their records' fields

    def __init__(self, name: str) -> None:
        self.name = name
        given = Path(name).expanduser()
        if name == "-" or (given.exists() and not given.is_file()):
            raise ValueError(f"--out {name} is no regular file, which resuming needs: name one, or print with --json")
        self.path = given.resolve()  # replacing a link would leave its target behind
        self._check_suffix(given)
        self._journal = self._beside("journal")
        self._open: dict[Path, FileIO] = {}
        self._synced = time.monotonic()
        self._whole_bytes = 0  # of the lines that have been read

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out, and finishes the replacements of one that was killed."""
        with self._lock(), self._writing():
            yield

    def lines(self) -> Iterator[Line]:
        """Reads them all. A last one that a kill cut short is passed over."""
        with self.path.open("rb") as file:
            for number, content in enumerate(file, 1):
                if not content.endswith(b"\n") and LINE_START.startswith(content[: len(LINE_START)]):
                    return
                where = f"{self.name}, line {number}"
                line = Line(where, self._whole_bytes, content, _parsed(content, where))
                self._whole_bytes += len(content)
                yield line

    def drop_cut_line(self) -> None:
        """Call it once `lines` are all read and accepted."""
        if self.path.stat().st_size > self._whole_bytes:
            os.truncate(self.path, self._whole_bytes)

    def read(self, span: Span) -> list[bytes]:
        with self.path.open("rb") as file:
            file.seek(span.offset)
            return file.read(span.size).splitlines(keepends=True)

    def ends_with(self, span: Span) -> bool:
        """Whether `lines` has found no whole line after it."""
        return span.offset + span.size == self._whole_bytes

    def append(self, line: bytes) -> None:
        self._add(self.path, line)

    def replace(self, span: Span, lines: Sequence[bytes]) -> None:
        """Spans must come in the order of the file. It changes at the next `merge`."""
        content = b"".join(lines)
        if _digest(content) != span.digest:
            entry = {"version": JOURNAL_VERSION, "span": span, "lines": content.decode()}
            self._add(self._journal, (json.dumps(entry) + "\n").encode())

    def merge(self) -> None:
        """Carries out the replacements in the journal."""
        if not self._journal.exists():
            return
        self._close()
        copy = self._beside("partial")
        try:
            if self.path.exists():
                with writing_to(f"a new copy of {self.name}", WAY_OUT):
                    self._write_merged(copy)
                    shutil.copymode(self.path, copy)
                    copy.replace(self.path)
        finally:
            copy.unlink(missing_ok=True)
        self._journal.unlink()

    def _lock(self) -> contextlib.AbstractContextManager[Any]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            return FileLock(self._beside("lock"), blocking=False).acquire()
        except Timeout:
            raise ValueError(f"another run is writing to {self.name}: wait for it, or name another file") from None
        except OSError as error:
            raise OSError(f"could not create {self.name} ({error}): name another file") from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.merge()
            self._add(self.path, b"")  # a file that cannot be written should not have to wait for the model
            yield
            self._sync()
        finally:
            self._close()

    def _write_merged(self, copy: Path) -> None:
        with self.path.open("rb") as old, copy.open("wb") as new:
            for span, content in self._replacements():
                while old.tell() < span.offset and (line := old.readline()):
                    new.write(line)
                start = old.tell()
                if start == span.offset and _digest(old.read(span.size)) == span.digest:
                    new.write(content)
                else:  # it was merged just before a kill, or the file is no longer the one that it was for
                    old.seek(start)
            shutil.copyfileobj(old, new)
            new.flush()
            os.fsync(new.fileno())

    def _replacements(self) -> Iterator[tuple[Span, bytes]]:
        with self._journal.open("rb") as journal:
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), journal):
                try:
                    entry = json.loads(line)
                    if entry["version"] != JOURNAL_VERSION:
                        raise ValueError
                    replacement = Span(*entry["span"]), entry["lines"].encode()
                except (ValueError, TypeError, KeyError, AttributeError):
                    raise ValueError(
                        f"{self._journal} is damaged, or from a newer jspec: delete it, and its records are tried again"
                    ) from None
                yield replacement

    def _add(self, path: Path, content: bytes) -> None:
        with writing_to(self.name, WAY_OUT):
            if path not in self._open:
                self._open[path] = FileIO(path, "a")  # unbuffered, so that a kill loses nothing
            while content:  # a disk that is nearly full takes only a part
                content = content[self._open[path].write(content) :]
        if time.monotonic() - self._synced > SYNC_SECONDS:
            self._sync()

    def _sync(self) -> None:
        self._synced = time.monotonic()
        with writing_to(self.name, WAY_OUT):
            for file in self._open.values():
                os.fsync(file.fileno())

    def _close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _beside(self, ending: str) -> Path:
        return self.path.with_name(f".{self.path.name}.{ending}")

    def _check_suffix(self, given: Path) -> None:
        for kind, suffixes in OTHER_FORMATS.items():
            if given.suffix.lower() in suffixes and not has_result_lines(self.path):
                plain = given.name.partition(".")[0] + ".jsonl"
                raise ValueError(
                    f"--out {self.name} names {kind}, but results are written as plain JSON Lines or as Parquet: "
                    f"write to {plain}, and convert it afterwards"
                )


def has_result_lines(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(LINE_START)) == LINE_START


def _parsed(content: bytes, where: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        values = json.loads(content)
        if content.endswith(b"\n") and isinstance(values, dict) and isinstance(values.get(MARK), dict):
            return values
    raise ValueError(f"{where}: this is no result of jspec's: name another --out")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
