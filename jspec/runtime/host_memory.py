"""The host's memory: how much is free, and giving back what this process no longer uses."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


class CgroupFiles(NamedTuple):
    """What one version of Linux's control groups calls things."""

    controller: str  # in MEMBERSHIP, and its folder under CGROUP
    limit: str
    usage: str
    page_cache: tuple[str, ...]  # the keys of memory.stat that count what the kernel can take back


CGROUP_VERSIONS = (
    CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    CgroupFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
)


def release() -> None:
    """Compiling frees hundreds of megabytes in small blocks, which glibc keeps unless it is asked."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def free_bytes() -> int:
    """Returns the memory that can be taken without swapping, within the limits of a container or a job."""
    free = psutil.virtual_memory().available
    for folder, files in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # a group without a limit has no file, or says "max"
            limit = int((folder / files.limit).read_text())
            usage = int((folder / files.usage).read_text())
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            page_cache = sum(int(counts.get(key, 0)) for key in files.page_cache)
            free = min(free, limit - usage + page_cache)
    return max(0, free)


def total_bytes() -> int:
    """Returns all of the memory, free or not, within the limits of a container or a job."""
    total = psutil.virtual_memory().total
    for folder, files in _cgroups():
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int((folder / files.limit).read_text()))
    return total


def most_bytes() -> int:
    """Returns the most that this process could still take."""
    if psutil.LINUX:
        return min(free_bytes(), total_bytes())
    return total_bytes() - psutil.Process().memory_info().rss  # macOS and Windows page other programs out to make room


def _cgroups() -> Iterator[tuple[Path, CgroupFiles]]:
    """Yields this process's control groups and their ancestors, any of which may hold the limit."""
    try:
        memberships = [line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()]
    except OSError:
        memberships = []
    for files in CGROUP_VERSIONS:
        paths = [path for _, controllers, path in memberships if files.controller in controllers.split(",")]
        own = Path(paths[0].lstrip("/") if paths else "")
        for group in (own, *own.parents):
            yield CGROUP / files.controller / group, files
