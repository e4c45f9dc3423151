"""Matrices rearranged or quantised for inference. These forms are private: they are never saved or trained.

On a CPU, the form of a product decides whether XLA runs it at memory speed, and the best form changes with the
processor, the type and the version of jax. `tuning` measures which to use.
"""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.models.linear import Linear
from jspec.parallel.mesh import Placement
from pallas_kernels.backend import precision_for

# `rows` is x @ W.T and `columns` is W @ x.T. A number P stores W in panels, [outputs / P, inputs, P].
Form = Literal["rows", "columns"] | int


def multiply(x: Array, matrix: Array, form: Form) -> Array:
    accumulator = jnp.int32 if matrix.dtype == jnp.int8 else jnp.float32
    einsum = partial(jnp.einsum, precision=precision_for(matrix.dtype), preferred_element_type=accumulator)
    tokens = len(x)
    if form == "rows":
        # jax 0.10 takes a path 12 to 25 times slower for a single row of a narrow type.
        padded = jnp.pad(x, ((0, 1), (0, 0))) if tokens == 1 else x
        return einsum("ti,oi->to", padded, matrix)[:tokens]
    if form == "columns":
        # Without the barriers XLA folds the transposes back into the product.
        return lax.optimization_barrier(einsum("oi,it->ot", matrix, lax.optimization_barrier(x.T))).T
    by_panel = einsum("pti,pio->pto", jnp.broadcast_to(x, (len(matrix), *x.shape)), matrix)
    return by_panel.swapaxes(0, 1).reshape(tokens, -1)


def to_int8(x: Array) -> tuple[Array, Array]:
    """One scale for each row. For activations that is each token, so that a draft cannot change its neighbours."""
    x = x.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1e-30) / 127
    return jnp.round(x / scale).astype(jnp.int8), scale


@partial(jax.jit, static_argnums=(1, 2))
def pack(matrix: Array, form: Form, int8: bool) -> tuple[Array, Array | None]:
    matrix, scale = to_int8(matrix) if int8 else (matrix, None)
    if isinstance(form, int):
        matrix = matrix.reshape(-1, form, matrix.shape[1]).swapaxes(1, 2)
    return matrix, None if scale is None else scale[:, 0]


class PackedLinear(Linear):
    def __init__(self, original: Linear, form: Form, int8: bool, placement: Placement) -> None:
        matrix = original.weight
        packed, scale = pack(matrix[...], form, int8)
        self.outputs, self.form = original.outputs, form
        self.weight = nnx.Param(packed, dims=(*matrix.dims, "panel")[: packed.ndim])
        self.scale = nnx.data(None if scale is None else nnx.Param(scale, dims=matrix.dims[:1]))
        self.bias = nnx.data(original.bias)
        for new in (self.weight, self.scale):
            if new is not None:
                new.set_value(jax.device_put(new.get_value(), placement.sharding(new.dims)))

    def product(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        matrix, flat = self.weight[...], x.reshape(-1, x.shape[-1])
        if self.scale is None:
            y = multiply(flat.astype(matrix.dtype), matrix, self.form)
        else:
            integers, token_scale = to_int8(flat)
            y = multiply(integers, matrix, self.form) * token_scale * self.scale[...]
        return y.reshape(*x.shape[:-1], -1)

    def lookup(self, ids: Int[Array, "*tokens"]) -> Float[Array, "*tokens inputs"]:
        index = (ids // self.form, slice(None), ids % self.form) if isinstance(self.form, int) else ids
        rows = self.weight[...].at[index].get(mode="clip").astype(jnp.float32)
        return rows if self.scale is None else rows * self.scale[...].at[ids].get(mode="clip")[..., None]
