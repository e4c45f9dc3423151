"""Prompt files: JSON Lines, a JSON array, a table with a `prompt` column, or text with a prompt on each line."""

import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jspec.text import json_records, tables
from jspec.text.records import KEYS, lowered, prompt_of
from jspec.text.textfile import NAME_IT, UNDECODED, open_text, read_text

HEAD = 1 << 20  # characters, from which the kind of a file is told


class Entry(NamedTuple):
    where: str  # the file and the line, for messages
    prompt: Any


class Record(NamedTuple):
    where: str
    fields: dict[str, Any]  # all that the file has for it
    prompt: Any = None
    error: str | None = None


def read_prompts(path: str, keys: Sequence[str] = KEYS, encoding: str | None = None) -> list[Entry]:
    """All at once. The first faulty record is an error."""
    entries = []
    for record in _records(read_text(path, encoding), io.StringIO(), path, keys, whole=True):
        if record.error:
            raise ValueError(record.error)
        entries.append(Entry(record.where, record.prompt))
    return entries


def read_records(path: str, encoding: str | None = None) -> Iterator[Record]:
    """One by one, from a file of any size. A faulty record is one with an `error`."""
    with open_text(path, encoding) as stream:
        head = stream.read(HEAD)
        if "\0" in head[:4096]:
            raise ValueError(f"{path} has a zero byte, so it is not text: {NAME_IT}")
        for record in _records(head.lstrip("\ufeff"), stream, path, KEYS, whole=len(head) < HEAD):
            if not record.error and UNDECODED.search(json.dumps(record.fields, ensure_ascii=False)):
                record = record._replace(error=f"{record.where}: this is not {stream.encoding.upper()} text: {NAME_IT}")
            yield record


def _records(head: str, stream: TextIO, path: str, keys: Sequence[str], whole: bool) -> Iterator[Record]:
    """`head` is the start of the file, which may be the `whole` of it, and `stream` has the rest."""
    is_empty = True
    for where, value in _values(head, stream, path, keys, whole):
        is_empty = False
        yield _record(where, value, keys)
    if is_empty:
        raise ValueError(f"{path} holds no prompts")


def _values(head: str, stream: TextIO, path: str, keys: Sequence[str], whole: bool) -> Iterator[tuple[str, Any]]:
    ending = Path(path).suffix.lower()
    stated_table = ending in (".csv", ".tsv")
    if ending in (".jsonl", ".json", ".ndjson") or (not stated_table and _is_json(head, ending, keys, whole)):
        return json_records.values(head, stream, path, whole)
    lines = (line.removesuffix("\n") for line in itertools.chain(io.StringIO(head + stream.readline()), stream))
    if stated_table or tables.is_table(head, ending == ".txt"):
        return tables.records(lines, path, stated_table)
    return ((f"{path}, line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _record(where: str, value: Any, keys: Sequence[str]) -> Record:
    if isinstance(value, ValueError):
        return Record(where, {}, error=str(value))
    if isinstance(value, json_records.Repeated):
        cause = f"the key {value.key!r} is there twice, with different values: rename one"
        return Record(where, _fields(value.value), error=f"{where}: {cause}")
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
