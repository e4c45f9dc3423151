"""The norms. Attributes are named as in Hugging Face checkpoints."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jspec.models.config import LayerConfig
from jspec.models.weights import Module, Scope, weight
from pallas_kernels.normalise import normalise


class Norm(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike, width: int | None = None) -> None:
        self.kind, self.eps = config.norm, config.norm_eps
        self.weight = weight((width or config.width,), ("width",), dtype)
        self.bias = nnx.data(weight(self.weight.shape, ("width",), dtype) if self.kind == "layer" else None)

    def __call__(self, x: Float[Array, "tokens *heads width"], scope: Scope) -> Float[Array, "tokens *heads width"]:
        flat = x.reshape(-1, x.shape[-1])
        count = None if scope.count is None else scope.count * (len(flat) // len(x))
        kind: dict[str, Any] = {"eps": self.eps, "offset": float(self.kind == "rms+1"), "centre": self.kind == "layer"}
        y = normalise(flat, self.weight[...], scope.layer, count, **kind, backend=scope.placement.backend)
        return y.reshape(x.shape) if self.bias is None else y.reshape(x.shape) + scope.vector(self.bias[...])


def plain_norm(x: Float[Array, "*tokens width"], scope: Scope, *, eps: float) -> Float[Array, "*tokens width"]:
    """An RMS norm with no weight."""
    flat = x.reshape(-1, x.shape[-1])
    return normalise(flat, jnp.ones(x.shape[-1]), eps=eps, backend=scope.placement.backend).reshape(x.shape)
