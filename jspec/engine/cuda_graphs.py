"""The options that put a whole round into one CUDA graph, and a trial of them on the GPU at hand."""

import functools
import logging
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec.runtime.validation import first_line

log = logging.getLogger("jspec")

# What goes into CUDA graphs: XLA's own list, which this replaces, and loops and branches.
OPTION = "xla_gpu_enable_command_buffer"
COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE,CONDITIONAL"


def options_for(device: jax.Device) -> dict[str, str]:
    """Empty if the user has set the flag, or if this GPU fails with it. One that is not there is taken to pass."""
    if OPTION in os.environ.get("XLA_FLAGS", ""):
        return {}
    if device in jax.local_devices() and not passes_trial(device):
        return {}
    return {OPTION: COMMANDS}


@functools.cache
def passes_trial(device: jax.Device) -> bool:
    """Whether a small loop with a branch and a product gives the right result. If not, it says so, once."""
    size = 128
    lines = jax.device_put(np.eye(size, dtype=np.float32), device)
    try:
        program = jax.jit(_shifted).lower(lines, np.int32(0)).compile({OPTION: COMMANDS})
        # The first call records the graph, and the others replay it with other data.
        for turns in (3, 8, 0):
            expected = np.roll(np.eye(size), (turns + 1) // 2, axis=1)
            if not np.array_equal(program(lines, np.int32(turns)), expected):
                raise AssertionError("its result was wrong")
    except Exception as error:  # a driver can fail in any way, and XLA's defaults still give the right answer
        log.warning(
            "Leaving loops out of CUDA graphs, as a trial failed on this %s: %s.", device.device_kind, first_line(error)
        )
        return False
    return True


def _shifted(lines: Array, turns: Array) -> Array:
    """Moves the columns one place to the right in every even turn."""
    shift = jnp.roll(lines, 1, axis=1)

    def turn(number: Array, so_far: Array) -> Array:
        return lax.cond(number % 2 == 0, lambda: so_far @ shift, lambda: so_far)

    return lax.fori_loop(0, turns, turn, lines)
