"""An MLP that every token goes through beside its experts, in the two ways that families weigh them."""

import dataclasses

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.config import LayerConfig
from jspec.models.experts import Experts
from jspec.models.linear import product
from jspec.models.mlp import MLP
from jspec.models.norm import Norm
from jspec.models.weights import Scope, weight

Routed = tuple[Float[Array, "tokens width"], Int[Array, "tokens k"]]


class GatedExpert(MLP):
    """Qwen3.5's: each token opens a gate on it."""

    def __init__(self, config: LayerConfig, dtype: DTypeLike) -> None:
        super().__init__(dataclasses.replace(config, mlp_width=config.shared_width), dtype)
        self.gate = weight((1, config.width), ("choices", "width"), dtype)

    def beside(self, experts: Experts, stream: Array, x: Array, scope: Scope) -> Routed:
        """`x` is `stream` after the layer's norm. One sum over the tensor axis serves both."""
        x = experts.gathered(x, scope)
        chosen, weights = experts.route(x, scope)
        own = jax.nn.sigmoid(product(x, self.gate, scope)) * self.down_proj(self.widen(x, scope), scope)
        return experts.summed(experts.mix(x, chosen, weights, scope) + own, scope), chosen


class NormedExpert(MLP):
    """Gemma 4's: it, the router and the experts each norm the stream in their own way, and both results are normed."""

    def __init__(self, config: LayerConfig, dtype: DTypeLike) -> None:
        super().__init__(dataclasses.replace(config, mlp_width=config.shared_width), dtype)
        self.output_norm, self.router_norm = Norm(config, dtype), Norm(config, dtype)
        self.experts_input_norm, self.experts_output_norm = Norm(config, dtype), Norm(config, dtype)
        self.expert_scales = weight((config.experts,), ("choices",), dtype)

    def beside(self, experts: Experts, stream: Array, x: Array, scope: Scope) -> Routed:
        asking = self.router_norm(stream, scope) * stream.shape[-1] ** -0.5
        chosen, weights = experts.route(experts.gathered(asking, scope), scope)
        weights *= scope.vector(self.expert_scales[...])[chosen]
        inputs = experts.gathered(self.experts_input_norm(stream, scope), scope)
        mixed = experts.summed(experts.mix(inputs, chosen, weights, scope), scope)
        return self.output_norm(self(x, scope), scope) + self.experts_output_norm(mixed, scope), chosen


SHARED_EXPERTS: dict[str, type[GatedExpert | NormedExpert]] = {"gated": GatedExpert, "normed": NormedExpert}
