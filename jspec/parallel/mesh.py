"""The five mesh axes, and which dimension of an array each one splits.

Models and the loop are written as the program of one device, and run under one fully manual `shard_map`.
One device is a mesh of ones, where every collective below is the identity.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jspec.parallel.traits import Traits, traits_of
from pallas_kernels.backend import XLA, Backend
from pallas_kernels.float16 import widened

# From the slowest links to the fastest: neighbouring devices share the axis that communicates most.
AXES = ("data", "pipeline", "context", "expert", "tensor")
# Outside the experts, the expert axis is more data parallelism. Otherwise it would repeat all of attention.
ROW_AXES = ("data", "expert")

# A dimension that is not listed is whole on every device.
RULES = {
    "layers": "pipeline",
    "slots": "context",
    "experts": "expert",
    "heads": "tensor",
    "kv_heads": "tensor",
    "mlp": "tensor",
    "vocab": "tensor",
}

Dims = tuple[str, ...]
Tree = TypeVar("Tree")


def make_mesh(sizes: Mapping[str, int] | None = None, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Takes the first devices that it needs. `fit.check_mesh` says whether the sizes make sense."""
    shape = [(sizes or {}).get(axis, 1) for axis in AXES]
    available = list(devices or jax.devices())
    grid = np.reshape(available[: math.prod(shape)], shape)
    if grid.size == len(available) and available[0].platform == "tpu":
        with contextlib.suppress(NotImplementedError, ValueError, AssertionError):  # not every shape maps onto a torus
            grid = mesh_utils.create_device_mesh(shape, available, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


@dataclass(frozen=True)
class Placement:
    """Where a network runs: the mesh, the axes that split it, and the kernels that the devices support.

    Collectives are scoped `over_<axis>`, so that profiles and plans can tell what each belongs to.
    """

    mesh: Mesh
    backend: Backend = XLA
    axes: tuple[str, ...] = AXES
    # For one long pass: between layers, each device of the tensor axis holds only its share of the tokens.
    split_tokens: bool = False

    @property
    def device(self) -> jax.Device:
        return self.mesh.devices.flat[0]

    @property
    def traits(self) -> Traits:
        return traits_of(self.device)

    @property
    def branching(self) -> bool:
        """Whether control flow that depends on data is cheap. Interpreted GPU kernels get a GPU's program."""
        return self.traits.cheap_branches and self.backend.name != "gpu"

    @property
    def row_shards(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in ROW_AXES)

    @property
    def rematerialises(self) -> bool:
        """Only the reference kernels have a gradient. A CPU is short of time sooner than of memory."""
        return self.backend.name == "reference" and not self.traits.is_host

    def layer(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Marks a layer, of which a gradient may then keep only the inputs, and compute the rest again."""
        return jax.checkpoint(function) if self.rematerialises else function

    def size(self, axis: str) -> int:
        return self.mesh.shape[axis] if axis in self.axes else 1

    def index(self, axis: str) -> jax.Array | int:
        return lax.axis_index(axis) if self.size(axis) > 1 else 0

    def sum(self, x: jax.Array, axis: str, dtype: DTypeLike | None = None) -> jax.Array:
        """The terms travel in `dtype`. On one device nothing is rounded."""
        with jax.named_scope(f"over_{axis}"):
            terms = x if dtype is None else x.astype(widened(dtype))
            return lax.psum(terms, axis).astype(x.dtype) if self.size(axis) > 1 else x

    def gather(self, x: jax.Array, axis: str, dimension: int) -> jax.Array:
        with jax.named_scope(f"over_{axis}"):
            return lax.all_gather(x, axis, axis=dimension % x.ndim, tiled=True) if self.size(axis) > 1 else x

    def shift(self, x: Tree, axis: str) -> Tree:
        """Sends to the next device of a ring, and receives from the one before."""
        with jax.named_scope(f"over_{axis}"):
            return lax.ppermute(x, axis, [(i, (i + 1) % self.size(axis)) for i in range(self.size(axis))])

    def over_rows(self, x: Tree) -> Tree:
        """The sum over the devices that hold different rows."""
        axes = tuple(axis for axis in ROW_AXES if self.mesh.shape[axis] > 1)
        with jax.named_scope("over_rows"):
            return lax.psum(x, axes) if axes else x

    def spec(self, dims: Dims) -> PartitionSpec:
        def axes_of(dim: str) -> tuple[str, ...] | None:
            if dim == "rows":
                return tuple(axis for axis in ROW_AXES if self.mesh.shape[axis] > 1) or None
            return (RULES[dim],) if dim in RULES and self.size(RULES[dim]) > 1 else None

        return PartitionSpec(*map(axes_of, dims))

    def sharding(self, dims: Dims) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(dims))
