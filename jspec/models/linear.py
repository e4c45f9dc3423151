"""Matrices in the canonical layout, [outputs, inputs], which checkpoints and training use."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.weights import Module, weight
from jspec.parallel.mesh import Dims
from pallas_kernels.backend import precision_for


def product(
    x: Float[Array, "*tokens inputs"], matrix: Float[Array, "outputs inputs"]
) -> Float[Array, "*tokens outputs"]:
    """Activations are float32 between layers, and are rounded to the weight's type only for the product."""
    contraction = (((x.ndim - 1,), (1,)), ((), ()))
    return lax.dot_general(x.astype(matrix.dtype), matrix, contraction, precision_for(matrix.dtype), jnp.float32)


class Linear(Module):
    def __init__(
        self, inputs: int, outputs: int, dtype: DTypeLike, dims: Dims = ("outputs", "inputs"), *, bias: bool = False
    ) -> None:
        self.outputs = outputs  # before any padding or splitting
        self.weight = weight((outputs, inputs), dims, dtype)
        self.bias = nnx.data(weight((outputs,), dims[:1], dtype) if bias else None)

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        return self.add_bias(self.product(x))

    def product(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        return product(x, self.weight[...])

    def add_bias(self, y: Float[Array, "*tokens outputs"]) -> Float[Array, "*tokens outputs"]:
        """Apart from the product, because partial products are summed over devices in between."""
        return y if self.bias is None else y + self.bias[...]

    def lookup(self, ids: Int[Array, "*tokens"]) -> Float[Array, "*tokens inputs"]:
        """Rows of the matrix: a tied head is also the embedding."""
        return self.weight[...].at[ids].get(mode="clip").astype(jnp.float32)


class Table(Linear):
    """A matrix that is only ever looked up, and so gains nothing from a faster form."""


class Precise(Linear):
    """A matrix that stays in float32, whatever its network is rounded or quantised to."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(inputs, outputs, jnp.float32, bias=bias)


class Folded(Linear):
    """Stands for a matrix whose rows were appended to the one before it, so that one product serves both."""

    def __init__(self, original: Linear) -> None:
        self.outputs, self.bias = original.outputs, nnx.data(original.bias)


def each(linears: Sequence[Linear], x: Float[Array, "*tokens inputs"]) -> list[Array]:
    if not isinstance(linears[-1], Folded):
        return [linear(x) for linear in linears]
    parts = jnp.split(linears[0].product(x), np.cumsum([linear.outputs for linear in linears[:-1]]), axis=-1)
    return [linear.add_bias(part) for linear, part in zip(linears, parts, strict=True)]
