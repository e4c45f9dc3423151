"""Reads a text file however an editor or a spreadsheet saved it."""

import contextlib
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

MAX_BYTES = 1 << 30
NAME_IT = "save it as UTF-8, or name its encoding, as in --encoding cp1252 for Excel on Windows"


def read_text(path: str | Path, encoding: str | None = None, limit: int | None = None, way_out: str = NAME_IT) -> str:
    """`-` is standard input. Without an `encoding` it is UTF-8, UTF-16 or UTF-32. Line ends become newlines."""
    limit = limit or MAX_BYTES
    too_large = ValueError(f"{path} is over the limit of {limit >> 20:,} MiB")
    with _opened(path) as stream:
        if path != "-" and Path(path).expanduser().stat().st_size > limit:
            raise too_large
        if len(data := stream.read(limit + 1)) > limit:  # a pipe has no size to ask for
            raise too_large
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise _unknown(encoding) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not {encoding.upper()} text: {way_out}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: this has a zero byte, so it is not {encoding.upper()} text: {way_out}")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def open_text(path: str | Path, encoding: str | None = None) -> Iterator[TextIO]:
    """As `read_text`, but of any size. A byte that is no text becomes a lone surrogate, and spoils only its record."""
    with _opened(path) as stream:
        encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
        try:
            text = io.TextIOWrapper(stream, encoding, "surrogateescape")
        except LookupError:
            raise _unknown(encoding) from None
        try:
            yield text
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not {encoding.upper()} text: {NAME_IT}") from None


def _opened(path: str | Path) -> Any:
    if path != "-" and (not (file := Path(path).expanduser()).exists() or file.is_dir()):
        raise FileNotFoundError(f"there is no file {path}")
    return contextlib.nullcontext(sys.stdin.buffer) if path == "-" else file.open("rb")


def _unknown(encoding: str) -> ValueError:
    return ValueError(f"encoding={encoding!r} is unknown: give one such as utf-8, cp1252 or shift_jis")
