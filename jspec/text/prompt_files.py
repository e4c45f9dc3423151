"""Prompt files: JSON Lines, a JSON array, a table with a `prompt` column, or text with a prompt on each line."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jspec.runtime.validation import check_nesting, too_deep
from jspec.text import tables
from jspec.text.records import KEYS, is_one_prompt, lowered, prompt_of
from jspec.text.textfile import read_text


class Entry(NamedTuple):
    where: str  # the file and the line, for messages
    prompt: Any


def read_prompts(path: str, keys: Sequence[str] = KEYS, encoding: str | None = None) -> list[Entry]:
    text, suffix = read_text(path, encoding), Path(path).suffix.lower()
    stated_table = suffix in (".csv", ".tsv")
    if suffix in (".jsonl", ".json", ".ndjson") or (not stated_table and _is_json(text, suffix, keys)):
        records = _from_json(text, path)
    elif stated_table or tables.is_table(text, suffix == ".txt"):
        records = tables.records(text, path)
    else:
        records = [(f"{path}, line {n}", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not records:
        raise ValueError(f"{path} holds no prompts")
    return [Entry(where, prompt_of(record, where, keys)) for where, record in records]


def _is_json(text: str, suffix: str, keys: Sequence[str]) -> bool:
    """A prompt may start with a list too, but then goes on in words. A `.txt` is text unless it holds our records."""
    if not re.match(r'\s*(\{\s*"|\[\s*([\[{"]|\d+\s*[,\]]))', text):
        return False
    try:
        first, end = json.JSONDecoder().raw_decode(text := text.lstrip())
    except (ValueError, RecursionError):
        return suffix != ".txt" and not re.match(r"\[\s*\d", text)
    rest = text[end:].lstrip(" \t")
    if rest[:1] not in ("", "\n", "{"):
        return False
    if suffix != ".txt":
        return True
    if isinstance(first, dict):
        return bool(lowered(first).keys() & {*keys})
    return isinstance(first[0], dict) or (not rest.strip() and not isinstance(first[0], int))


def _from_json(text: str, path: str) -> list[tuple[str, Any]]:
    """A sequence of JSON values, on one line each or not. A file that is one array stands for its items."""
    values = _json_values(text, path, 0, len(text), r"\s*")
    if len(values) == 1 and isinstance(whole := values[0][1], list) and not is_one_prompt(whole):
        return _json_values(text, path, text.index("[") + 1, text.rindex("]"), r"[\s,]*")
    return values


def _json_values(text: str, path: str, at: int, end: int, separator: str) -> list[tuple[str, Any]]:
    decoder, gap, values = json.JSONDecoder(), re.compile(separator), []
    line, counted = 1, 0
    while (at := gap.match(text, at).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        where = f"{path}, line {line}"
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A record that is cut short is only noticed on the line after it.
            culprit = line if text[at] == "{" and error.colno == 1 else error.lineno
            raise ValueError(f"{path}, line {culprit}: this is not valid JSON ({error.msg})") from None
        except RecursionError:
            raise too_deep(where) from None
        check_nesting(where, value)
        values.append((where, value))
    return values
