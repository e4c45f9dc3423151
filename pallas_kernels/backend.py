"""Which version of a kernel runs, and what the versions have in common."""

from dataclasses import dataclass
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

OLDEST_JAX_FOR_GPU = (0, 11, 1)  # whose Mosaic GPU has all that the kernels use


@dataclass(frozen=True)
class Backend:
    """`reference` is the differentiable definition; `xla` is the fastest form that needs no Pallas.

    `native` is C++ for a CPU, in the `build` that `native.library.load` has loaded.
    With `interpret`, the TPU or GPU kernel is emulated on whatever device runs the program.
    """

    name: Literal["reference", "xla", "native", "tpu", "gpu"] = "reference"
    interpret: bool = False
    except_for: tuple[str, ...] = ()  # the kernels, by their function's name, that XLA runs instead
    withdrawn: bool = False  # XLA runs them all, in a program that is otherwise laid out for the kernels
    build: str = ""
    capability: float = 9.0  # a GPU's compute capability. Only Hopper's instructions can be interpreted

    @classmethod
    def pallas(cls, device: jax.Device) -> Self:
        """The Pallas kernels for this device. A CPU interprets the TPU's."""
        if device.platform == "gpu":
            if not device.compute_capability[:1].isdigit():  # AMD's is a name, such as gfx942
                raise ValueError(f"the Pallas kernels need an NVIDIA GPU, and this is a {device.device_kind}")
            return cls("gpu", capability=float(device.compute_capability))
        return cls("tpu", interpret=device.platform == "cpu")

    def __post_init__(self) -> None:
        if self.name not in ("reference", "xla", "native", "tpu", "gpu"):
            raise ValueError(f"unknown kernel back end {self.name!r}: use reference, xla, native, tpu or gpu")

    @property
    def is_native(self) -> bool:
        """Then a kernel's result for a token does not depend on its neighbours, and only live tokens cost time."""
        return self.name == "native"

    @property
    def skips_dead_tokens(self) -> bool:
        """Whether a product's cost follows its traced `count`, so that one program serves passes of every size."""
        return self.name in ("native", "gpu") and "live_matmul" not in self.except_for

    @property
    def instruction(self) -> Literal["wgmma", "mma"]:
        """Of a GPU's tensor cores. Only Hopper has `wgmma`, and all from Ampere on have `mma`."""
        return "wgmma" if int(self.capability) == 9 else "mma"

    def of(self, kernel: str) -> "Backend":
        return XLA if self.withdrawn or kernel in self.except_for else self


REFERENCE = Backend("reference")
XLA = Backend("xla")


def precision_for(dtype: DTypeLike) -> lax.Precision:
    """Accelerators round float32 operands to fewer bits unless asked not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def layer_of(stack: jax.Array, layer: ArrayLike, rank: int) -> jax.Array:
    """One array of this rank from a stack of them, counting through all of the leading axes."""
    if stack.ndim == rank:
        return stack
    flat = lax.collapse(stack, 0, -rank)
    return lax.dynamic_index_in_dim(flat, jnp.asarray(layer), keepdims=False, allow_negative_indices=False)


def live_only(y: jax.Array, count: ArrayLike | None) -> jax.Array:
    return y if count is None else jnp.where(jnp.arange(len(y))[:, None] < count, y, 0)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    """Appends zeros until the axis is a multiple of a tile."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, round_up(x.shape[axis], multiple) - x.shape[axis])
    return jnp.pad(x, widths)
