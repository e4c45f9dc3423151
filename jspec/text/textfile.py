"""Reads a text file however an editor or a spreadsheet saved it."""

import contextlib
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jspec.text.file_kinds import SIGNATURE_BYTES, check_is_text

MAX_BYTES = 1 << 30
NAME_IT = "save it as UTF-8, or name its encoding, as in --encoding cp1252 for Excel on Windows"
UNDECODED = re.compile("[\udc80-\udcff]")  # what a byte that is no text becomes


@contextlib.contextmanager
def open_text(path: str | Path, encoding: str | None = None) -> Iterator[TextIO]:
    """`-` is standard input. Without an `encoding` it is UTF-8, UTF-16 or UTF-32. Line ends become newlines.

    A byte that is no text is left `UNDECODED`, so that it spoils only its record.
    """
    with _opened(path) as stream, _decoded(stream, path, encoding, NAME_IT) as text:
        yield text


def read_text(path: str | Path, encoding: str | None = None, limit: int | None = None, way_out: str = NAME_IT) -> str:
    """As `open_text`, but all at once, up to `limit` bytes. A byte that is no text is an error."""
    limit = limit or MAX_BYTES
    too_large = ValueError(f"{path} is over the limit of {limit >> 20:,} MiB")
    with _opened(path) as stream:
        if path != "-" and Path(path).expanduser().stat().st_size > limit:
            check_is_text(path, stream.read(SIGNATURE_BYTES))
            raise too_large
        data = stream.read(limit + 1)
    if len(data) > limit:  # a pipe has no size to ask for
        raise too_large
    with _decoded(io.BufferedReader(io.BytesIO(data)), path, encoding, way_out) as decoded:
        text = decoded.read()
        not_text = f"not {decoded.encoding.upper()} text: {way_out}"
    if undecoded := UNDECODED.search(text):
        raise ValueError(f"{path}, line {_line_at(text, undecoded.start())}: this is {not_text}")
    if (zero := text.find("\0")) >= 0:
        raise ValueError(f"{path}, line {_line_at(text, zero)}: this has a zero byte, so it is {not_text}")
    return text.lstrip("\ufeff")


@contextlib.contextmanager
def _decoded(stream: io.BufferedReader, path: str | Path, encoding: str | None, way_out: str) -> Iterator[TextIO]:
    start = stream.peek(SIGNATURE_BYTES)
    check_is_text(path, start)
    encoding = encoding or json.detect_encoding(start)
    try:
        text = io.TextIOWrapper(stream, encoding, "surrogateescape")
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is unknown: give one such as utf-8, cp1252 or shift_jis") from None
    try:
        yield text
    except UnicodeError as error:  # UTF-16 and UTF-32 cannot go on after a fault
        raise ValueError(f"{path} is not {encoding.upper()} text ({error}): {way_out}") from None
    finally:
        if not text.closed:
            text.detach()  # or it would close standard input


def _opened(path: str | Path) -> contextlib.AbstractContextManager[Any]:
    if path == "-":
        return contextlib.nullcontext(sys.stdin.buffer)
    file = Path(path).expanduser()
    if file.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a file in it")
    if not file.exists():
        raise FileNotFoundError(f"there is no file {path}")
    return file.open("rb")


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
