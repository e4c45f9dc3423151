"""A digest of everything that a compiled program depends on, so that a stale one is never found on the disk."""

import dataclasses
import functools
import hashlib
import os
import types
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np

import pallas_kernels
from jspec.runtime import IMPORTED_AT

OWN_PACKAGES = ("jspec", "pallas_kernels")
LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "einops", "optax")
KNOWN_PACKAGES = (*OWN_PACKAGES, *LIBRARIES, "builtins", "ml_dtypes")
VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
# Settings of jax with one of these in their name change no program.
IRRELEVANT_SETTINGS = ("cache", "log_", "logging", "traceback", "dump")


class ForeignCode(Exception):
    """A value whose behaviour no digest of ours covers, such as a user's own drafter."""


def of_value(value: object) -> str | None:
    """Covers the value, jspec's source and the environment. None if it holds foreign code, which must be traced."""
    if _source() is None:
        return None
    try:
        return of_text(f"{_source()} {_describe(value)}")
    except ForeignCode:
        return None


def of_text(text: str) -> str:
    """Covers the text and the environment: the versions, the settings and the devices."""
    device = jax.local_devices()[0]
    settings = {
        name: value
        for name, value in sorted(jax.config.values.items())
        if not any(word in name for word in IRRELEVANT_SETTINGS)
    }
    environment = (
        _versions(),
        settings,
        [os.environ.get(name) for name in VARIABLES],
        (device.device_kind, device.client.platform_version, os.cpu_count()),
        (jax.process_index(), jax.process_count()),
    )
    return hashlib.sha256(f"{environment} {text}".encode()).hexdigest()


@functools.cache
def _versions() -> list[str]:
    return [version(name) for name in LIBRARIES]


@functools.cache
def _source() -> str | None:
    """None if a file has changed since the import, as the code that runs may then be another."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parent.parent, Path(pallas_kernels.__file__).parent):
        paths = sorted(package.rglob("*.py"))
        if not paths:
            return None
        for path in paths:
            digest.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes())
            if path.stat().st_mtime > IMPORTED_AT:
                return None
    return digest.hexdigest()


def _describe(value: object) -> str:
    """Unlike `repr`, it leaves nothing out, and refuses what it does not know."""
    match value:
        case type() | types.FunctionType():
            if value.__module__.partition(".")[0] not in KNOWN_PACKAGES or "<" in value.__qualname__:
                raise ForeignCode(value.__qualname__)
            return f"{value.__module__}.{value.__qualname__}"
        case (
            None | bool() | int() | float() | str() | bytes() | np.dtype() | np.generic() | jax.sharding.PartitionSpec()
        ):
            return repr(value)
        case jax.tree_util.PyTreeDef():
            parts: object = value.node_data(), value.children()
        case jax.ShapeDtypeStruct():
            parts = value.shape, value.dtype, value.weak_type, value.sharding
        case jax.sharding.NamedSharding():
            parts = value.mesh, value.spec, value.memory_kind
        case jax.sharding.Mesh():
            return f"{value!r} {value.device_ids.tolist()}"
        case tuple() | list():
            return f"{_describe(type(value))}({', '.join(map(_describe, value))})"
        case set() | frozenset():
            parts = sorted(map(_describe, value))
        case Mapping():
            parts = list(value.items())
        case _ if dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value) if field.compare]  # as jax does
            parts = [(name, getattr(value, name)) for name in fields]
        case _:
            raise ForeignCode(type(value).__qualname__)
    return f"{_describe(type(value))}{_describe(parts)}"
