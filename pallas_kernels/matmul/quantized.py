"""Quantised weights.

They have 8 or 4 bits, and a scale for each group of 32 inputs of each output. Outputs are taken `panel` at
a time, and a panel is one row of `values`: four bytes of each of its outputs, then the next four. A CPU's vector then
holds one output in each lane. With a panel of 1, this is the plain [outputs, inputs].
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Backend, pad_axis

GROUP = 32
WEIGHTS_AT_ONCE = 1 << 18  # while quantising, since they pass through float32


def panel_for(backend: Backend) -> int:
    return 16 if backend.is_native else 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    values: Int[Array, "*layers panels bytes"]  # of two 4-bit weights, the first is in the low half
    scales: Float[Array, "*layers panels groups*panel"]
    outputs: int = field(metadata={"static": True})  # both before padding
    inputs: int = field(metadata={"static": True})
    panel: int = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})  # of the matrix that it stands for

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-2], self.outputs, self.inputs)

    @property
    def bits(self) -> int:
        return 8 * self.values.shape[-1] // (GROUP * self.scales.shape[-1])

    def dequantized(self, dtype: DTypeLike | None = None) -> Float[Array, "*layers outputs inputs"]:
        dtype = dtype or self.dtype
        values = rearrange(self.values, "... n (w p b) -> ... (n p) (w b)", p=self.panel, b=4)
        scales = rearrange(self.scales, "... n (g p) -> ... (n p) g 1", p=self.panel)
        if self.bits == 4:
            values = jnp.stack([values << 4 >> 4, values >> 4], axis=-1)
        matrix = values.reshape(*scales.shape[:-1], GROUP).astype(dtype) * scales.astype(dtype)
        return lax.collapse(matrix, -2)[..., : self.outputs, : self.inputs]

    def rows(self, ids: Int[Array, "*tokens"]) -> Float[Array, "*tokens inputs"]:
        panel, lane = jnp.divmod(ids.reshape(-1).clip(0, self.outputs - 1), self.panel)

        def own(x: Array, run: int) -> Array:
            return x.reshape(len(x), -1, self.panel, run)[panel, :, lane].reshape(len(panel), -1)

        alone = replace(self, values=own(self.values, 4), scales=own(self.scales, 1), outputs=len(panel), panel=1)
        return alone.dequantized(jnp.float32).reshape(*ids.shape, -1)


def quantize(matrix: Float[Array, "*layers outputs inputs"], bits: int, panel: int = 1) -> Quantized:
    """Rounds to the nearest level. A group's largest weight gets the lowest level, which has no positive twin."""
    *layers, outputs, inputs = matrix.shape
    lowest = -(1 << bits - 1)

    def one_panel(weights: Array) -> tuple[Array, Array]:
        groups = pad_axis(weights.astype(jnp.float32), 1, GROUP).reshape(panel, -1, GROUP)
        low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
        scales = lax.reduce_precision(jnp.where(high > -low, high, low) / lowest, 8, 7)  # to bfloat16
        levels = jnp.round(groups / jnp.where(scales == 0, 1, scales)).clip(lowest, -lowest - 1).astype(jnp.int8)
        if bits == 4:
            levels = levels[..., ::2] & 15 | levels[..., 1::2] << 4
        values = rearrange(levels, "p g (w b) -> (g w p b)", b=4)
        return values, rearrange(scales, "p g 1 -> (g p)").astype(jnp.bfloat16)

    panels = pad_axis(matrix, -2, panel).reshape(-1, panel, inputs)
    most = max(1, WEIGHTS_AT_ONCE // (panel * inputs))
    results = lax.map(one_panel, panels, batch_size=max(n for n in range(1, most + 1) if len(panels) % n == 0))
    values, scales = (x.reshape(*layers, -1, x.shape[-1]) for x in results)
    return Quantized(values, scales, outputs, inputs, panel, matrix.dtype)
