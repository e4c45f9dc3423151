"""Tables with a `prompt` column: separated by commas, semicolons, tabs or bars, or in Markdown."""

import contextlib
import csv
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

HEADER_SEARCH_LINES = 20
COLUMNS = ("prompt", "system", "system_prompt", "tools")
RULE = re.compile(r"[\s|:]*-[\s|:-]*")  # under the header of a Markdown table

Row = tuple[int, list[str]]  # its first line, counted from below the header, and its cells


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _header(lines: list[str]) -> Header | None:
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            names = [name.strip().strip('"*`').strip().lower() for name in line.split(delimiter)]
            if "prompt" in names:
                return Header(number, delimiter, names)
    return None


def is_table(text: str, stated_text: bool) -> bool:
    """For a file whose name does not say so. Prose may hold the word `prompt` too, but has spaces after its commas."""
    lines = [line for line in text.split("\n", 2 * HEADER_SEARCH_LINES)[: 2 * HEADER_SEARCH_LINES] if line.strip()]
    if (header := _header(lines)) is None:
        return False
    if len(header.names) == 1:
        return header.line == 1
    spaced = header.delimiter in ",;" and f"{header.delimiter} " in lines[header.line - 1]
    if spaced and (stated_text or any(" " in name for name in header.names)):
        return False
    with contextlib.suppress(csv.Error):
        rows = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True)
        fits = [len(row) == len(header.names) for row in rows]
        return 2 * sum(fits) >= max(1, len(fits))
    return True


def records(text: str, path: str) -> list[tuple[str, Any]]:
    lines = text.split("\n")
    if (header := _header(lines)) is None or header.names.count("prompt") != 1:
        raise ValueError(f"{path} needs a header with exactly one column named prompt")
    below, names, delimiter = lines[header.line :], header.names, header.delimiter
    if len(names) == 1 and path.lower().endswith(".tsv"):
        delimiter = "\t"
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    markdown = delimiter == "|" and below and RULE.fullmatch(below[0])
    found = []
    for line, cells in _markdown(below) if markdown else _separated(below, delimiter, path, header.line):
        where, record = f"{path}, line {header.line + line}", dict(zip(names, cells, strict=False))
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(f"{where}: there are more cells than columns: quote a prompt that holds {delimiter!r}")
        if record.get("prompt", "").strip():
            found.append((where, {name: record.get(name) for name in COLUMNS}))
        elif any(cell.strip() for cell in cells):
            raise ValueError(f"{where}: the prompt is empty")
    return found


def _markdown(lines: list[str]) -> Iterator[Row]:
    for number, line in enumerate(lines[1:], 2):
        yield number, [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)]


def _separated(lines: list[str], delimiter: str, path: str, offset: int) -> Iterator[Row]:
    """A quoted cell keeps its spaces."""
    at = 0
    while at < len(lines):
        following = (lines[index] + "\n" for index in range(at, len(lines)))
        reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells, taken = next(reader), reader.line_num
        except csv.Error as error:
            if delimiter != "\t":  # only between tabs do programs write quotes as they are
                cause = f"a quote is misplaced or never closed ({error})"
                raise ValueError(f"{path}, line {offset + at + 1}: {cause}") from None
            cells, taken = lines[at].split("\t"), 1
        written = "\n".join(lines[at : at + taken])
        yield at + 1, [x if '"{}"'.format(x.replace('"', '""')) in written else x.strip() for x in cells]
        at += taken
