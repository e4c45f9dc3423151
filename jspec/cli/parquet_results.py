"""An `--out` that is Parquet: the columns of the prompts, and then those of the results.

A Parquet file cannot be added to. So a run writes lines to `NAME.unfinished`, which survive a kill, and at its end
makes the Parquet file from those and the prompts. A later run turns that file back into lines, and resumes from them.
"""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jspec.cli.output import writing_to
from jspec.cli.result_lines import OUR_KEYS, digest, free_names
from jspec.cli.results_file import MARK, WAY_OUT, ResultsFile
from jspec.cli.typed_records import Batch, TypedRecords, without_surrogates
from jspec.text import parquet_records

VERSION = 1
VERSION_KEY = b"jspec.version"  # in the file's metadata
COLUMNS_KEY = b"jspec.columns"  # the names that were written, since a tool may add a column and keep the metadata
GROUP_BYTES = 8 << 20  # of the lines that make a row group

NUMBERS = [(name, pa.int64()) for name in ("version", "record", "sample")]
DIGESTS = [(name, pa.string()) for name in ("model", "settings", "template", "input")]
FUNCTION = pa.struct([("name", pa.string()), ("arguments", pa.string())])
TOOL_CALL = pa.struct([("id", pa.string()), ("type", pa.string()), ("function", FUNCTION)])
MESSAGE_TEXTS = [(name, pa.string()) for name in ("role", "content", "reasoning")]
TOP_TOKENS = pa.list_(pa.map_(pa.int32(), pa.float64()))
RESULT_TYPES = {
    "text": pa.string(),
    "tokens": pa.list_(pa.int32()),
    "finish_reason": pa.string(),
    "message": pa.struct([*MESSAGE_TEXTS, ("tool_calls", pa.list_(TOOL_CALL))]),
    "choice_probabilities": pa.map_(pa.string(), pa.float64()),
    "logprobs": pa.list_(pa.float64()),
    "top_logprobs": TOP_TOKENS,
    "prompt_logprobs": pa.list_(pa.float64()),
    "prompt_top_logprobs": TOP_TOKENS,
    "prompt_token_ids": pa.list_(pa.int32()),
    "error": pa.string(),
    MARK: pa.struct([*NUMBERS, *DIGESTS]),
}
ALWAYS = ("text", "tokens", "finish_reason", "error", MARK)  # the others are there if any line has them


class ParquetResults(ResultsFile):
    """`path` has the lines, and `final` is the Parquet file."""

    has_fields = False

    def __init__(self, name: str, records: TypedRecords) -> None:
        self.final = Path(name).expanduser().resolve()
        super().__init__(f"{self.final}.unfinished" if Path(name).is_symlink() else f"{name}.unfinished")
        self._final_name = name
        self._records = records
        if self._has_final():
            self._check_is_ours()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock():
            final_before = _identity(self.final)
            restored = None
            if self._has_final() and self.path.exists():
                self._check_lines_hold_final()
            elif self._has_final():
                self._restore_lines()
                restored = _identity(self.path)
            try:
                with self._writing():
                    yield
            finally:
                is_unchanged = _identity(self.path) == restored and not self._journal.exists()
                if is_unchanged or self.path.stat().st_size == 0:
                    self.path.unlink(missing_ok=True)
            if self.path.exists():
                self._write_final(final_before)
                self.path.unlink()

    def _has_final(self) -> bool:
        return self.final.exists() and self.final.stat().st_size > 0

    def _check_is_ours(self) -> None:
        not_ours = ValueError(f"--out {self._final_name} is there, and is not as jspec wrote it: name another file")
        try:
            with parquet_records.opened(self.final) as file:
                schema = file.schema_arrow
        except (ValueError, IsADirectoryError):
            raise not_ours from None
        metadata = schema.metadata or {}
        if VERSION_KEY not in metadata:
            raise not_ours
        version = metadata[VERSION_KEY].decode(errors="replace")
        if version != str(VERSION):
            raise ValueError(f"{self._final_name} has version {version}, and this jspec reads {VERSION}: upgrade jspec")
        if metadata.get(COLUMNS_KEY) != json.dumps(schema.names).encode():
            raise not_ours

    def _check_lines_hold_final(self) -> None:
        """A kill leaves both files. The lines will replace the Parquet file, so they must have all its results."""
        answers = ((line.get(MARK), line.get("text")) for _, line in self._sized_lines())
        for row in self._final_lines():
            if "error" not in row and (row[MARK], row.get("text")) not in answers:  # both are in the same order
                raise ValueError(f"{self._final_name} has results that {self.name} lacks: move one of them away")

    def _restore_lines(self) -> None:
        with self._replacing(self.path) as copy, copy.open("w") as file:
            for line in self._final_lines():
                print(json.dumps(line), file=file)

    def _final_lines(self) -> Iterator[dict[str, Any]]:
        for batch in parquet_records.batches(self.final):
            ours = [MARK, *(name for name in batch.schema.names if name in RESULT_TYPES and name != MARK)]
            for row in parquet_records.rows(batch.select(ours)):
                yield {key: value for key, value in row.items() if value is not None}

    def _write_final(self, final_before: tuple[int, ...] | None) -> None:
        used = {key for _, values in self._sized_lines() for key in values}
        result_fields = [pa.field(key, kind) for key, kind in RESULT_TYPES.items() if key in used or key in ALWAYS]
        inputs = self._records.schema()
        names = free_names(inputs.names, OUR_KEYS)
        schema = pa.schema([*(field.with_name(names[field.name]) for field in inputs), *result_fields])
        schema = schema.with_metadata({VERSION_KEY: str(VERSION), COLUMNS_KEY: json.dumps(schema.names)})
        with self._replacing(self.final) as copy:
            with copy.open("wb") as stream, pq.ParquetWriter(stream, schema) as writer:
                for input_rows, lines in self._row_groups(inputs):
                    results = [_column(field, lines) for field in result_fields]
                    writer.write_table(pa.Table.from_arrays([*input_rows.columns, *results], schema=schema))
            if _identity(self.final) != final_before:
                raise ValueError(
                    f"something else wrote {self._final_name} during the run: move it, and run the same command again"
                )

    def _row_groups(self, inputs: pa.Schema) -> Iterator[tuple[pa.Table, list[dict[str, Any]]]]:
        """Some lines, and for each the row of its record."""
        batches = self._records.batches(inputs)
        batch = next(batches)
        first = 0  # the number of the batch's first record
        lines: list[dict[str, Any]] = []
        size = 0
        for line_bytes, line in self._sized_lines():
            record = line[MARK]["record"]
            if lines and (size > GROUP_BYTES or record >= first + len(batch.fields)):
                yield _rows_of(batch, first, lines), lines
                lines = []
                size = 0
            if record >= first + len(batch.fields):
                first += len(batch.fields)
                batch = next(batches, Batch(batch.columns, []))
            if not batch.fields or digest(batch.fields[record - first]) != line[MARK]["input"]:
                raise ValueError(
                    f"{self._records.path} has changed during the run: put it back, and run the same command again. "
                    f"The results are kept in {self.name}"
                )
            lines.append(line)
            size += line_bytes
        yield _rows_of(batch, first, lines), lines

    def _sized_lines(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with self.path.open("rb") as file:
            for content in file:
                if content.endswith(b"\n"):  # a kill may have cut the last one short
                    yield len(content), json.loads(content)

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        """Yields a file to write, which then takes the place of `path` in one step."""
        copy = self._beside("partial")
        try:
            with writing_to(self._final_name, WAY_OUT):
                copy.touch()
                if self.final.exists():
                    shutil.copymode(self.final, copy)
                yield copy
                with copy.open("rb+") as file:
                    os.fsync(file.fileno())
                copy.replace(path)
        finally:
            copy.unlink(missing_ok=True)


def _rows_of(batch: Batch, first: int, lines: Iterable[dict[str, Any]]) -> pa.Table:
    """A record with several samples has a row for each."""
    rows = [line[MARK]["record"] - first for line in lines]
    # `take` lacks some types, such as string views. Slices of rows that follow each other work with all.
    slices = []
    for _, run in itertools.groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
        following = [row for _, row in run]
        slices.append(batch.columns.slice(following[0], len(following)))
    return pa.Table.from_batches(slices)


def _column(field: pa.Field, lines: list[dict[str, Any]]) -> pa.Array:
    values = [line.get(field.name) for line in lines]
    if field.type == TOP_TOKENS:
        values = [positions and [_with_integer_keys(top) for top in positions] for positions in values]
    if field.name == "error":  # it may quote a record
        values = without_surrogates(values)
    return pa.array(values, field.type)


def _with_integer_keys(top: dict[str, float] | None) -> dict[int, float] | None:
    if top is None:
        return None
    return {int(token): logprob for token, logprob in top.items()}


def _identity(path: Path) -> tuple[int, ...] | None:
    """It changes when the file is written or replaced."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
