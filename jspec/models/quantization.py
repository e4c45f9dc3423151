"""Quantises a network's matrices, for inference."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from jspec.models.experts import Experts
from jspec.models.linear import Linear, Precise, QuantizedWeight, Table
from jspec.models.weights import Net
from pallas_kernels.matmul import Quantized, panel_for, quantize

BITS = {"int8": 8, "int4": 4}

# Several `LLM`s over one loaded model share its quantised copy.
_COPIES: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def quantized(network: Net, kind: str | None, *, consume: bool = False) -> Net:
    """`consume` frees each original as it goes, so memory never holds both."""
    if kind not in BITS:
        return network
    copies, placement = {} if consume else _COPIES.setdefault(network, {}), network.placement

    def narrow(matrix: nnx.Param) -> QuantizedWeight:
        spec, panel = placement.spec(matrix.dims), panel_for(placement.backend)
        value, how = matrix.get_value(), (BITS[kind], panel, placement.mesh, spec)
        if isinstance(value, jax.ShapeDtypeStruct):  # for a plan
            outline = _each_share.eval_shape(value, *how)
            return QuantizedWeight(jax.tree.map(lambda x: x.update(sharding=value.sharding), outline), matrix.dims)
        result = jax.block_until_ready(_each_share(matrix[...], *how))
        if consume:
            value.delete()
        return QuantizedWeight(result, matrix.dims)

    def visit(module: Any) -> Any:
        if not isinstance(module, Linear | Experts) or isinstance(module, Table | Precise):
            return module
        names = ("weight",) if isinstance(module, Linear) else ("gate_proj", "up_proj", "down_proj")
        matrices = {name: getattr(module, name) for name in names}
        return module.replace(**{name: narrow(x) for name, x in matrices.items() if isinstance(x, nnx.Param)})

    if kind not in copies:
        copies[kind] = jax.tree.map(visit, network, is_leaf=lambda node: isinstance(node, Linear | Experts))
    return copies[kind]


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _each_share(matrix: jax.Array, bits: int, panel: int, mesh: Mesh, spec: PartitionSpec) -> Quantized:
    on_device = partial(quantize, bits=bits, panel=panel)
    return jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(matrix)
