"""Reads a text file however an editor or a spreadsheet saved it."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

MAX_BYTES = 1 << 30
NAME_IT = "save it as UTF-8, or name its encoding, as in --encoding cp1252 for Excel on Windows"


def read_text(path: str | Path, encoding: str | None = None, limit: int | None = None, way_out: str = NAME_IT) -> str:
    """`-` is standard input. Without an `encoding` it is UTF-8, UTF-16 or UTF-32. Line ends become newlines."""
    file, limit = Path(path).expanduser(), limit or MAX_BYTES
    if path != "-" and (not file.exists() or file.is_dir()):
        raise FileNotFoundError(f"there is no file {path}")
    too_large = ValueError(f"{path} is over the limit of {limit >> 20:,} MiB")
    if path != "-" and file.stat().st_size > limit:
        raise too_large
    with nullcontext(sys.stdin.buffer) if path == "-" else file.open("rb") as stream:
        if len(data := stream.read(limit + 1)) > limit:  # a pipe has no size to ask for
            raise too_large
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is unknown: give one such as utf-8, cp1252 or shift_jis") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not {encoding.upper()} text: {way_out}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: this has a zero byte, so it is not {encoding.upper()} text: {way_out}")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
