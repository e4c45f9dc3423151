"""The rows of a Parquet file, a batch at a time, as the values that JSON would have for them.

It needs pyarrow, so import it only after `file_kinds.check_pyarrow`.
"""

import base64
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jspec.runtime.validation import first_line

BATCH_ROWS = 4096
BATCH_BYTES = 8 << 20
BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a whole row group, which may be the whole file


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[pq.ParquetFile]:
    with Path(path).expanduser().open("rb") as stream:  # pyarrow would take some names for addresses
        with _named_errors(path):
            file = pq.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
            names = file.schema_arrow.names
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"{path}: two columns are named {name!r}: rename one")
        yield file


def batches(path: str | Path) -> Iterator[pa.RecordBatch]:
    with opened(path) as file, _named_errors(path):
        row_bytes = _unpacked_bytes(file) // max(1, file.metadata.num_rows)
        size = max(1, min(BATCH_ROWS, BATCH_BYTES // max(1, row_bytes)))
        for group in range(file.num_row_groups):  # asked for all at once, pyarrow holds on to those that it has read
            yield from file.iter_batches(size, row_groups=[group], use_threads=False)


def records(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place."""
    all_rows = (row for batch in batches(path) for row in rows(batch))
    with _named_errors(path):
        for number, row in enumerate(all_rows, 1):
            yield f"{path}, row {number}", row


def rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    columns = {name: _values(column) for name, column in zip(batch.schema.names, batch.columns, strict=True)}
    return [{name: values[row] for name, values in columns.items()} for row in range(batch.num_rows)]


def unpacked_bytes(path: str) -> int:
    with opened(path) as file:
        return _unpacked_bytes(file)


def _unpacked_bytes(file: pq.ParquetFile) -> int:
    return sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))


def _values(column: pa.Array) -> list[Any]:
    kind = _with_times_as_text(column.type)
    if kind != column.type:
        column = column.cast(kind)
    return [_plain(value, kind) for value in column.to_pylist()]


def _with_times_as_text(kind: pa.DataType) -> pa.DataType:
    """Python's own types hold no nanoseconds, and pyarrow gives others where pandas is installed."""
    if pa.types.is_temporal(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_with_times_as_text(kind.value_type)))
    if pa.types.is_large_list(kind):
        return pa.large_list(kind.value_field.with_type(_with_times_as_text(kind.value_type)))
    return kind


def _plain(value: Any, kind: pa.DataType) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_struct(kind):
        # A struct has every key that any row has. A null there is a key that this message, call or schema lacks.
        return {field.name: _plain(value[field.name], field.type) for field in kind if value[field.name] is not None}
    if pa.types.is_map(kind):
        return {str(_plain(key, kind.key_type)): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()  # older writers do not mark their text as text
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return str(value)


@contextlib.contextmanager
def _named_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read as Parquet ({first_line(error)}): copy or write it again") from error
