"""Matrices rearranged or quantised for inference. These forms are private: they are never saved or trained.

On a CPU, the form of a product decides whether XLA runs it at memory speed, and the best form changes with the
processor, the type and the version of jax. `tuning` measures which to use.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.models.linear import Linear
from jspec.parallel.mesh import Placement
from pallas_kernels.backend import precision_for

# `rows` is x @ W.T and `columns` is W @ x.T. A number P stores W in panels, [outputs / P, inputs, P].
Form = Literal["rows", "columns"] | int

# Each panel needs its own copy of x. A large matrix is held in pieces, which share one small set of copies.
PIECE_ELEMENTS = 4 << 20


class Layout(NamedTuple):
    form: Form = "rows"
    pad: bool = True  # one token to two, where XLA has only a slow product for one
    int8: bool = False
    mixed: int = 1  # for int8, the channels that `hadamard_mix` takes together


def multiply(x: Array, pieces: Sequence[Array], form: Form) -> Array:
    accumulator = jnp.int32 if pieces[0].dtype == jnp.int8 else jnp.float32
    einsum = partial(jnp.einsum, precision=precision_for(pieces[0].dtype), preferred_element_type=accumulator)
    if form == "rows":
        return einsum("ti,oi->to", x, pieces[0])
    if form == "columns":
        # Without the barriers XLA folds the transposes back into the product.
        return lax.optimization_barrier(einsum("oi,it->ot", pieces[0], lax.optimization_barrier(x.T))).T
    copies = jnp.broadcast_to(x, (len(pieces[0]), *x.shape))
    by_panel = jnp.concatenate([einsum("pti,pio->pto", copies, piece) for piece in pieces])
    return by_panel.swapaxes(0, 1).reshape(len(x), -1)


def hadamard_mix(x: Array, channels: int) -> Array:
    """Mixes each run of channels by a Hadamard matrix, which keeps products as they are and is its own inverse.

    A few huge activations would otherwise set a token's scale, and leave the rest no levels (QuaRot, arXiv 2404.00456).
    """
    hadamard = np.ones((1, 1), np.float32)
    while len(hadamard) < channels:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]]) / math.sqrt(2)
    runs = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, channels)
    return (runs if channels == 1 else jnp.matmul(runs, hadamard, precision="highest")).reshape(x.shape)


def to_int8(x: Array, channels: int) -> tuple[Array, Array]:
    """One scale for each row. For activations that is each token, so that a draft cannot change its neighbours."""
    x = hadamard_mix(x, channels)
    scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1e-30) / 127
    return jnp.round(x / scale).astype(jnp.int8), scale


@partial(jax.jit, static_argnums=(1, 2))
def to_form(matrix: Array, layout: Layout, whole: bool = False) -> tuple[list[Array], Array | None]:
    form, scale = layout.form, None
    if layout.int8:  # a few rows at a time, since they pass through float32
        rows = len(matrix) if whole else 1024
        matrix, scale = lax.map(partial(to_int8, channels=layout.mixed), matrix, batch_size=rows)
    count = 1
    if isinstance(form, int):
        matrix = matrix.reshape(-1, form, matrix.shape[1]).swapaxes(1, 2)
        count = max(n for n in range(1, max(1, matrix.size // PIECE_ELEMENTS) + 1) if len(matrix) % n == 0)
    return jnp.split(matrix, 1 if whole else count), None if scale is None else scale[:, 0]


class PackedLinear(Linear):
    def __init__(self, original: Linear, layout: Layout, placement: Placement, folded: Sequence[Linear] = ()) -> None:
        matrix = original.weight
        rows = jnp.concatenate([linear.weight[...] for linear in (original, *folded)]) if folded else matrix[...]
        self.outputs, self.form, self.pad = original.outputs, layout.form, layout.pad
        self.mixed = math.gcd(layout.mixed, placement.sharding(matrix.dims).shard_shape(matrix.shape)[1])
        pieces, scale = to_form(rows, layout._replace(mixed=self.mixed), placement.mesh.size > 1)
        self.pieces = nnx.List([nnx.Param(x, dims=(*matrix.dims, "panel")[: x.ndim]) for x in pieces])
        self.scale = nnx.data(None if scale is None else nnx.Param(scale, dims=matrix.dims[:1]))
        self.bias = nnx.data(original.bias)
        for new in (*self.pieces, self.scale):
            if new is not None:
                new.set_value(jax.device_put(new.get_value(), placement.sharding(new.dims)))

    def product(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        pieces, flat = [piece[...] for piece in self.pieces], x.reshape(-1, x.shape[-1])
        tokens = len(flat)
        if tokens == 1 and self.pad:
            flat = jnp.pad(flat, ((0, 1), (0, 0)))
        if self.scale is None:
            y = multiply(flat.astype(pieces[0].dtype), pieces, self.form)
        else:
            integers, token_scale = to_int8(flat, self.mixed)
            y = multiply(integers, pieces, self.form) * token_scale * self.scale[...]
        return y[:tokens].reshape(*x.shape[:-1], -1)

    def lookup(self, ids: Int[Array, "*tokens"]) -> Float[Array, "*tokens inputs"]:
        size = self.pieces[0].shape[0] * (self.form if isinstance(self.form, int) else 1)
        which, row = jnp.divmod(ids.clip(0, size * len(self.pieces) - 1), size)
        index = (row // self.form, slice(None), row % self.form) if isinstance(self.form, int) else row
        candidates = jnp.stack([piece[...].at[index].get(mode="clip") for piece in self.pieces], axis=-2)
        rows = jnp.take_along_axis(candidates, which[..., None, None], axis=-2)[..., 0, :].astype(jnp.float32)
        if self.scale is None:
            return rows
        return hadamard_mix(rows, self.mixed) * self.scale[...].at[ids].get(mode="clip")[..., None]
