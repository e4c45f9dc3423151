"""Tables: separated by commas, semicolons, tabs or bars, or in Markdown.

A header is known by the columns that are `wanted`: `prompt`, or those that a template names.
"""

import contextlib
import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

HEADER_SEARCH_LINES = 20
LONGEST_CELL = 1 << 28
COLUMNS = ("prompt", "system", "system_prompt", "tools")
RULE = re.compile(r"[\s|:]*-[\s|:-]*")  # under the header of a Markdown table

FENCE = "```"  # around a table that was copied from a chat
TITLE_LINES = 5
TITLE_WORDS = 12  # on a line
SENTENCE_END = re.compile(r"[?!\u061f\u3002\uff01\uff1f]|\.[\"')]*$")
REQUEST = re.compile(
    r"(who|what|when|where|which|why|how|is|are|can|could|do|does|should|would|please|you|i|hi|hello|name|write|tell"
    r"|give|list|explain|describe|translate|summari[sz]e|say|solve|find|compare|define|create|make|suggest)\s",
    re.IGNORECASE,
)

Row = tuple[int, list[str] | csv.Error]  # its first line, counted from below the header, and its cells


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    column: int  # the first of those that are wanted


def _header(lines: list[str], wanted: Sequence[str]) -> Header | None:
    """The first line that has any of the wanted columns."""
    lowered = {name.lower() for name in wanted}
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            for cells in _splits(line, delimiter):
                names = [cell.strip().strip('"*`').strip() for cell in cells]
                columns = [column for column, name in enumerate(names) if name.lower() in lowered]
                if columns:
                    return Header(number, delimiter, names, columns[0])
    return None


def _splits(line: str, delimiter: str) -> Iterator[list[str]]:
    """A quoted name may hold the delimiter. But a header's quotes may also be misplaced."""
    with contextlib.suppress(csv.Error):
        yield from csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True)
    yield line.split(delimiter)


def is_table(text: str, stated_text: bool, wanted: Sequence[str]) -> bool:
    """For a file whose name does not say so. Prose may hold the word `prompt` too, but has spaces after its commas."""
    lines = [line for line in text.split("\n", 2 * HEADER_SEARCH_LINES)[: 2 * HEADER_SEARCH_LINES] if line.strip()]
    if (header := _header(lines, wanted)) is None:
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


def records(
    lines: Iterator[str], path: str, stated_table: bool, wanted: Sequence[str]
) -> Iterator[tuple[str, Cells | ValueError]]:
    """Each row with its place. `stated_table` is whether the file's name says that it is a table."""
    first = list(itertools.islice(lines, HEADER_SEARCH_LINES + 1))
    header = _header(first, wanted)
    if header is None:
        raise ValueError(f"{path} needs a header with exactly one column named {' and one named '.join(wanted)}")
    if len(header.names) == 1 and path.lower().endswith(".tsv"):
        header = header._replace(delimiter="\t")
    above = first[: header.line - 1]
    is_fenced = any(line.startswith(FENCE) for line in above)
    _check_title(above, header, path, stated_table)
    _check_names(header, path)

    csv.field_size_limit(max(LONGEST_CELL, csv.field_size_limit()))
    below = itertools.chain(first[header.line :], lines)
    is_markdown = header.delimiter == "|" and RULE.fullmatch("".join(first[header.line : header.line + 1]))
    for line, cells in _markdown(below) if is_markdown else _separated(below, header.delimiter):
        where = f"{path}, line {header.line + line}"
        if is_fenced and cells == [FENCE]:
            continue
        if isinstance(cells, csv.Error):
            yield where, ValueError(f"{where}: a quote is misplaced or never closed ({cells})")
        elif any(cell.strip() for cell in cells[len(header.names) :]):
            cause = f"there are more cells than columns: quote a prompt that holds {header.delimiter!r}"
            yield where, ValueError(f"{where}: {cause}")
        elif any(cell.strip() for cell in cells):
            yield where, _named(cells, header.names)


def _named(cells: list[str], names: list[str]) -> Cells:
    row = Cells()
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if not name and not cell:
            continue
        if name in row:  # a second column without a name
            name = f"column {number}"
            while name in names:
                name += "_"
        row[name] = cell
    return row


def _check_names(header: Header, path: str) -> None:
    seen = set()
    for name in filter(None, header.names):
        key = name.lower() if name.lower() in COLUMNS else name  # ours are read in any case
        if key in seen:
            raise ValueError(f"{path}, line {header.line}: two columns are named {name!r}: rename one")
        seen.add(key)


def _check_title(above: list[str], header: Header, path: str, stated_table: bool) -> None:
    """The lines above a header are passed over, so none of them may be something that could be a prompt."""
    texts = [line.strip(f' \t"{header.delimiter}') for line in above]
    has_gap = bool(texts) and not texts[-1]
    # Comments, fences and Excel's note of the delimiter say themselves that they are no prompts.
    numbers = [number for number, text in enumerate(texts, 1) if text and not text.startswith(("#", FENCE, "sep="))]
    for number in numbers:
        line = above[number - 1]
        text = texts[number - 1]
        if has_gap:
            stands_apart = len(numbers) <= TITLE_LINES
        elif len(header.names) == 1:  # any line has the shape of a row
            stands_apart = len(numbers) == 1
        else:  # a spreadsheet pads a title with empty cells
            stands_apart = (stated_table or line.endswith(header.delimiter)) and not _fills_a_row(line, header)
        if not stands_apart or _reads_as_prompt(text):
            raise ValueError(
                f"{path}, line {number}: {text[:60]!r} could be a prompt, but line {header.line} looks like the header "
                "of a table. If it is a title, begin it with #. If it is a prompt, move it below the header; or, if "
                "the file is no table, write the prompts as JSON Lines"
            )


def _fills_a_row(line: str, header: Header) -> bool:
    """Whether a line has text in the column of prompts, and in another."""
    cells = [cell.strip() for cell in line.split(header.delimiter)]
    return any(cells[header.column : header.column + 1]) and sum(map(bool, cells)) > 1


def _reads_as_prompt(text: str) -> bool:
    """A title is a few words, and neither a sentence nor a request."""
    if SENTENCE_END.search(text) or len(text.split()) > TITLE_WORDS:
        return True
    return bool(REQUEST.match(text)) and not text.lower().endswith("prompts")


def _markdown(lines: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(itertools.islice(lines, 1, None), 2):
        yield number, [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)]


def _separated(lines: Iterator[str], delimiter: str) -> Iterator[Row]:
    """A quoted cell keeps its spaces. A row that cannot be read is taken for one line."""
    again = deque[str]()
    number = 1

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
