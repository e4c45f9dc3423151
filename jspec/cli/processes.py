"""Runs a command as one of several processes."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from jspec.cli import command, flags
from jspec.runtime.validation import first_line


@contextlib.contextmanager
def joined(values: dict[str, Any]) -> Iterator[bool]:
    """Connects to the other processes, if the flags name any. Yields whether this is the one that prints results."""
    if not (settings := flags.pick(values, flags.HOSTS)):
        yield True
        return
    import jax

    from jspec.parallel import hosts

    hosts.connect(**settings)
    results = os.fdopen(os.dup(1), "w") if jax.process_index() == 0 else open(os.devnull, "w")  # noqa: SIM115
    os.dup2(2, 1)  # the library behind the CPU's collectives announces itself on stdout
    try:
        with results, contextlib.redirect_stdout(results):
            yield jax.process_index() == 0
    except BrokenPipeError:
        os._exit(141)
    except (ValueError, OSError, jax.errors.JaxRuntimeError, KeyboardInterrupt) as error:
        # A normal exit would wait for the others, which may be dead, or waiting for this one.
        lost = "Gloo" in str(error) or isinstance(error, jax.errors.JaxRuntimeError)
        cause = first_line(error)
        if os.environ.get("JSPEC_TRACEBACK"):
            traceback.print_exc()
        command.report(
            f"the devices failed, or another process has ended ({cause})" if lost else cause or "interrupted"
        )
        sys.stderr.flush()
        os._exit(1 if lost else 2 if cause else 130)
