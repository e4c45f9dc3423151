"""Which version of a kernel runs, and what the versions have in common."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


@dataclass(frozen=True)
class Backend:
    """`reference` is the differentiable definition; `xla` is the fastest form that needs no Pallas.

    With `interpret`, the TPU or GPU kernel is emulated on whatever device runs the program.
    """

    name: Literal["reference", "xla", "tpu", "gpu"] = "reference"
    interpret: bool = False
    except_for: tuple[str, ...] = ()  # the kernels, by their function's name, that XLA runs instead

    def __post_init__(self) -> None:
        if self.name not in ("reference", "xla", "tpu", "gpu"):
            raise ValueError(f"unknown kernel back end {self.name!r}: use reference, xla, tpu or gpu")

    def of(self, kernel: str) -> "Backend":
        return XLA if kernel in self.except_for else self


REFERENCE = Backend("reference")
XLA = Backend("xla")


def precision_for(dtype: DTypeLike) -> lax.Precision:
    """Accelerators round float32 operands to fewer bits unless asked not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    """Appends zeros until the axis is a multiple of a tile."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, round_up(x.shape[axis], multiple) - x.shape[axis])
    return jnp.pad(x, widths)
