"""Calls a Python function from inside a program.

jax's own callback ties a program to its process, so that it cannot be stored. With the native kernels, a program holds
only the function's name, and the function reads and writes XLA's buffers where they lie.
"""

import ctypes
import logging
import math
from collections.abc import Callable

import jax
import numpy as np

from pallas_kernels.backend import Backend

log = logging.getLogger("jspec")

# Takes an array of zeros to fill, and then the arguments. All are int32, and none may be kept after the call.
HostFunction = Callable[..., None]

_FUNCTIONS: dict[str, HostFunction] = {}


class _HostBuffer(ctypes.Structure):
    """As `kernels.cc` has it."""

    _fields_ = (("address", ctypes.c_void_p), ("rank", ctypes.c_int64), ("shape", ctypes.POINTER(ctypes.c_int64)))

    def as_array(self) -> np.ndarray:
        shape = self.shape[: self.rank]
        numbers = (ctypes.c_int32 * math.prod(shape)).from_address(self.address)
        return np.frombuffer(numbers, np.int32).reshape(shape)


def host_function(function: HostFunction) -> HostFunction:
    """Registers a function at import, since a program from the disk runs without being traced."""
    _FUNCTIONS[_name(function)] = function
    return function


def call_host(function: HostFunction, backend: Backend, shape: tuple[int, ...], *arguments: jax.Array) -> jax.Array:
    """Returns the array of this shape that a `host_function` has filled. It must be pure, and must not use jax."""
    result = jax.ShapeDtypeStruct(shape, np.int32)
    if backend.is_native:
        return jax.ffi.ffi_call(f"jspec_call_host_{backend.build}", result)(*arguments, name=_name(function))

    def filled(*arrays: jax.Array) -> np.ndarray:
        out = np.zeros(shape, np.int32)
        function(out, *map(np.asarray, arrays))
        return out

    return jax.pure_callback(filled, result, *arguments)


def connect(library: ctypes.CDLL) -> None:
    """Tells a build of the native kernels how to reach Python."""
    library.jspec_set_host(_run)


def _name(function: HostFunction) -> str:
    return f"{function.__module__}.{function.__qualname__}"


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.POINTER(_HostBuffer), ctypes.c_int64)
def _run(name: bytes, buffers: "ctypes._Pointer[_HostBuffer]", count: int) -> bool:
    """Runs on one of XLA's threads, for which ctypes takes Python's lock. Returns whether it succeeded."""
    try:
        _FUNCTIONS[name.decode()](*(buffers[index].as_array() for index in range(count)))
    except BaseException:  # none can pass through C++, which fails the program instead
        log.exception("%s failed inside a program", name.decode())
        return False
    return True
