"""Turns a step's quantised bytes into bfloat16 weights, in a GPU's registers. They round as the definition's do."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backend import Backend
from pallas_kernels.matmul.quantized import Quantized, fp4_levels, levels_of
from pallas_kernels.mosaic import Ref


class Groups(NamedTuple):
    """For each group that a step touches, a vector with a number for each line."""

    scales: list[Array]
    zeros: list[Array]  # empty if the weights have none


def load_groups(weights: Quantized, lines: pl.Slice | slice, step: Array, depth: int) -> Groups:
    """Reads them from global memory, for the step's `depth` inputs. A group may span several steps."""
    first = lax.div(step * depth, weights.group)
    count = max(1, depth // weights.group)

    def load(stack: Ref) -> list[Array]:
        layout = plgpu.Layout.WGMMA.reduce(1)
        return [plgpu.load(stack.at[lines, first + group], layout=layout, optimized=False) for group in range(count)]

    return Groups(load(weights.scales), [] if weights.zeros is None else load(weights.zeros))


def in_unpacked_order(x: Array, bits: int, depth: int) -> Array:
    """Orders each step's inputs as `unpacked` does its columns, since registers would be slow to interleave."""
    if bits == 8:
        return x
    return x.reshape(len(x), -1, depth // 2, 2).swapaxes(2, 3).reshape(x.shape)


def unpacked(values: Ref, groups: Groups, weights: Quantized, backend: Backend) -> Array:
    """The weights of `values`, which is in shared memory. With 4 bits, the even columns come before the odd ones."""
    fields = mosaic.accumulator(plgpu.load(values, layout=plgpu.Layout.WGMMA_UPCAST_2X))
    width = fields.shape[1]
    if weights.bits == 8 and weights.is_plain and backend.capability >= 9:  # which converts int8 two at a time
        return fields.astype(jnp.bfloat16) * _spread(groups.scales, width)
    scales = _spread([scale.astype(jnp.float32) for scale in groups.scales], width)
    strands = _levels(fields, groups.zeros, weights, backend)
    return jnp.concatenate([(levels * scales).astype(jnp.bfloat16) for levels in strands], axis=1)


def _levels(fields: Array, zeros: list[Array], weights: Quantized, backend: Backend) -> list[Array]:
    """`level - zero` in float32, for each field of the bytes. Floats have no zeros."""
    if weights.floating and weights.bits == 8:
        if backend.capability < 8.9:  # FP8 came with Ada
            return levels_of(fields, 8, floating=True)
        return [lax.bitcast_convert_type(fields, jnp.float8_e4m3fn).astype(jnp.float32)]
    strands = []
    for shift in range(0, 8, weights.bits):
        biased, bias = biased_field(fields, weights.bits, shift)
        if zeros:
            levels = biased - _spread([zero.astype(jnp.float32) + bias for zero in zeros], fields.shape[1])
        else:
            levels = biased - bias
        strands.append(fp4_levels(levels) if weights.floating else levels)
    return strands


def biased_field(fields: Array, bits: int, shift: int) -> tuple[Array, float]:
    """Returns the signed field at bit `shift` of each byte, plus a bias, in float32. Also returns the bias.

    The field stays where it is, and becomes the part of a mantissa that counts in ones. That takes one logical
    instruction, where a GPU converts integers at a quarter of the rate or less.
    """
    power = 2.0 ** (23 - shift)
    sign = 1 << bits - 1
    mask = (1 << bits) - 1 << shift
    pattern = int(np.float32(power).view(np.int32)) | sign << shift
    return lax.bitcast_convert_type((fields.astype(jnp.int32) & mask) ^ pattern, jnp.float32), power + sign


def _spread(of_groups: list[Array], width: int) -> Array:
    """Repeats each group's vector over its share of `width` columns."""
    shape = len(of_groups[0]), width // len(of_groups)
    return jnp.concatenate([mosaic.accumulator(lax.broadcast_in_dim(x, shape, (0,))) for x in of_groups], axis=1)
