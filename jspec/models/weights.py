"""Weights as annotated leaves. A module is built from shapes alone, then filled from a file or at random."""

import copy
import itertools
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jspec.parallel.mapping import shard_map
from jspec.parallel.mesh import Dims, Placement, Tree
from pallas_kernels.backend import Backend, layer_of

Net = TypeVar("Net", bound="Network")


@dataclass(frozen=True)
class Scope:
    """Where a module is applied. Kernels get a whole stack of weights and an index, since a slice would be a copy."""

    placement: Placement
    layer: ArrayLike = 0  # of weights that are stacked
    count: ArrayLike | None = None  # how many tokens are live, if the others are to be skipped

    def vector(self, stack: jax.Array) -> jax.Array:
        return layer_of(stack, self.layer, 1)


class Module(nnx.Module):
    """Never assigned to after construction, so that it can be passed to any JAX transformation."""

    def replace(self, **attributes: Any) -> Self:
        changed = jax.tree.map(lambda leaf: leaf, self) if jax.tree.leaves(self) else copy.copy(self)
        for name, value in attributes.items():
            setattr(changed, name, value)
        return changed


class Network(Module):
    """The root of some modules, which says how they are split."""

    placement: Placement

    @property
    def scope(self) -> Scope:
        return Scope(self.placement)

    def with_backend(self, backend: Backend) -> Self:
        """The same weights on other kernels."""
        return self.replace(placement=replace(self.placement, backend=backend))

    def specs(self) -> Self:
        return map_weights(lambda _, weight: self.placement.spec(weight.dims), self)

    def sharding(self, weight: nnx.Variable) -> NamedSharding:
        return self.placement.sharding(weight.dims)


def weight(shape: tuple[int, ...], dims: Dims, dtype: DTypeLike) -> nnx.Param:
    """A weight that has no value yet. `dims` names its dimensions, for the rules in `parallel.mesh`."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype), dims=dims)


def stack(layer: Tree, numbers: tuple[int, ...]) -> Tree:
    """The shapes of such a layer for each of these `numbers` in a model, stacked along a new first axis."""

    def stacked(w: nnx.Variable) -> nnx.Param:
        shape = jax.ShapeDtypeStruct((len(numbers), *w.shape), w.dtype)
        return nnx.Param(shape, dims=("layers", *w.dims), numbers=numbers)

    return jax.tree.map(stacked, layer, is_leaf=is_weight)


def is_stacked(weight: nnx.Variable) -> bool:
    return weight.dims[0] == "layers"


def is_weight(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def is_network(node: object) -> bool:
    return isinstance(node, Network)


def map_weights(function: Callable[[str, nnx.Variable], Any], tree: Tree) -> Tree:
    """Gives each weight the value `function(name, weight)`, with names such as `layers.mlp.up_proj.weight`."""

    def visit(path: Any, old: nnx.Variable) -> nnx.Variable:
        value = function(jax.tree_util.keystr(path, simple=True, separator="."), old)
        return jax.tree.unflatten(jax.tree.structure(old), [value])

    return jax.tree.map_with_path(visit, tree, is_leaf=is_weight)


def named_weights(tree: object) -> dict[str, nnx.Variable]:
    found: dict[str, nnx.Variable] = {}
    map_weights(found.setdefault, tree)
    return found


def tensor_names(name: str, weight: nnx.Variable) -> list[str]:
    """What files call a weight. They hold a stack as one tensor for each layer: `layers.0.mlp.up_proj.weight`."""
    if not is_stacked(weight):
        return [name]
    return [re.sub(r"layers\.(\d+\.)?", f"layers.{number}.", name, count=1) for number in weight.numbers]


def tensor_shapes(tree: object) -> dict[str, nnx.Variable]:
    """Each tensor as files and training hold it, without its value."""
    found: dict[str, nnx.Variable] = {}
    for numbers, group in itertools.groupby(named_weights(tree).items(), lambda x: getattr(x[1], "numbers", ())):
        stacked = bool(numbers)
        columns = [[(tensor, w) for tensor in tensor_names(name, w)] for name, w in group]
        for tensor, w in itertools.chain(*zip(*columns, strict=True)):  # layer by layer, as a seed draws them
            found[tensor] = weight(w.shape[stacked:], w.dims[stacked:], w.dtype)
    return found


def to_tensors(tree: object, read: Callable[[jax.Array], Any] = np.asarray) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for name, w in named_weights(tree).items():
        value = read(w[...])
        found.update(zip(tensor_names(name, w), value if is_stacked(w) else [value], strict=True))
    return found


def map_tensors(function: Callable[[str, nnx.Variable], Any], tree: Tree) -> Tree:
    """As `map_weights`, but over `tensor_shapes`."""
    shapes = tensor_shapes(tree)

    def visit(name: str, w: nnx.Variable) -> jax.Array:
        values = [function(tensor, shapes[tensor]) for tensor in tensor_names(name, w)]
        return jnp.stack(values) if is_stacked(w) else values[0]

    return map_weights(visit, tree)


def weight_specs(tree: Tree) -> Tree:
    """Partition specs for anything that holds networks. Arrays outside a network are replicated."""
    return jax.tree.map(lambda node: node.specs() if is_network(node) else PartitionSpec(), tree, is_leaf=is_network)


def initialise(network: Net, key: jax.Array) -> Net:
    """Random matrices that preserve variance, unit norms and zero biases. Weights that have a value keep it."""

    def draw(name: str, shape: tuple[int, ...]) -> jax.Array:
        if len(shape) == 1:
            return jnp.full(shape, not name.endswith("bias"))
        return jax.random.normal(jax.random.fold_in(key, zlib.crc32(name.encode())), shape) * shape[-1] ** -0.5

    def fill(name: str, old: nnx.Variable) -> jax.Array:
        if not isinstance(old.get_value(), jax.ShapeDtypeStruct):
            return old.get_value()
        values = [draw(tensor, old.shape[is_stacked(old) :]).astype(old.dtype) for tensor in tensor_names(name, old)]
        return jax.device_put(jnp.stack(values) if is_stacked(old) else values[0], network.sharding(old))

    return map_weights(fill, network)


def on_devices(function: Callable, models: tuple[Any, ...], specs: tuple, out_specs: Any) -> Callable:
    """Runs `function(*models, ...)` on each device's share."""
    mesh, in_specs = models[0].placement.mesh, (*weight_specs(models), *specs)
    return partial(shard_map(function, mesh, in_specs, out_specs), *models)
