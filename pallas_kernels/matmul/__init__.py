"""The one product, over a stack of weights that may be quantised, and its grouped form for experts."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from pallas_kernels import float16
from pallas_kernels.backend import REFERENCE, Backend, layer_of, live_only, pad_axis, precision_for
from pallas_kernels.matmul import native
from pallas_kernels.matmul.quantized import Quantized, panel_for
from pallas_kernels.matmul.rounding import quantize
from pallas_kernels.native import library

__all__ = [
    "XLA_COPIES_LAYERS",
    "Quantized",
    "grouped_matmul",
    "has_kernel",
    "kernel_for",
    "matmul",
    "matmuls",
    "panel_for",
    "quantize",
    "tile_for",
]

Weights = Float[Array, "*layers outputs inputs"] | Quantized

FREE_TOKENS = 128  # so few take an accelerator less time to multiply than their weights take to read
XLA_COPIES_LAYERS = jax.__version_info__ < (0, 12, 1)  # out of their stack, before a GPU multiplies by them


@partial(jax.jit, static_argnames="backend", inline=True)
def matmul(
    x: Float[Array, "tokens inputs"],
    weights: Weights,
    layer: ArrayLike = 0,
    count: ArrayLike | None = None,
    *,
    backend: Backend = REFERENCE,
) -> Float[Array, "tokens outputs"]:
    """`x @ weights[layer].T` in float32, for the first `count` tokens. The others get zero.

    `x` is first rounded to the weights' type, or natively for our own quantised weights to 8 bits by groups. `layer`
    counts through all of their leading axes, such as layers and experts. A kernel reads the layer where it lies, and
    takes the time of `count` tokens.
    """
    chex.assert_shape(x, (None, weights.shape[-1]))
    if not x.size or (isinstance(weights, Quantized) and weights.panel != panel_for(backend)):
        return _definition(x, weights, layer, count)
    if backend.is_native:
        indices = jnp.int32(layer), jnp.int32(len(x) if count is None else count)
        multiply = library.transformed_as(_definition, partial(_native, backend))
        return multiply(x.astype(jnp.float32), weights, *indices)
    if name := kernel_for(len(x), weights, count, backend):
        return library.transformed_as(_definition, partial(_in_tiles, name, backend))(x, weights, layer, count)
    return _definition(x, weights, layer, count)


@partial(jax.jit, static_argnames="backend", inline=True)
def matmuls(
    x: Float[Array, "tokens inputs"],
    matrices: Sequence[Weights],
    layer: ArrayLike = 0,
    count: ArrayLike | None = None,
    *,
    backend: Backend = REFERENCE,
) -> list[Float[Array, "tokens outputs"]]:
    """`matmul` of one input by each of the matrices, with the same bits. The native kernels take them in one call."""
    if not x.size or not native.can_share_input(matrices, backend):
        return [matmul(x, weights, layer, count, backend=backend) for weights in matrices]
    for weights in matrices:
        chex.assert_shape(x, (None, weights.shape[-1]))

    def definition(x: Array, matrices: Sequence[Weights], layer: Array, count: Array) -> list[Array]:
        return [_definition(x, weights, layer, count) for weights in matrices]

    multiply = library.transformed_as(definition, partial(native.products, backend))
    return multiply(x.astype(jnp.float32), matrices, jnp.int32(layer), jnp.int32(len(x) if count is None else count))


@partial(jax.jit, static_argnames="backend", inline=True)
def grouped_matmul(
    x: Float[Array, "tiles tile inputs"],
    weights: Weights,
    layers: Int[Array, " tiles"],
    *,
    backend: Backend = REFERENCE,
) -> Float[Array, "tiles tile outputs"]:
    """`matmul` of each tile of tokens by a layer of its own. A tile whose layer is negative gets zero.

    A kernel reads only the layers that are named. It needs a tile of a size that `tile_for` gives.
    """
    chex.assert_shape(x, (len(layers), None, weights.shape[-1]))
    multiply = _each_tile
    if x.size and x.shape[1] == tile_for(x.shape[1]) and has_kernel("grouped_matmul", weights, backend):
        multiply = library.transformed_as(_each_tile, partial(_pallas, "grouped_matmul", backend, True))
    return jnp.where(layers[:, None, None] >= 0, multiply(x, weights, layers), 0)


def kernel_for(tokens: int, weights: Weights, count: ArrayLike | None, backend: Backend) -> str | None:
    """Which Pallas kernel `matmul` takes, if any.

    XLA keeps a TPU's plain products, and a GPU's long and full ones wherever it reads their weights in place.
    """
    if isinstance(weights, Quantized):
        name = "quantized_matmul" if _is_int8(weights) else "unpacking_matmul"
    elif backend.name != "gpu":
        return None
    elif tokens <= FREE_TOKENS:
        name = "short_matmul"
    elif count is not None:
        name = "live_matmul"
    elif XLA_COPIES_LAYERS and math.prod(weights.shape[:-2]) > 1:
        name = "long_matmul"
    else:
        return None
    return name if has_kernel(name, weights, backend) else None


def has_kernel(name: str, weights: Weights, backend: Backend) -> bool:
    """Whether the back end runs this product of such weights in Pallas."""
    outputs, inputs = weights.shape[-2:]
    if isinstance(weights, Quantized):
        unpacks = backend.of("unpacking_matmul").name in ("tpu", "gpu")
        if weights.panel != 1 or inputs % weights.group or not (_is_int8(weights) or unpacks):
            return False
    if backend.of(name).name == "gpu":  # whose copies take whole tiles, and whose tensor cores would round float32
        return weights.dtype == jnp.bfloat16 and inputs % 64 == 0 and outputs % 8 == 0 and outputs >= 64
    return backend.of(name).name == "tpu"


def tile_for(tokens: int) -> int:
    """How many tokens an accelerator multiplies at once, where a matrix has about so many."""
    return min(max(8, 1 << (tokens - 1).bit_length()), FREE_TOKENS)


def _is_int8(weights: Quantized) -> bool:
    return weights.bits == 8 and weights.is_plain


def _definition(x: Array, weights: Weights, layer: ArrayLike, count: ArrayLike | None) -> Array:
    own = jax.tree.map(lambda stack: layer_of(stack, layer, 2), weights)
    if own.dtype == jnp.float16:
        matrix = own.dequantized() if isinstance(own, Quantized) else own
        return live_only(float16.product(x.astype(jnp.float32), matrix), count)
    matrices = own.strands(own.dtype) if isinstance(own, Quantized) else [own]
    contraction, precision = (((1,), (1,)), ((), ())), precision_for(own.dtype)
    pairs = zip(_strands(_in_order(x, weights, layer), weights), matrices, strict=True)
    return live_only(reduce(jnp.add, (lax.dot_general(*p, contraction, precision, jnp.float32) for p in pairs)), count)


def _in_order(x: Array, weights: Weights, layer: ArrayLike) -> Array:
    """The inputs as the matrix's columns take them."""
    if not isinstance(weights, Quantized) or weights.order is None:
        return x
    return x.at[:, layer_of(weights.order, layer, 2)[0]].get(mode="promise_in_bounds")


def _strands(x: Array, weights: Weights) -> list[Array]:
    """The inputs for each of `Quantized.strands`, in the weights' type."""
    x = x.astype(weights.dtype)
    if not isinstance(weights, Quantized):
        return [x]
    x, fields = pad_axis(x, -1, weights.group), 8 // weights.bits
    return [lax.slice_in_dim(x, first, None, fields, axis=-1) for first in range(fields)]


def _each_tile(x: Array, weights: Weights, layers: Array) -> Array:
    return lax.map(lambda own: _definition(own[0], weights, own[1], None), (x, layers))


def _native(backend: Backend, x: Array, weights: Weights, layer: Array, count: Array) -> Array:
    if isinstance(weights, Quantized) and not native.rounds_inputs(weights, backend):
        return native.published_product(backend, _in_order(x, weights, layer), weights, layer, count)
    return native.products(backend, x, [weights], layer, count)[0]


def _in_tiles(name: str, backend: Backend, x: Array, weights: Weights, layer: Array, count: Array | None) -> Array:
    tile = tile_for(len(x))
    tiles = pad_axis(x, 0, tile).reshape(-1, tile, x.shape[1])
    layers = jnp.where(jnp.arange(0, len(x), tile) < (len(x) if count is None else count), layer, -1)
    y = _pallas(name, backend, count is None, tiles, weights, layers)
    return live_only(lax.collapse(y, 0, 2)[: len(x)], count)


@partial(jax.jit, static_argnums=(0, 1, 2))  # so that products that are alike are lowered once
def _pallas(name: str, backend: Backend, full: bool, x: Array, weights: Weights, layers: Array) -> Array:
    """Leaves anything in the tiles that it skips. If `full`, few are expected to be."""
    weights = jax.tree.map(lambda stack: stack.reshape(-1, *stack.shape[-2:]), weights)
    layers = jnp.minimum(layers.astype(jnp.int32), weights.shape[0] - 1)
    x = jax.vmap(_in_order, (0, None, 0))(x, weights, layers)
    if backend.name == "gpu":
        from pallas_kernels.matmul import gpu

        return gpu.multiply(x.astype(weights.dtype), layers, weights, name, backend, full)
    from pallas_kernels.matmul import tpu

    return tpu.multiply(_strands(x, weights), layers, weights, name, backend.interpret)
