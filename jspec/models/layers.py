"""The norm and the MLP. Attributes are named as in Hugging Face checkpoints."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jspec.models.config import LayerConfig
from jspec.models.linear import Linear
from jspec.models.weights import Module, weight
from jspec.parallel.mesh import Placement


class Norm(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike, width: int | None = None) -> None:
        self.eps = config.norm_eps
        self.weight = weight((width or config.width,), ("width",), dtype)

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        x = x.astype(jnp.float32)
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps) * self.weight[...]


class MLP(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike) -> None:
        self.gate_proj = Linear(config.width, config.mlp_width, dtype, ("mlp", "width"), bias=config.mlp_bias)
        self.up_proj = Linear(config.width, config.mlp_width, dtype, ("mlp", "width"), bias=config.mlp_bias)
        self.down_proj = Linear(config.mlp_width, config.width, dtype, ("width", "mlp"), bias=config.mlp_bias)

    def __call__(self, x: Float[Array, "tokens width"], placement: Placement) -> Float[Array, "tokens width"]:
        partial = self.down_proj.product(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))
        return self.down_proj.add_bias(placement.sum(partial, "tensor"))  # each device holds some of the channels
