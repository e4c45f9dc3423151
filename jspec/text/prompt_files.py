"""Prompt files: JSON Lines, a JSON array, a table, Parquet, or text with a prompt on each line."""

import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jspec.text import json_records, tables, textfile
from jspec.text.file_kinds import check_pyarrow, is_parquet
from jspec.text.records import KEYS, lowered, prompt_of
from jspec.text.textfile import NAME_IT, UNDECODED, open_text, read_text

HEAD = 1 << 20  # characters, from which the kind of a file is told

Values = Iterator[tuple[str, Any]]  # each with its place


class Entry(NamedTuple):
    where: str  # the file and the line, for messages
    prompt: Any


class Record(NamedTuple):
    where: str
    fields: dict[str, Any]  # all that the file has for it
    prompt: Any = None
    error: str | None = None
    is_readable: bool = True  # if so, an error is only that the fields make no prompt


def read_prompts(path: str, keys: Sequence[str] = KEYS, encoding: str | None = None) -> list[Entry]:
    """All at once. The first faulty record is an error."""
    if is_parquet(path):
        values = _parquet_values(path, textfile.MAX_BYTES)
    else:
        values = _text_values(read_text(path, encoding), io.StringIO(), path, keys, whole=True)
    entries = []
    for where, value in _not_empty(values, path):
        record = _record(where, value, keys)
        if record.error:
            raise ValueError(record.error)
        entries.append(Entry(record.where, record.prompt))
    return entries


def read_records(path: str, encoding: str | None = None, columns: Sequence[str] = ()) -> Iterator[Record]:
    """One by one, from a file of any size. A faulty record is one with an `error`.

    With `columns`, the caller makes the prompts from those fields, and the records come without any.
    """
    if is_parquet(path):
        for where, value in _not_empty(_parquet_values(path), path):
            yield _record(where, value, () if columns else KEYS)
        return
    with open_text(path, encoding) as stream:
        head = stream.read(HEAD)
        if "\0" in head[:4096]:
            raise ValueError(f"{path} has a zero byte, so it is not text: {NAME_IT}")
        values = _text_values(head.lstrip("\ufeff"), stream, path, KEYS, len(head) < HEAD, columns)
        for where, value in _not_empty(values, path):
            record = _record(where, value, () if columns else KEYS)
            if UNDECODED.search(json.dumps(record.fields, ensure_ascii=False)):
                error = f"{where}: this is not {stream.encoding.upper()} text: {NAME_IT}"
                record = record._replace(error=error, is_readable=False)
            yield record


def _not_empty(values: Values, path: str) -> Values:
    is_empty = True
    for value in values:
        is_empty = False
        yield value
    if is_empty:
        raise ValueError(f"{path} holds no prompts")


def _parquet_values(path: str, limit: int | None = None) -> Values:
    check_pyarrow(path)
    from jspec.text import parquet_records

    if limit is not None and parquet_records.unpacked_bytes(path) > limit:
        raise ValueError(f"{path} is over the limit of {limit >> 20:,} MiB when unpacked")
    return parquet_records.records(path)


def _text_values(
    head: str, stream: TextIO, path: str, keys: Sequence[str], whole: bool, columns: Sequence[str] = ()
) -> Values:
    """`head` is the start of the file, which may be the `whole` of it, and `stream` has the rest."""
    ending = Path(path).suffix.lower()
    stated_table = ending in (".csv", ".tsv")
    known_keys = [*keys, "custom_id", *map(str.lower, columns)]
    if ending in (".jsonl", ".json", ".ndjson") or (not stated_table and _is_json(head, ending, known_keys, whole)):
        return json_records.values(head, stream, path, whole, has_chats=not columns)
    lines = (line.removesuffix("\n") for line in itertools.chain(io.StringIO(head + stream.readline()), stream))
    wanted = columns or ["prompt"]
    if stated_table or tables.is_table(head, ending == ".txt", wanted):
        return tables.records(lines, path, stated_table, wanted)
    return ((f"{path}, line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _record(where: str, value: Any, keys: Sequence[str]) -> Record:
    """Its prompt is under one of `keys`, if there are any."""
    if isinstance(value, ValueError):
        return Record(where, {}, error=str(value), is_readable=False)
    if isinstance(value, json_records.Repeated):
        cause = f"the key {value.key!r} is there twice, with different values: rename one"
        return Record(where, _fields(value.value), error=f"{where}: {cause}", is_readable=False)
    if not keys:
        return Record(where, _fields(value))
    try:
        prompt = prompt_of(value.read(where) if isinstance(value, tables.Cells) else value, where, keys)
    except ValueError as error:
        return Record(where, _fields(value), error=str(error))
    return Record(where, _fields(value), prompt)


def _fields(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"prompt": value}


def _is_json(text: str, ending: str, keys: Sequence[str], whole: bool) -> bool:
    """A prompt may start with a list too, but then goes on in words. A `.txt` is text unless it holds our records."""
    if not re.match(r'\s*(\{\s*"|\[\s*([\[{"]|\d+\s*[,\]]))', text):
        return False
    try:
        first, end = json.JSONDecoder().raw_decode(text := text.lstrip())
    except (ValueError, RecursionError) as error:
        goes_on = not whole and json_records.is_cut_short(error, text)
        return goes_on or (ending != ".txt" and not re.match(r"\[\s*\d", text))
    rest = text[end:].lstrip(" \t")
    if rest[:1] not in ("", "\n", "{"):
        return False
    if ending != ".txt":
        return True
    if isinstance(first, dict):
        return bool(lowered(first).keys() & {*keys})
    return isinstance(first[0], dict) or (not rest.strip() and not isinstance(first[0], int))
