"""Compiled programs, shared within the process and kept on the disk."""

import contextlib
import pickle
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from jspec.runtime import disk_cache

_IN_USE = weakref.WeakValueDictionary[str, Compiled]()


def load(key: str, mesh: jax.sharding.Mesh) -> Compiled | None:
    """None if there is no such program, or it cannot be used."""
    if (program := _IN_USE.get(key)) is not None:
        return program
    if (content := disk_cache.load_bytes(key)) is None:
        return None
    devices = list(mesh.devices.flat)
    with contextlib.suppress(Exception):  # each back end has its own reasons to refuse one
        executable, inputs, outputs = pickle.loads(content)
        program = serialize_executable.deserialize_and_load(executable, inputs, outputs, devices[0].client, devices)
        _IN_USE[key] = program
    return program


def compile_and_store(key: str, lowered: Lowered, options: Mapping[str, Any]) -> Compiled:
    """A program that cannot be stored only costs time."""
    thread = threading.get_ident()
    from_jax_cache = threading.Event()

    def listen(event: str, **details: Any) -> None:
        if event.endswith("/cache_hits") and threading.get_ident() == thread:
            from_jax_cache.set()

    jax.monitoring.register_event_listener(listen)
    try:
        program = lowered.compile(dict(options))
    finally:
        jax.monitoring.unregister_event_listener(listen)

    _IN_USE[key] = program
    if not from_jax_cache.is_set():  # on a CPU, a program that has been loaded is stored without its machine code
        with contextlib.suppress(Exception):  # jax, pickle and each back end have their own reasons
            disk_cache.store_bytes(key, pickle.dumps(serialize_executable.serialize(program)))
    return program
