"""What is kept between runs: compiled programs, quantised drafters and measurements. All of it can be deleted."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

VERSION = 5
DEFAULT_GIGABYTES = 4.0
DIGEST_BYTES = 32
Value = TypeVar("Value")


def folder() -> Path:
    if chosen := os.environ.get("JSPEC_CACHE"):
        return Path(chosen)
    beside_jax = jax.config.jax_compilation_cache_dir
    if beside_jax and "://" not in beside_jax:
        return Path(beside_jax) / "jspec"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jspec"


def load(what: str) -> Any:
    """None if there is no entry, or a damaged one."""
    content = load_bytes(what)
    return None if content is None else json.loads(bytes(content))


def store(what: str, value: Any) -> None:
    """The value must be JSON."""
    store_bytes(what, json.dumps(value).encode())


def measured(what: str, measure: Callable[[], Value]) -> Value:
    if (value := load(what)) is None:
        value = measure()
        store(what, value)
    return value


def has(what: str) -> bool:
    """Whether there is an entry, which may yet prove damaged."""
    return os.path.exists(_path(what))


def load_bytes(what: str) -> memoryview | None:
    """None unless the entry is whole, and was stored under this very key."""
    path = _path(what)
    try:
        stored = np.fromfile(path, np.uint8).data  # NumPy asks for large pages, which fill sooner
    except OSError:
        return None
    content = stored[DIGEST_BYTES:]
    if stored[:DIGEST_BYTES] != _checksum(path, content):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # it is now the last to be evicted
    return content


def store_bytes(what: str, content: bytes) -> None:
    """A disk that is full or read-only only costs time."""
    path = _path(what)
    limit = _limit()
    if len(content) > limit:
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # With the suffix of an entry, what a kill leaves behind is evicted in its turn.
        descriptor, partial = tempfile.mkstemp(path.suffix, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_checksum(path, content), content])
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        if len(content) > limit / 100_000:  # a measurement is not worth listing the folder for
            _evict(limit)


def _limit() -> float:
    text = os.environ.get("JSPEC_CACHE_GB")
    try:
        return 1e9 * float(text or DEFAULT_GIGABYTES)
    except ValueError:
        raise ValueError(f"JSPEC_CACHE_GB={text!r} must be a number of gigabytes") from None


def _evict(limit: float) -> None:
    """Deletes the entries that were used longest ago, of any machine, until the rest fit."""
    statuses = {path: path.stat() for path in folder().glob("*/entries/*.jspec")}
    total = sum(status.st_size for status in statuses.values())
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns):
        if total <= limit:
            return
        path.unlink(missing_ok=True)
        total -= statuses[path].st_size


def _checksum(path: Path, content: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(content)
    return digest.digest()


def _path(what: str) -> Path:
    key = f"{VERSION}, jax {jax.__version__}, {os.cpu_count()} cores: {what}"
    return folder() / _machine() / "entries" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.jspec"


@functools.cache
def _machine() -> str:
    """Home folders are shared between machines, and neither timings nor CPU code carry over."""
    description = platform.machine() + platform.processor()
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        description += "".join(sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))}))
    return hashlib.sha256(description.encode()).hexdigest()[:12]
