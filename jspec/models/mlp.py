"""The MLP. Attributes are named as in Hugging Face checkpoints."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jspec.models.config import LayerConfig
from jspec.models.linear import Linear, each, product
from jspec.models.weights import Module, Scope
from jspec.parallel.tensor import fan_in, fan_out
from pallas_kernels.gated_matmul import gated_matmul, is_fused

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,  # in its tanh form
    "exact gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


class MLP(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike) -> None:
        def widening() -> Linear:
            return Linear(config.width, config.mlp_width, dtype, ("mlp", "width"), bias=config.mlp_bias)

        self.activation, self.dtype = config.activation, jnp.dtype(dtype)
        self.gate_proj = nnx.data(widening() if config.gated else None)
        self.up_proj = widening()
        self.down_proj = Linear(config.mlp_width, config.width, dtype, ("width", "mlp"), bias=config.mlp_bias)

    def __call__(self, x: Float[Array, "tokens width"], scope: Scope) -> Float[Array, "tokens width"]:
        hidden = fan_out(partial(self.widen, scope=scope), x, self.dtype, scope.placement)
        narrowed = fan_in(lambda y: product(y, self.down_proj.weight, scope), hidden, self.dtype, scope.placement)
        return self.down_proj.add_bias(narrowed, scope)

    def widen(self, x: Float[Array, "tokens width"], scope: Scope) -> Float[Array, "tokens mlp"]:
        activate = ACTIVATIONS[self.activation]
        if self.gate_proj is None:
            return activate(self.up_proj(x, scope))
        if self.activation == "silu" and self.up_proj.bias is None:
            weights = self.gate_proj.weight[...], self.up_proj.weight[...]
            if is_fused(len(x), *weights, scope.count, scope.placement.backend):
                return gated_matmul(x, *weights, scope.layer, scope.count, backend=scope.placement.backend)
        gate, up = each((self.gate_proj, self.up_proj), x, scope)
        return activate(gate) * up
