"""`module:Name`, as a user types it. Never give this a string that came from a model's files."""

import importlib
import os
import sys
from typing import Any

from jspec.runtime.validation import did_you_mean


def imported(reference: str) -> Any:
    """The current folder is searched last, and only for this import."""
    module, _, name = reference.replace(".py:", ":").partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise ValueError(f"{reference!r} is not of the form module:Name")
    sys.path.append(here := os.getcwd())
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f"cannot import {reference} ({error}): install it, or run from its folder") from error
    finally:
        del sys.path[-1 - sys.path[::-1].index(here)]
    if not hasattr(found, name):
        raise ValueError(f"{module} has no {name}: {did_you_mean(name, [x for x in dir(found) if x[0] != '_'])}")
    return getattr(found, name)
