"""The GPU kernels without a GPU: interpreted, or compiled for a chip that is not there."""

import re
from functools import partial

import jax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jspec.parallel.topology import absent_devices
from pallas_kernels.backend import OLDEST_JAX_FOR_GPU, Backend

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX_FOR_GPU, reason="this jax's Mosaic GPU is too old")
HOPPER = Backend("gpu", interpret=True)
INTERPRETED = pytest.param(HOPPER, marks=[needs_mosaic, pytest.mark.exhaustive])  # a callback for each read is slow
TARGETS = {"h100": "sm_90a", "a100": "sm_80", "l4": "sm_89"}


def compile_for(chip, kernel, inputs, folder, monkeypatch):
    """Returns the PTX of each Mosaic kernel in the call, once the assembler has taken it for this chip."""
    [device] = absent_devices(f"{chip}:1")
    sharding = NamedSharding(Mesh([device], "only"), PartitionSpec())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), inputs)
    traced = jax.jit(partial(kernel, backend=Backend.pallas(device))).trace(**shapes)
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(folder))
    with jax.default_device(device):  # where Mosaic looks for its architecture
        traced.lower().compile()
    programs = [file.read_text() for file in folder.glob("*.ptx")]
    assert {re.search(r"\.target (\w+)", ptx)[1] for ptx in programs} == {TARGETS[chip]}
    return programs
