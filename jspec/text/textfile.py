"""Reads a text file however an editor or a spreadsheet saved it."""

import codecs
import sys
from contextlib import nullcontext
from pathlib import Path

MAX_BYTES = 1 << 30
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str | Path) -> str:
    """`-` is standard input. Line ends become newlines."""
    file = Path(path).expanduser()
    if path != "-" and (not file.exists() or file.is_dir()):
        raise FileNotFoundError(f"there is no file {path}")
    too_large = ValueError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB: split it")
    if path != "-" and file.stat().st_size > MAX_BYTES:
        raise too_large
    with nullcontext(sys.stdin.buffer) if path == "-" else file.open("rb") as stream:
        if len(data := stream.read(MAX_BYTES + 1)) > MAX_BYTES:  # a pipe has no size to ask for
            raise too_large
    encoding = next((name for mark, name in MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 4 * data[:200].count(0) > len(data[:200]):  # ASCII in UTF-16 without a mark
        encoding = "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not {encoding.upper()} text: save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: this has a zero byte, so it is not text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
