"""Compiled programs for several processes, each of which has a folder of its own. They need share no disk.

All must load a program, or all compile it. Otherwise they wait for each other for ever: on a CPU in its first
collective, and on a GPU where they share out the tuning.
"""

import contextlib
import secrets
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

BUCKETS = 1024  # of names, since an exchange has a fixed size


def reconcile(folder: Path, usable: bool) -> bool:
    """Drops the programs that another process lacks. False unless every process can use its folder."""
    history, sums, files = folder / "history", np.zeros(BUCKETS, np.int64), list(folder.glob("*-cache"))
    own = secrets.randbits(31)
    with contextlib.suppress(OSError, ValueError):
        own = int(history.read_text()) % 2**31
    for file in files:
        sums[_digest(file) % BUCKETS] += 1 + _digest(file) // BUCKETS
    histories, sums = multihost_utils.process_allgather((np.int32(own), sums.astype(np.int32)))
    # Folders that were filled apart may hold as many programs of a name, and yet other ones.
    apart = (histories != histories[0]).any()
    differing = (sums != sums[0]).any(0) | apart
    try:
        if usable:
            for file in files:
                if differing[_digest(file) % BUCKETS]:
                    file.unlink(missing_ok=True)
            history.write_text(str(zlib.crc32(histories.tobytes()) >> 1 if apart else own))
    except OSError:
        usable = False
    return bool(multihost_utils.process_allgather(np.bool_(usable)).all())


def _digest(file: Path) -> int:
    """On a CPU, a program's key differs from process to process, and only its function's name can be compared."""
    name = file.name.rsplit("-", 2)[0] if jax.default_backend() == "cpu" else file.name
    return zlib.crc32(name.encode())


def write_on_every_process() -> None:
    """jax writes only on the first, and has no setting for that. Should this fail, `reconcile` drops the first's."""
    from jax._src import compilation_cache, compiler

    def write(key: str, seconds: float, name: str, backend: Any, executable: Any, callbacks: Any = ()) -> None:
        if not callbacks:
            with contextlib.suppress(Exception):  # as in jax, a program that cannot be stored only costs time
                compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))

    if jax.process_index() > 0:
        compiler._cache_write = write  # type: ignore[assignment]
