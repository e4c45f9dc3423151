"""Tells whether the files in a folder have been changed or replaced, without reading them."""

from pathlib import Path
from typing import NamedTuple


class FileStamp(NamedTuple):
    size: int
    modified_ns: int


def stamps(folder: Path, pattern: str = "*") -> dict[str, FileStamp]:
    """Returns them by file name. The folder need not exist."""
    statuses = {path.name: path.stat() for path in folder.glob(pattern) if path.is_file()}
    return {name: FileStamp(status.st_size, status.st_mtime_ns) for name, status in statuses.items()}
