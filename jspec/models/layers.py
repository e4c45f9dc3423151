"""The norm and the MLP. Attributes are named as in Hugging Face checkpoints."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jspec.models.config import LayerConfig
from jspec.models.linear import Linear, each
from jspec.models.weights import Module, weight
from jspec.parallel.mesh import Placement
from jspec.parallel.tensor import fan_in, fan_out

ACTIVATIONS = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}  # GELU in its tanh form


class Norm(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike, width: int | None = None) -> None:
        self.kind, self.eps = config.norm, config.norm_eps
        self.weight = weight((width or config.width,), ("width",), dtype)
        self.bias = nnx.data(weight(self.weight.shape, ("width",), dtype) if self.kind == "layer" else None)

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        x, scale = x.astype(jnp.float32), self.weight[...].astype(jnp.float32)
        if self.kind == "layer":
            x -= x.mean(-1, keepdims=True)
        x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps) * (
            scale + 1 if self.kind == "rms+1" else scale
        )
        return x if self.bias is None else x + self.bias[...]


class MLP(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike) -> None:
        def widening() -> Linear:
            return Linear(config.width, config.mlp_width, dtype, ("mlp", "width"), bias=config.mlp_bias)

        self.activation, self.dtype = config.activation, jnp.dtype(dtype)
        self.gate_proj = nnx.data(widening() if config.gated else None)
        self.up_proj = widening()
        self.down_proj = Linear(config.mlp_width, config.width, dtype, ("width", "mlp"), bias=config.mlp_bias)

    def __call__(self, x: Float[Array, "tokens width"], placement: Placement) -> Float[Array, "tokens width"]:
        def widen(x: Array) -> Array:
            activate = ACTIVATIONS[self.activation]
            if self.gate_proj is None:
                return activate(self.up_proj(x))
            gate, up = each((self.gate_proj, self.up_proj), x)
            return activate(gate) * up

        hidden = fan_out(widen, x.astype(self.dtype), placement)
        return self.down_proj.add_bias(fan_in(self.down_proj.product, hidden, placement))
