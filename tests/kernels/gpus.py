"""The GPU kernels without a GPU: interpreted, or compiled for a chip that is not there."""

import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from pathlib import Path

import jax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jspec.parallel.topology import absent_devices
from pallas_kernels.backend import OLDEST_JAX_FOR_GPU, Backend

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX_FOR_GPU, reason="this jax's Mosaic GPU is too old")
needs_interpreter = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="this jax cannot interpret them")
HOPPER = Backend("gpu", interpret=True)
INTERPRETED = pytest.param(HOPPER, marks=[needs_interpreter, pytest.mark.exhaustive])  # slow: each read calls back
TARGETS = {"h100": "sm_90a", "a100": "sm_80", "l4": "sm_89"}


def compile_for(chip, kernel, inputs):
    """Returns the PTX of each Mosaic kernel in the call, once the assembler has taken it for this chip."""
    programs = in_process_for(chip, _compile, chip, kernel, inputs)
    assert {re.search(r"\.target (\w+)", ptx)[1] for ptx in programs} == {TARGETS[chip]}
    return programs


def in_process_for(chip, function, *arguments):
    """Mosaic assembles for the first chip that a process shows it, so each chip has a process."""
    return _process(chip).submit(function, *arguments).result()


@lru_cache(1)
def _process(chip):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _compile(chip, kernel, inputs):
    [device] = absent_devices(f"{chip}:1")
    sharding = NamedSharding(Mesh([device], "only"), PartitionSpec())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), inputs)
    traced = jax.jit(partial(kernel, backend=Backend.pallas(device))).trace(**shapes)
    with tempfile.TemporaryDirectory() as folder, jax.default_device(device):  # where Mosaic looks for its architecture
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        traced.lower().compile()
        return [file.read_text() for file in Path(folder).glob("*.ptx")]
