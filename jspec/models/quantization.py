"""Quantises a network's matrices, for inference."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jspec.models.experts import Experts
from jspec.models.linear import Linear, Matrix, Precise, QuantizedWeight, Table
from jspec.models.transformer import Transformer
from jspec.models.weights import Module, Net, Network, is_weight
from jspec.parallel.mapping import shard_map
from jspec.parallel.mesh import Placement
from pallas_kernels.matmul import Quantized, panel_for, quantize

log = logging.getLogger("jspec")

BITS = {"int8": 8, "int4": 4}
Rounding = Callable[[Matrix, int, Placement], QuantizedWeight]  # as `narrowed`

# Several `LLM`s over one loaded model share its quantised copy.
_COPIES: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def map_matrices(function: Callable[[str, Any], Matrix], network: Net) -> Net:
    """Replaces each matrix that may be quantised, or is, with `function(name, matrix)`."""
    chosen = {id(matrix) for matrix in _matrices(network)}

    def visit(path: Any, node: Matrix) -> Matrix:
        return function(jax.tree_util.keystr(path, simple=True, separator="."), node) if id(node) in chosen else node

    return jax.tree.map_with_path(visit, network, is_leaf=lambda x: is_weight(x) or isinstance(x, QuantizedWeight))


def named_matrices(network: Network) -> dict[str, Matrix]:
    found: dict[str, Matrix] = {}
    map_matrices(found.setdefault, network)
    return found


def _matrices(module: Module) -> Iterator[Matrix]:
    if isinstance(module, Linear) and not isinstance(module, Table | Precise):
        yield module.weight
    if isinstance(module, Experts):
        yield from (module.gate_proj, module.up_proj, module.down_proj)
    for inner in jax.tree.leaves(module, is_leaf=lambda node: node is not module and isinstance(node, Module)):
        if isinstance(inner, Module):
            yield from _matrices(inner)


def bits_for(network: Network, matrix: Matrix, kind: str | None) -> int | None:
    """A model's head keeps 8 bits, since its errors go straight into the logits."""
    if kind not in BITS:
        return None
    return 8 if isinstance(network, Transformer) and matrix.dims[0] == "vocab" else BITS[kind]


def is_quantized(network: Network) -> bool:
    return any(isinstance(matrix, QuantizedWeight) for matrix in _matrices(network))


def quantized(network: Net, kind: str | None, *, consume: bool = False, rounding: Rounding | None = None) -> Net:
    """`consume` frees each original as it goes, so memory never holds both. What is as narrow already is kept."""
    if kind not in BITS:
        return network
    copies = {} if consume else _COPIES.setdefault(network, {})

    def narrow(_: str, matrix: Matrix) -> Matrix:
        bits = bits_for(network, matrix, kind) or 8
        if isinstance(matrix, QuantizedWeight) and matrix.bits <= bits:
            return matrix
        result = (rounding or narrowed)(matrix, bits, network.placement)
        for array in jax.tree.leaves(matrix) if consume else ():
            array.delete()
        return result

    if kind not in copies:
        copies[kind] = map_matrices(narrow, network)
        _warn_if_expanded(copies[kind])
    return copies[kind]


def _warn_if_expanded(network: Network) -> None:
    """A GPU's kernel unpacks only to bfloat16. Any other type is left to XLA."""
    if network.placement.backend.name != "gpu":
        return
    types = {matrix[...].dtype.name for matrix in _matrices(network) if isinstance(matrix, QuantizedWeight)}
    if types and "bfloat16" not in types:
        log.warning(
            "A GPU expands quantised weights to %s in every pass, which is slow: use dtype='bfloat16'.", min(types)
        )


def narrowed(matrix: Matrix, bits: int, placement: Placement) -> QuantizedWeight:
    """Each device rounds its own share."""
    value = matrix[...] if isinstance(matrix, QuantizedWeight) else matrix.get_value()
    how = bits, panel_for(placement.backend), placement.mesh, placement.spec(matrix.dims)
    if isinstance(value, jax.ShapeDtypeStruct):  # for a plan
        outline = _each_share.eval_shape(value, *how)
        return QuantizedWeight(jax.tree.map(lambda x: x.update(sharding=value.sharding), outline), matrix)
    return QuantizedWeight(jax.block_until_ready(_each_share(value, *how)), matrix)


def widened(matrix: QuantizedWeight, placement: Placement) -> jax.Array:
    def on_device(share: Quantized) -> jax.Array:
        return lax.map(on_device, share) if len(share.shape) > 2 else share.dequantized(jnp.float32)

    spec = placement.spec(matrix.dims)
    mapped = shard_map(on_device, placement.mesh, spec, spec)
    return jax.jit(mapped)(matrix[...])


def same_matrix(own: nnx.Param, theirs: Matrix, placement: Placement) -> bool:
    """Whether `theirs`, which has that placement, is `own` or was rounded from it."""
    if isinstance(theirs, QuantizedWeight):
        shards = placement.size("tensor") if own.dims[0] == "vocab" else 1
        if own.shape != (theirs[...].outputs * shards, theirs[...].inputs):
            return False
    mine = narrowed(own, theirs.bits, placement) if isinstance(theirs, QuantizedWeight) else own
    ours, others = jax.tree.leaves(mine), jax.tree.leaves(theirs)
    return len(ours) == len(others) and all(map(jnp.array_equal, ours, others))


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _each_share(matrix: jax.Array | Quantized, bits: int, panel: int, mesh: Mesh, spec: PartitionSpec) -> Quantized:
    def on_device(share: jax.Array | Quantized) -> Quantized:
        if not isinstance(share, Quantized):
            return quantize(share, bits, panel)
        return lax.map(on_device, share) if len(share.shape) > 2 else on_device(share.dequantized())

    return shard_map(on_device, mesh, spec, spec)(matrix)
