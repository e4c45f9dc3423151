"""Files that people give in place of text, known by their extension or by their first bytes."""

import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

SIGNATURE_BYTES = 64
UNPACK = "unpack it first"
SAVE_AS_TEXT = "save its text as a .txt file"
TO_JSON_LINES = "write its records as JSON Lines"


class FileKind(NamedTuple):
    name: str
    extensions: str  # with spaces between them
    signature: bytes | None  # a pattern for the first bytes
    way_out: str


PARQUET = FileKind(
    "a Parquet file", ".parquet .pq", rb"PAR1\x15", "records are read from Parquet only in a file, and not from a pipe"
)
FILE_KINDS = (
    PARQUET,
    FileKind(
        "an Arrow file",
        ".arrow .feather",
        rb"ARROW1\0|\xff\xff\xff\xff",
        f"{TO_JSON_LINES}, as the to_json of datasets and of pandas do",
    ),
    FileKind("an Excel workbook", ".xlsx .xlsm .xlsb .xls", None, "save the sheet as CSV UTF-8"),
    FileKind("a spreadsheet", ".ods .numbers", None, "save the sheet as CSV"),
    FileKind("a word processor's document", ".docx .doc .odt .pages .rtf", rb"\{\\rtf1", SAVE_AS_TEXT),
    FileKind("an Office 97-2003 file", "", rb"\xd0\xcf\x11\xe0", "save it as CSV UTF-8, or as a .txt file"),
    FileKind("a PDF", ".pdf", rb"%PDF-\d", SAVE_AS_TEXT),
    FileKind("compressed with gzip", ".gz .tgz", rb"\x1f\x8b", f"{UNPACK}, as gunzip does"),
    FileKind("compressed with bzip2", ".bz2", rb"BZh\d1AY&SY", f"{UNPACK}, as bunzip2 does"),
    FileKind("compressed with xz", ".xz", rb"\xfd7zXZ", f"{UNPACK}, as unxz does"),
    FileKind("compressed with Zstandard", ".zst .zstd", rb"\x28\xb5\x2f\xfd", f"{UNPACK}, as unzstd does"),
    FileKind("a zip archive", ".zip", rb"PK\x03\x04", f"{UNPACK}, or if it is a workbook, save the sheet as CSV"),
    FileKind("an archive", ".tar .7z .rar", rb"7z\xbc\xaf|Rar!\x1a", UNPACK),
    FileKind("an SQLite database", ".sqlite .sqlite3", rb"SQLite format 3\0", TO_JSON_LINES),
    FileKind("a NumPy file", ".npy .npz", rb"\x93NUMPY", TO_JSON_LINES),
    FileKind("a pickle", ".pkl .pickle .pt", rb"\x80[\x04\x05]\x95", TO_JSON_LINES),
    FileKind("a binary file of records", ".avro .orc .h5 .hdf5 .tfrecord", rb"Obj\x01|\x89HDF", TO_JSON_LINES),
    FileKind("an image", ".png .jpg .jpeg .gif .webp", rb"\x89PNG|\xff\xd8\xff", "jspec runs only text"),
    FileKind(
        "a Git LFS pointer",
        "",
        rb"version https://git-lfs\.github\.com/spec/",
        "fetch the file itself with git lfs pull",
    ),
)


def check_is_text(path: str | Path, start: bytes) -> None:
    """The extension is asked first, since many kinds are zip archives inside."""
    extension = Path(path).suffix.lower()
    kinds = [kind for kind in FILE_KINDS if extension in kind.extensions.split() and kind is not PARQUET]
    kinds += [kind for kind in FILE_KINDS if kind.signature and re.match(kind.signature, start)]
    if kinds:
        name = "standard input" if path == "-" else path
        raise ValueError(f"{name} is {kinds[0].name}, not text: {kinds[0].way_out}")


def has_parquet_name(path: str | Path) -> bool:
    return Path(path).suffix.lower() in PARQUET.extensions.split()


def is_parquet(path: str) -> bool:
    """Whether it is a regular file with Parquet's extension or first bytes."""
    file = Path(path).expanduser()
    if path == "-" or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(SIGNATURE_BYTES)
    if start.startswith(b"version https://git-lfs"):  # a pointer has the name of the file that it stands for
        return False
    return has_parquet_name(path) or start.startswith(b"PAR1\x15")


def check_pyarrow(path: str) -> None:
    if importlib.util.find_spec("pyarrow") is None:
        raise ValueError(f"{path} is Parquet, which needs pyarrow: run `pip install pyarrow`")
