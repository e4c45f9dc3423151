"""What is kept between runs: compiled programs and measurements of this machine. All of it can be deleted."""

import contextlib
import functools
import hashlib
import json
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache

from jspec.runtime import host_caches

VERSION = 4
Value = TypeVar("Value")


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jspec"
    return Path(os.environ.get("JSPEC_CACHE") or default)


@functools.cache
def _machine() -> str:
    """Home folders are shared between machines, and neither timings nor CPU code carry over."""
    description = platform.machine() + platform.processor()
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        description += "".join(sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))}))
    return hashlib.sha256(description.encode()).hexdigest()[:12]


def keep_compilations() -> None:
    """Turns on jax's persistent cache, in the user's place for it if there is one. Every process must call it."""
    chosen = jax.config.jax_compilation_cache_dir
    several = jax.process_count() > 1
    own_part = "compiled"
    if several:
        own_part += f"-{jax.process_index()}-of-{jax.process_count()}"
    # jax alone would write on the first process only. On a CPU, that one's next run would then deadlock.
    if chosen is not None and (not several or jax.default_backend() != "cpu" or Path(chosen).name == own_part):
        return
    path = Path(chosen or folder()) / _machine() / own_part
    usable = False
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
        _remove_damaged(path)
        usable = True
    if several:
        usable = host_caches.reconcile(path, usable)
    jax.config.update("jax_compilation_cache_dir", str(path) if usable else None)
    compilation_cache.reset_cache()
    if not usable:
        return
    if several:  # whether a program is kept must not depend on one host's clock
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        host_caches.write_on_every_process()
    elif "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:  # a start has many small programs
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _remove_damaged(programs: Path) -> None:
    """A kill or a full disk cuts a file short, and jax never replaces one. Each is checked when it changes."""
    from jax._src.compilation_cache import decompress_executable

    sound, stamps = load(f"sound programs in {programs.name}") or {}, {}
    for file in programs.glob("*-cache"):
        try:
            if sound.get(file.name) != (stamp := [file.stat().st_size, file.stat().st_mtime_ns]):
                decompress_executable(file.read_bytes())
            stamps[file.name] = stamp
        except Exception:  # each compression library has its own
            with contextlib.suppress(OSError):
                file.unlink()
    if stamps != sound:
        store(f"sound programs in {programs.name}", stamps)


def _path(what: str) -> Path:
    key = f"{VERSION}, jax {jax.__version__}, {os.cpu_count()} cores: {what}"
    return folder() / _machine() / "measured" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def load(what: str) -> Any:
    """None if there is no entry, or a damaged one."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(_path(what).read_text())["value"]
    return None


def store(what: str, value: Any) -> None:
    """The value must be JSON. A read-only disk only costs time."""
    with contextlib.suppress(OSError):
        _path(what).parent.mkdir(parents=True, exist_ok=True)
        _path(what).write_text(json.dumps({"key": what, "value": value}))


def measured(what: str, measure: Callable[[], Value]) -> Value:
    if (value := load(what)) is None:
        store(what, value := measure())
    return value
