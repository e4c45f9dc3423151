"""Prompt files: JSON Lines, a JSON array, a table with a `prompt` column, or text with a prompt on each line."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jspec.text.textfile import read_text

KEYS = ("prompt", "messages", "tokens", "conversations")
ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
HEADER_SEARCH_LINES = 20


class Entry(NamedTuple):
    where: str  # the file and the line, for messages
    prompt: Any


class Text(str):
    """From a record's `text`: something to learn from as it is, and no prompt."""


def read_prompts(path: str, keys: Sequence[str] = KEYS) -> list[Entry]:
    text, suffix = read_text(path), Path(path).suffix.lower()
    looks_like_json = re.match(r'\s*(\{\s*"|\[\s*[\[{"])', text)
    if suffix in (".jsonl", ".json", ".ndjson") or (suffix not in (".csv", ".tsv") and looks_like_json):
        entries = _from_json(text, path, keys)
    elif suffix in (".csv", ".tsv") or _looks_like_a_table(text):
        entries = _from_table(text, path)
    else:
        entries = [
            Entry(f"{path}, line {n}", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()
        ]
    if not entries:
        raise ValueError(f"{path} holds no prompts")
    return entries


def _from_json(text: str, path: str, keys: Sequence[str]) -> list[Entry]:
    """A sequence of JSON values, on one line each or not. A file that is one array stands for its items."""
    values = _json_values(text, path, 0, len(text), r"\s*")
    if len(values) == 1 and isinstance(whole := values[0][1], list) and not _is_one_prompt(whole):
        values = _json_values(text, path, text.index("[") + 1, text.rindex("]"), r"[\s,]*")
    return [Entry(where, _prompt_of(value, where, keys)) for where, value in values]


def _json_values(text: str, path: str, at: int, end: int, separator: str) -> list[tuple[str, Any]]:
    decoder, gap, values = json.JSONDecoder(), re.compile(separator), []
    line, counted = 1, 0
    while (at := gap.match(text, at).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A record that is cut short is only noticed on the line after it.
            culprit = line if text[at] == "{" and error.colno == 1 else error.lineno
            raise ValueError(f"{path}, line {culprit}: this is not valid JSON ({error.msg})") from None
        values.append((f"{path}, line {line}", value))
    return values


def _is_one_prompt(items: list[Any]) -> bool:
    def is_message(item: Any) -> bool:
        keys = _lowered(item).keys() if isinstance(item, dict) else set()
        return bool(keys & {"role", "from"}) and not keys & {*KEYS, "text"}

    return bool(items) and all(isinstance(x, int) or is_message(x) for x in items)


def _lowered(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def _prompt_of(value: Any, where: str, keys: Sequence[str]) -> Any:
    if isinstance(value, dict):
        present = [key for key in value if key.strip().lower() in keys and value[key] is not None]
        present = [key for key in present if key.strip().lower() != "text"] or present
        if not present and (nulls := [key for key in value if key.strip().lower() in keys]):
            raise ValueError(f"{where}: {nulls[0]} is null")
        if len(present) != 1:
            found = f"has only {', '.join(value)}" if value else "is empty"
            found = f"has both {present[0]} and {present[1]}" if present else found
            raise ValueError(f"{where}: the record {found}, but needs exactly one of {', '.join(keys)}")
        value = value[present[0]]
        if present[0].strip().lower() == "text" and isinstance(value, str):
            value = Text(value)
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return [_message(item, where) for item in value]
    if not isinstance(value, str | list) or not value:
        raise ValueError(f"{where}: {value!r} is not a prompt: give text, messages or token ids")
    return value


def _message(record: dict[str, Any], where: str) -> dict[str, Any]:
    fields = _lowered(record)
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    if not isinstance(role, str) or (content is None and "tool_calls" not in fields):
        raise ValueError(f"{where}: each message needs a role and a content")
    return fields | {"role": ROLES.get(role.lower(), role.lower()), "content": content}


def _prompt_column(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the column names, if this line is a header."""
    for delimiter in sorted(",;\t|", key=line.count, reverse=True):
        names = [name.strip().strip('"').strip().lower() for name in line.split(delimiter)]
        if "prompt" in names:
            return delimiter, names
    return None


def _looks_like_a_table(text: str) -> bool:
    """A prompt may hold the word `prompt` between commas too, but the lines below it do not have as many."""
    lines = [line for line in text.split("\n", 2 * HEADER_SEARCH_LINES)[: 2 * HEADER_SEARCH_LINES] if line.strip()]
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        if (found := _prompt_column(line)) is None:
            continue
        delimiter, names = found
        if len(names) == 1:
            return number == 0
        with contextlib.suppress(csv.Error):
            rows = csv.reader(lines[number + 1 :], delimiter=delimiter, skipinitialspace=True)
            fits = [len(row) == len(names) for row in rows]
            return 2 * sum(fits) >= max(1, len(fits))
        return True
    return False


def _from_table(text: str, path: str) -> list[Entry]:
    lines = text.split("\n")
    headers = ((n, found) for n, line in enumerate(lines[:HEADER_SEARCH_LINES], 1) if (found := _prompt_column(line)))
    header_line, (delimiter, names) = next(headers, (0, ("", [])))
    if names.count("prompt") != 1:
        raise ValueError(f"{path} needs a header with exactly one column named prompt")
    column, entries = names.index("prompt"), []
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    rows = csv.reader(
        io.StringIO("\n".join(lines[header_line:])), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    where = f"{path}, line {header_line + 1}"
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(names) :]):
                raise ValueError(f"{where}: there are more cells than columns: quote a prompt that holds {delimiter!r}")
            if len(row) > column and row[column].strip():
                entries.append(Entry(where, row[column].strip()))
            elif any(cell.strip() for cell in row):
                raise ValueError(f"{where}: the prompt is empty")
            where = f"{path}, line {header_line + rows.line_num + 1}"
    except csv.Error as error:
        raise ValueError(f"{where}: a quote is misplaced or never closed ({error})") from None
    return entries
