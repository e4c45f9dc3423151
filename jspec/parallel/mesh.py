"""The five mesh axes, and which dimension of an array each one splits.

Models and the loop are written as the program of one device, and run under one fully manual `shard_map`.
One device is a mesh of ones, where every collective below is the identity.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, PartitionSpec

from pallas_kernels.backend import XLA, Backend

# From the slowest links to the fastest: neighbouring devices share the axis that communicates most.
AXES = ("data", "pipeline", "context", "expert", "tensor")

# A dimension that is not listed is whole on every device.
RULES = {
    "rows": "data",
    "stages": "pipeline",
    "slots": "context",
    "experts": "expert",
    "heads": "tensor",
    "kv_heads": "tensor",
    "mlp": "tensor",
    "vocab": "tensor",
}

Dims = tuple[str | tuple[str, ...], ...]


def make_mesh(sizes: Mapping[str, int] | None = None, devices: Sequence[jax.Device] | None = None) -> Mesh:
    shape = [(sizes or {}).get(axis, 1) for axis in AXES]
    chosen = list(devices or jax.devices())[: math.prod(shape)]
    return Mesh(np.reshape(chosen, shape), AXES, axis_types=(AxisType.Auto,) * len(AXES))


@dataclass(frozen=True)
class Placement:
    """Where a network runs: the mesh, the axes that split it, and the kernels that the devices support."""

    mesh: Mesh
    backend: Backend = XLA
    axes: tuple[str, ...] = AXES

    @property
    def device(self) -> jax.Device:
        return self.mesh.devices.flat[0]

    def size(self, axis: str) -> int:
        return self.mesh.shape[axis] if axis in self.axes else 1

    def index(self, axis: str) -> jax.Array | int:
        return lax.axis_index(axis) if self.size(axis) > 1 else 0

    def sum(self, x: jax.Array, axis: str) -> jax.Array:
        return lax.psum(x, axis) if self.size(axis) > 1 else x

    def gather(self, x: jax.Array, axis: str, dimension: int) -> jax.Array:
        return lax.all_gather(x, axis, axis=dimension % x.ndim, tiled=True) if self.size(axis) > 1 else x

    def spec(self, dims: Dims) -> PartitionSpec:
        def axes_of(dim: str | tuple[str, ...]) -> tuple[str, ...] | None:
            names = (dim,) if isinstance(dim, str) else dim
            return tuple(RULES[name] for name in names if name in RULES and self.size(RULES[name]) > 1) or None

        return PartitionSpec(*map(axes_of, dims))
