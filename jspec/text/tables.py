"""Tables with a `prompt` column: separated by commas, semicolons, tabs or bars, or in Markdown."""

import contextlib
import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

HEADER_SEARCH_LINES, LONGEST_CELL = 20, 1 << 28
COLUMNS = ("prompt", "system", "system_prompt", "tools")
RULE = re.compile(r"[\s|:]*-[\s|:-]*")  # under the header of a Markdown table

Row = tuple[int, list[str] | csv.Error]  # its first line, counted from below the header, and its cells


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _header(lines: list[str]) -> Header | None:
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            names = [name.strip().strip('"*`').strip() for name in line.split(delimiter)]
            if "prompt" in map(str.lower, names):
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


class Cells(dict[str, str]):
    """A row, under the names in its header."""

    def read(self, where: str) -> dict[str, str | None]:
        """The columns that make its prompt."""
        cells = {name.lower(): cell for name, cell in self.items()}
        if not cells.get("prompt", "").strip():
            raise ValueError(f"{where}: the prompt is empty")
        return {name: cells.get(name) for name in COLUMNS}


def records(lines: Iterator[str], path: str) -> Iterator[tuple[str, Cells | ValueError]]:
    first = list(itertools.islice(lines, HEADER_SEARCH_LINES + 1))
    if (header := _header(first)) is None or [name.lower() for name in header.names].count("prompt") != 1:
        raise ValueError(f"{path} needs a header with exactly one column named prompt")
    below, names, delimiter = itertools.chain(first[header.line :], lines), header.names, header.delimiter
    if len(names) == 1 and path.lower().endswith(".tsv"):
        delimiter = "\t"
    csv.field_size_limit(max(LONGEST_CELL, csv.field_size_limit()))
    markdown = delimiter == "|" and RULE.fullmatch("".join(first[header.line : header.line + 1]))
    for line, cells in _markdown(below) if markdown else _separated(below, delimiter):
        where = f"{path}, line {header.line + line}"
        if isinstance(cells, csv.Error):
            yield where, ValueError(f"{where}: a quote is misplaced or never closed ({cells})")
        elif any(cell.strip() for cell in cells[len(names) :]):
            cause = f"there are more cells than columns: quote a prompt that holds {delimiter!r}"
            yield where, ValueError(f"{where}: {cause}")
        elif any(cell.strip() for cell in cells):
            yield where, Cells((name, cell) for name, cell in zip(names, cells, strict=False) if name or cell)


def _markdown(lines: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(itertools.islice(lines, 1, None), 2):
        yield number, [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)]


def _separated(lines: Iterator[str], delimiter: str) -> Iterator[Row]:
    """A quoted cell keeps its spaces. A row that cannot be read is taken for one line."""
    again, number = deque[str](), 1

    def reading(taken: list[str]) -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
            yield line + "\n"

    while True:
        taken: list[str] = []
        try:
            cells: Any = next(csv.reader(reading(taken), delimiter=delimiter, skipinitialspace=True, strict=True), None)
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0].split("\t") if delimiter == "\t" else error  # only there are quotes written as they are
        if cells is None:
            return
        if isinstance(cells, list):
            written = "\n".join(taken)
            cells = [x if '"{}"'.format(x.replace('"', '""')) in written else x.strip() for x in cells]
        yield number, cells
        number += len(taken)
