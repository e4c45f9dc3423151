"""Finds the build of the C++ kernels that suits this processor, and calls it through `jax.ffi`."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.custom_batching import custom_vmap

from pallas_kernels.backend import Backend
from pallas_kernels.native import host

BUILDS = ("portable", "avx2", "avx512", "avx512vnni", "avx512bf16", "amx")
FUNCTIONS = (
    "matmul",
    "quantized_matmul",
    "normalise",
    "tree_attention",
    "write",
    "threefry",
    "likeliest",
    "reserve",
    "call_host",
)
# Installed apart from the Python files, so that it is found from inside a clone too.
PACKAGE = "jspec_native"


def installed() -> dict[str, Path]:
    spec = importlib.util.find_spec(PACKAGE)
    folders = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    return {path.stem: path for folder in reversed(folders) for path in folder.glob("*.so")}


@functools.cache
def runnable() -> tuple[str, ...]:
    """The builds that this processor can run, of which the last is the fastest."""
    paths = installed()
    try:
        portable = ctypes.CDLL(str(paths["portable"]))
    except (KeyError, OSError):  # not built, or built for another system
        return ()
    if not all(hasattr(portable, f"jspec_{name}") for name in FUNCTIONS):  # a clone has moved on since its install
        return ()
    return tuple(build for build in BUILDS[: portable.jspec_level()] if build in paths)


@functools.cache
def load(build: str, path: Path | None = None) -> Backend:
    library = ctypes.CDLL(str(path or installed()[build]))
    for name in FUNCTIONS:
        handler = jax.ffi.pycapsule(getattr(library, f"jspec_{name}"))
        jax.ffi.register_ffi_target(f"jspec_{name}_{build}", handler, platform="cpu")
    host.connect(library)
    return Backend("native", build=build)


def call(name: str, backend: Backend, results: Any, *arguments: Any, **attributes: Any) -> Any:
    aliases = {0: 0} if name == "write" else None  # it works in place
    function = jax.ffi.ffi_call(f"jspec_{name}_{backend.build}", results, input_output_aliases=aliases)
    return function(*arguments, **attributes)


def transformed_as(definition: Callable[..., Any], native: Callable[..., Any]) -> Callable[..., Any]:
    """`native`, except under `jax.grad` and `jax.vmap`, which cannot see into C++ and get the definition."""
    batchable = custom_vmap(native)

    @batchable.def_vmap
    def batched(size: int, is_batched: list[Any], *arguments: Any) -> Any:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_batched))
        results = jax.vmap(definition, axes, axis_size=size)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *arguments: batchable(*arguments))
    differentiable.defjvp(functools.partial(jax.jvp, definition))
    return differentiable


def reserve(backend: Backend, *shapes: jax.ShapeDtypeStruct) -> list[jax.Array]:
    """Arrays that hold anything, and take memory only where they are written to."""
    return call("reserve", backend, shapes)
