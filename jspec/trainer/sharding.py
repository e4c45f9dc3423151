"""Shares out what training keeps for each weight among the devices that hold different rows (Rajbhandari et al., 2020).

A device holds one share of a float32 weight, of its gradient and of both its moments, and updates that share alone.
A pass gathers the weights in the type that it multiplies in. The gradient of that gather is a reduce-scatter.
"""

from collections.abc import Collection

import jax
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jspec.models.weights import Net, Network, is_stacked, map_weights, named_weights, tensor_names, tensor_shapes
from jspec.parallel.mesh import ROW_AXES


class WeightShares:
    """Splits each trained tensor along its first dimension that divides evenly. One that has none stays whole."""

    def __init__(self, canonical: Network, placed: Network, trained: Collection[str]) -> None:
        """`placed` is the network in its mesh's layout, and `trained` names the tensors that are not frozen."""
        self._placement = placed.placement
        self._placed = placed
        self._placed_weights = named_weights(placed)
        self._canonical_tensors = tensor_shapes(canonical)
        self._placed_tensors = tensor_shapes(placed)
        self._axes = tuple(axis for axis in ROW_AXES if self._placement.mesh.shape[axis] > 1)
        self._dimensions = {name: self._dimension_to_split(name) for name in trained}

    def of_tensor(self, name: str) -> NamedSharding:
        """Where a tensor lies in the canonical layout, as do its gradient and its moments."""
        tensor = self._placed_tensors[name]
        spec = self._placement.spec(tensor.dims)
        if tensor.shape != self._canonical_tensors[name].shape:  # the tensor axis splits it only padded or repeated
            spec = PartitionSpec(*[None] * len(tensor.shape))
        return NamedSharding(self._placement.mesh, self._split(spec, self._dimensions.get(name)))

    def specs(self) -> Network:
        """Of the placed network, before it is gathered."""

        def spec(name: str, weight: nnx.Variable) -> PartitionSpec:
            return self._split(self._placement.spec(weight.dims), self._dimension_of_weight(name))

        return map_weights(spec, self._placed)

    def gather(self, network: Net) -> Net:
        """Within `shard_map`, turns a device's shares into the weights that its pass needs."""

        def gathered(name: str, share: nnx.Variable) -> jax.Array:
            dimension = self._dimension_of_weight(name)
            if dimension is None:
                return share.get_value()
            return lax.all_gather(share.get_value(), self._axes, axis=dimension, tiled=True)

        with jax.named_scope("over_rows"):
            return map_weights(gathered, network)

    def _dimension_to_split(self, name: str) -> int | None:
        if not self._axes:
            return None
        tensor = self._placed_tensors[name]
        canonical_shape = self._canonical_tensors[name].shape
        for dimension, size in enumerate(self._placed.sharding(tensor).shard_shape(tensor.shape)):
            is_canonical = tensor.shape[dimension] == canonical_shape[dimension]
            if is_canonical and size % self._placement.row_shards == 0:
                return dimension
        return None

    def _dimension_of_weight(self, name: str) -> int | None:
        """A stack of layers is split as its tensors are."""
        weight = self._placed_weights[name]
        dimension = self._dimensions.get(tensor_names(name, weight)[0])
        if dimension is not None and is_stacked(weight):
            return dimension + 1
        return dimension

    def _split(self, spec: PartitionSpec, dimension: int | None) -> PartitionSpec:
        """The rows' axes come last, so that gathering over them leaves a device its part of the tensor axis."""
        if dimension is None:
            return spec
        entries = list(spec)
        earlier_axes = jax.tree.leaves(entries[dimension])
        entries[dimension] = (*earlier_axes, *self._axes)
        return PartitionSpec(*entries)
