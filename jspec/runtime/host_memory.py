"""The host's memory: how much is free, and giving back what this process no longer uses."""

import contextlib
import ctypes
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def release() -> None:
    """Compiling frees hundreds of megabytes in small blocks, which glibc keeps unless it is asked."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def free_bytes() -> int:
    """Within the limit of the container, if there is one. 0 if it cannot be told."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit, used = (int((CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        cached = int(dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())["file"])
        return min(limit - used + cached, _available())
    return _available()


def total_bytes() -> int:
    """The same of all the memory, free or not."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0
    with contextlib.suppress(OSError, ValueError):
        return min(total, int((CGROUP / "memory.max").read_text()))
    return total


def _available() -> int:
    try:
        with open("/proc/meminfo") as file:
            return next(int(line.split()[1]) << 10 for line in file if line.startswith("MemAvailable"))
    except (OSError, StopIteration):
        return total_bytes() // 2
