"""Rounds a matrix to the quantised format."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.backend import pad_axis
from pallas_kernels.matmul.quantized import GROUP, Quantized, in_panels, pack

WEIGHTS_AT_ONCE = 1 << 18  # since they pass through float32


def quantize(
    matrix: Float[Array, "*layers outputs inputs"], bits: int, panel: int = 1, group: int = GROUP
) -> Quantized:
    """Rounds to the nearest level. A group's largest weight gets the lowest level, which has no positive twin."""
    *layers, outputs, inputs = matrix.shape
    lowest = -(1 << bits - 1)

    def one_panel(weights: Array) -> tuple[Array, Array]:
        groups = pad_axis(weights.astype(jnp.float32), 1, group).reshape(panel, -1, group)
        low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
        scales = lax.reduce_precision(jnp.where(high > -low, high, low) / lowest, 8, 7)  # to bfloat16
        levels = jnp.round(groups / jnp.where(scales == 0, 1, scales)).clip(lowest, -lowest - 1).astype(jnp.int8)
        return pack(levels.reshape(panel, -1), bits, panel), in_panels(scales[..., 0].astype(jnp.bfloat16), panel)

    panels = pad_axis(matrix, -2, panel).reshape(-1, panel, inputs)
    most = max(1, WEIGHTS_AT_ONCE // (panel * inputs))
    results = lax.map(one_panel, panels, batch_size=max(n for n in range(1, most + 1) if len(panels) % n == 0))
    values, scales = (x.reshape(*layers, -1, x.shape[-1]) for x in results)
    return Quantized(values, scales, outputs, inputs, panel, matrix.dtype, group=group)
