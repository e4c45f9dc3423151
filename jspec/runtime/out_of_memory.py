"""Turns XLA's report that a device has run out of memory into one that names the way out."""

import contextlib
import re
from collections.abc import Iterator

from jspec.runtime.validation import first_line

# A kernel's fast memory has a fixed size, so no setting of the user's would make room there.
FAST_MEMORY = re.compile(r"\b[vs]mem\b|shared memory", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether it is XLA's report about a device's main memory."""
    return str(error).startswith("RESOURCE_EXHAUSTED") and not FAST_MEMORY.search(first_line(error))


@contextlib.contextmanager
def explained(work: str, way_out: str) -> Iterator[None]:
    """Also serves as a decorator."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # jax raises the second for an array that a call has left invalid
        if not is_out_of_memory(error):
            raise
        raise ValueError(
            f"the device ran out of memory while {work}: {way_out}. XLA says: {first_line(error)}"
        ) from error
