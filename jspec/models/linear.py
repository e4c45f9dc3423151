"""Matrices in the canonical layout, [outputs, inputs], which checkpoints, training and inference all use."""

from collections.abc import Sequence
from types import EllipsisType

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.weights import Module, Scope, weight
from jspec.parallel.mesh import Dims, Placement
from pallas_kernels.matmul import Quantized, kernel_for, matmul, matmuls


class QuantizedWeight(Module):
    """Stands in a matrix's place, for inference alone. Each device has its own share, as a whole `Quantized`."""

    values: nnx.Param

    def __init__(self, matrix: Quantized, old: "Matrix") -> None:
        """Its arrays are annotated as the `old` matrix is."""
        like = old.values if isinstance(old, QuantizedWeight) else old
        arrays, self.form = jax.tree.flatten(matrix)
        values, scales, *others = (jax.tree.unflatten(jax.tree.structure(like), [x]) for x in arrays)
        self.values, self.scales, self.others, self.dims = values, scales, nnx.data(tuple(others)), like.dims

    def __getitem__(self, _: EllipsisType) -> Quantized:
        return jax.tree.unflatten(self.form, [x.get_value() for x in (self.values, self.scales, *self.others)])

    @property
    def bits(self) -> int:
        return self[...].bits


Matrix = nnx.Param | QuantizedWeight


def product(x: Float[Array, "*tokens inputs"], matrix: Matrix, scope: Scope) -> Float[Array, "*tokens outputs"]:
    """Activations are float32 between layers, and are rounded only for the product."""
    y = matmul(x.reshape(-1, x.shape[-1]), matrix[...], scope.layer, scope.count, backend=scope.placement.backend)
    return y.reshape(*x.shape[:-1], y.shape[-1])


class Linear(Module):
    weight: Matrix

    def __init__(
        self, inputs: int, outputs: int, dtype: DTypeLike, dims: Dims = ("outputs", "inputs"), *, bias: bool = False
    ) -> None:
        self.outputs = outputs  # before any padding or splitting
        self.weight = weight((outputs, inputs), dims, dtype)
        self.bias = nnx.data(weight((outputs,), dims[:1], dtype) if bias else None)

    def __call__(self, x: Float[Array, "*tokens inputs"], scope: Scope) -> Float[Array, "*tokens outputs"]:
        return self.add_bias(product(x, self.weight, scope), scope)

    def add_bias(self, y: Float[Array, "*tokens outputs"], scope: Scope) -> Float[Array, "*tokens outputs"]:
        """Apart from the product, because partial products are summed over devices in between."""
        return y if self.bias is None else y + scope.vector(self.bias[...])

    def lookup(self, ids: Int[Array, "*tokens"]) -> Float[Array, "*tokens inputs"]:
        """Rows of the matrix: a tied head is also the embedding."""
        if isinstance(matrix := self.weight[...], Quantized):
            return matrix.rows(ids)
        return matrix.at[ids].get(mode="clip").astype(jnp.float32)


def each(linears: Sequence[Linear], x: Float[Array, "tokens inputs"], scope: Scope) -> list[Array]:
    """Products that share an input. On a GPU, XLA would merge its own, and copy their weights to do so."""
    backend = scope.placement.backend
    if backend.is_native:
        matrices = [linear.weight[...] for linear in linears]
        products = matmuls(x, matrices, scope.layer, scope.count, backend=backend)
        return [linear.add_bias(y, scope) for linear, y in zip(linears, products, strict=True)]
    results: list[Array] = []
    for linear in linears:
        in_pallas = kernel_for(len(x), linear.weight[...], scope.count, backend)
        if results and scope.placement.traits.merges_products and not in_pallas:
            x, results = lax.optimization_barrier((x, results))
        results.append(linear(x, scope))
    return results


class Table(Linear):
    """A matrix that is only ever looked up, and so gains no speed from being quantised."""


class Precise(Linear):
    """A matrix that stays in float32, whatever its network is rounded or quantised to."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(inputs, outputs, jnp.float32, bias=bias)


def embed(table: Linear, tokens: Int[Array, "*tokens"], placement: Placement) -> Float[Array, "*tokens width"]:
    """The vocabulary is split over the tensor axis, here and in `project`."""
    if placement.size("tensor") == 1:
        return table.lookup(tokens)
    share = -(-table.outputs // placement.size("tensor"))
    local = tokens.clip(0, table.outputs - 1) - share * placement.index("tensor")
    rows = jnp.where(((local >= 0) & (local < share))[..., None], table.lookup(local), 0)
    return placement.sum(rows, "tensor", table.weight[...].dtype)  # one device holds each token's row


def project(head: Linear, hidden: Float[Array, "*tokens width"], scope: Scope) -> Float[Array, "*tokens vocab"]:
    # Gathered along a new first axis: along the vocabulary, the TPU compiler would pad each logit to a whole tile.
    shares = scope.placement.gather(head(hidden, scope)[None], "tensor", 0)
    return jnp.concatenate(list(shares), axis=-1)[..., : head.outputs]
