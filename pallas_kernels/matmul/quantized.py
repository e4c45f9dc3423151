"""The one format of quantised weights.

A weight is `(level - zero) * scale`. It has a field of 8 or 4 bits, and each group of inputs of an output shares a
scale and a zero. Outputs are taken `panel` at a time, and a panel is one row of `values`: four bytes of each of its
outputs, then the next four. A CPU's vector then holds one output in each lane. With a panel of 1, this is the plain
[outputs, inputs].
"""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Backend

GROUP = 32  # of the weights that we round ourselves
SMALLEST_GROUP, LARGEST_GROUP = 16, 128  # a group is a power of two, and the native sum of one must fit 32 bits
STATIC = {"static": True}


def panel_for(backend: Backend) -> int:
    return 16 if backend.is_native else 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    values: Int[Array, "*layers panels bytes"]  # signed fields. Of two with 4 bits, the first is in the low half
    scales: Float[Array, "*layers panels groups*panel"]  # bfloat16 or float32
    outputs: int = field(metadata=STATIC)  # both before padding
    inputs: int = field(metadata=STATIC)
    panel: int = field(metadata=STATIC)
    dtype: np.dtype = field(metadata=STATIC)  # of the matrix that it stands for
    zeros: Int[Array, "*layers panels groups*panel"] | None = None
    order: Int[Array, "*layers 1 inputs"] | None = None  # the input of each column, if groups were gathered
    group: int = field(default=GROUP, metadata=STATIC)
    floating: bool = field(default=False, metadata=STATIC)  # the levels are FP8's or FP4's, and not the fields

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-2], self.outputs, self.inputs)

    @property
    def bits(self) -> int:
        return 8 * self.values.shape[-1] // (self.group * self.scales.shape[-1])

    @property
    def is_plain(self) -> bool:
        """Whether it is as `quantize` makes them."""
        return self.zeros is None and (self.group, self.floating, self.scales.dtype) == (GROUP, False, jnp.bfloat16)

    def strands(self, dtype: DTypeLike) -> list[Float[Array, "*layers outputs bytes"]]:
        """The weights in each field of the bytes: with 4 bits, the even columns and the odd ones.

        An accelerator would be slow to interleave them, so a product takes its inputs apart instead.
        """
        values = rearrange(self.values, "... n (w p b) -> ... (n p) (w b)", p=self.panel, b=4)[..., : self.outputs, :]

        def spread(x: Array) -> Array:
            x = rearrange(x, "... n (g p) -> ... (n p) g", p=self.panel)[..., : self.outputs, :]
            return jnp.repeat(x.astype(jnp.float32), self.group * self.bits // 8, axis=-1)

        zeros, scales = 0 if self.zeros is None else spread(self.zeros), spread(self.scales)
        return [((x - zeros) * scales).astype(dtype) for x in levels_of(values, self.bits, self.floating)]

    def dequantized(self, dtype: DTypeLike | None = None) -> Float[Array, "*layers outputs inputs"]:
        matrix = lax.collapse(jnp.stack(self.strands(dtype or self.dtype), axis=-1), -2)[..., : self.inputs]
        return matrix if self.order is None else jnp.take_along_axis(matrix, jnp.argsort(self.order), axis=-1)

    def rows(self, ids: Int[Array, "*tokens"]) -> Float[Array, "*tokens inputs"]:
        panel, lane = jnp.divmod(ids.reshape(-1).clip(0, self.outputs - 1), self.panel)

        def own(x: Array, run: int = 1) -> Array:
            return x.reshape(len(x), -1, self.panel, run)[panel, :, lane].reshape(len(panel), -1)

        scales, zeros = jax.tree.map(own, (self.scales, self.zeros))
        alone = replace(self, values=own(self.values, 4), scales=scales, zeros=zeros, outputs=len(panel), panel=1)
        return alone.dequantized(jnp.float32).reshape(*ids.shape, -1)


def levels_of(values: Int[Array, "*bytes"], bits: int, floating: bool) -> list[Float[Array, "*bytes"]]:
    """The level in each field of the bytes, by arithmetic that a kernel can do too."""
    values = values.astype(jnp.int32)
    if bits == 8 and floating:  # E4M3, read as a normal number, and then corrected if it is not
        normal = lax.bitcast_convert_type(((values & 127) << 20) + (120 << 23), jnp.float32)
        magnitude = jnp.minimum(normal, 2 * normal - 2.0**-6)
        return [jnp.where(values < 0, -magnitude, magnitude)]
    fields = [x.astype(jnp.float32) for x in ([values] if bits == 8 else [values << 28 >> 28, values >> 4])]
    return [fp4_levels(x) for x in fields] if floating else fields


def fp4_levels(fields: Float[Array, "*fields"]) -> Float[Array, "*fields"]:
    """Twice E2M1: the fields 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8 and 12, and their negatives likewise."""
    return 4 * fields - fields.clip(-4, 4) - 2 * fields.clip(-6, 6)


def pack(fields: Any, bits: int, panel: int) -> Any:
    """`values`, from NumPy's or JAX's int8 [outputs, inputs] of whole panels and groups."""
    values = fields if bits == 8 else fields[:, ::2] & 15 | fields[:, 1::2] << 4
    return rearrange(values, "(n p) (w b) -> n (w p b)", p=panel, b=4)


def in_panels(of_groups: Any, panel: int) -> Any:
    """`scales` or `zeros`, from [outputs, groups]."""
    return rearrange(of_groups, "(n p) g -> n (g p)", p=panel)
