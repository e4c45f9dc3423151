"""Weights as annotated leaves. A module is built from shapes alone, then filled from a file or at random."""

import copy
import zlib
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jspec.parallel.mesh import Dims, Placement

Tree = TypeVar("Tree")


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

    def specs(self) -> Self:
        return map_weights(lambda _, weight: self.placement.spec(weight.dims), self)

    def sharding(self, weight: nnx.Variable) -> NamedSharding:
        return self.placement.sharding(weight.dims)


def weight(shape: tuple[int, ...], dims: Dims, dtype: DTypeLike) -> nnx.Param:
    """A weight that has no value yet. `dims` names its dimensions, for the rules in `parallel.mesh`."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype), dims=dims)


def is_weight(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def map_weights(function: Callable[[str, nnx.Variable], Any], tree: Tree) -> Tree:
    """Gives each weight the value `function(name, weight)`, with names such as `layers.0.mlp.up_proj.weight`."""

    def visit(path: Any, old: nnx.Variable) -> nnx.Variable:
        value = function(jax.tree_util.keystr(path, simple=True, separator="."), old)
        return jax.tree.unflatten(jax.tree.structure(old), [value])

    return jax.tree.map_with_path(visit, tree, is_leaf=is_weight)


def named_weights(tree: object) -> dict[str, nnx.Variable]:
    found: dict[str, nnx.Variable] = {}
    map_weights(found.setdefault, tree)
    return found


def weight_specs(tree: Tree) -> Tree:
    """Partition specs for anything that holds networks. Arrays outside a network are replicated."""
    return jax.tree.map(
        lambda node: node.specs() if isinstance(node, Network) else PartitionSpec(),
        tree,
        is_leaf=lambda node: isinstance(node, Network),
    )


Net = TypeVar("Net", bound=Network)


def initialise(network: Net, key: jax.Array) -> Net:
    """Random matrices that preserve variance, unit norms and zero biases. Weights that have a value keep it."""

    def draw(name: str, old: nnx.Variable) -> jax.Array:
        if not isinstance(old.get_value(), jax.ShapeDtypeStruct):
            return old.get_value()
        if old.ndim == 1:
            value = jnp.full(old.shape, not name.endswith("bias"))
        else:
            value = jax.random.normal(jax.random.fold_in(key, zlib.crc32(name.encode())), old.shape)
            value *= old.shape[-1] ** -0.5
        return jax.device_put(value.astype(old.dtype), network.sharding(old))

    return map_weights(draw, network)
