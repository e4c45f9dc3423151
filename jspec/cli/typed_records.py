"""The records of a prompt file as Arrow's columns. Parquet's keep their types, and others get those of their values."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from jspec.text import parquet_records
from jspec.text.file_kinds import is_parquet
from jspec.text.prompt_files import read_records

BATCH_ROWS = 1024
AS_JSON = {b"jspec.encoding": b"json"}  # marks a column whose values share no type
UNFIT = (pa.ArrowException, OverflowError, TypeError)


class Batch(NamedTuple):
    columns: pa.RecordBatch
    fields: list[dict[str, Any]]  # of each record, as a run reads them


@dataclass(frozen=True)
class TypedRecords:
    """The arguments are those of `read_records`."""

    path: str
    encoding: str | None
    columns: Sequence[str]

    def schema(self) -> pa.Schema:
        if is_parquet(self.path):
            with parquet_records.opened(self.path) as file:
                return file.schema_arrow
        types = self._common_types()
        for records in map(without_surrogates, self._fields()):
            # A type that suits each batch may still not hold a value, as a float does not hold every integer.
            types |= {name: None for name, kind in types.items() if not _holds(kind, _values(records, name))}
        return pa.schema(
            pa.field(name, pa.string(), metadata=AS_JSON) if kind is None else pa.field(name, kind)
            for name, kind in types.items()
        )

    def batches(self, schema: pa.Schema) -> Iterator[Batch]:
        if is_parquet(self.path):
            for batch in parquet_records.batches(self.path):
                yield Batch(batch, parquet_records.rows(batch))
            return
        for fields in self._fields():
            records = without_surrogates(fields)
            arrays = [_array(_values(records, field.name), field) for field in schema]
            yield Batch(pa.RecordBatch.from_arrays(arrays, schema=schema), fields)

    def _common_types(self) -> dict[str, pa.DataType | None]:
        """None stands for values that share no type."""
        types: dict[str, pa.DataType | None] = {}
        for records in map(without_surrogates, self._fields()):
            for name in dict.fromkeys(itertools.chain.from_iterable(records)):
                types[name] = _widened(types.get(name, pa.null()), _values(records, name))
        return types

    def _fields(self) -> Iterator[list[dict[str, Any]]]:
        fields = (record.fields for record in read_records(self.path, self.encoding, self.columns))
        while batch := list(itertools.islice(fields, BATCH_ROWS)):
            yield batch


def without_surrogates(values: list[Any]) -> list[Any]:
    """Arrow's text is UTF-8, which has no place for a byte that was no text, or for half of a pair."""
    return json.loads(json.dumps(values, ensure_ascii=False).encode(errors="replace"))


def _values(records: list[dict[str, Any]], name: str) -> list[Any]:
    return [record.get(name) for record in records]


def _widened(kind: pa.DataType | None, values: list[Any]) -> pa.DataType | None:
    if kind is None:
        return None
    try:
        schemas = [pa.schema([("value", kind)]), pa.schema([("value", pa.array(values).type)])]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except UNFIT:
        return None


def _holds(kind: pa.DataType | None, values: list[Any]) -> bool:
    if kind is None or _has_empty_struct(kind):
        return False
    try:
        pa.array(values, kind)
    except UNFIT:
        return False
    return True


def _has_empty_struct(kind: pa.DataType) -> bool:
    """Parquet cannot store one."""
    if pa.types.is_struct(kind) and kind.num_fields == 0:
        return True
    return any(_has_empty_struct(kind.field(index).type) for index in range(kind.num_fields))


def _array(values: list[Any], field: pa.Field) -> pa.Array:
    if field.metadata == AS_JSON:
        values = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
    return pa.array(values, field.type)
