"""One decoder layer, and the inputs that Gemma 4 gives each of them."""

from typing import Any

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.attention import Attention, View
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.delta_net import DeltaNet
from jspec.models.experts import Experts
from jspec.models.linear import Linear, Table, embed
from jspec.models.mlp import ACTIVATIONS, MLP
from jspec.models.norm import Norm
from jspec.models.shared_expert import SHARED_EXPERTS
from jspec.models.weights import Module, Scope, weight


class Layer(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike, *, input_norm: bool = True) -> None:
        self.input_layernorm = nnx.data(Norm(config, dtype) if input_norm else None)
        if config.recurrence:
            self.linear_attn = DeltaNet(config, dtype)
        else:
            self.self_attn = Attention(config, dtype)
        self.attention_output_norm = nnx.data(Norm(config, dtype) if config.output_norms else None)
        self.post_attention_layernorm = Norm(config, dtype)
        self.mlp = Experts(config, dtype) if config.experts else MLP(config, dtype)
        self.shared_expert = nnx.data(SHARED_EXPERTS[config.sharing](config, dtype) if config.shared_width else None)
        self.mlp_output_norm = nnx.data(Norm(config, dtype) if config.output_norms else None)
        if config.side_width:
            self.per_layer_input_gate = Linear(config.width, config.side_width, dtype)
            self.per_layer_projection = Linear(config.side_width, config.width, dtype)
            self.post_per_layer_input_norm = Norm(config, dtype)
        self.layer_scalar = nnx.data(weight((1,), ("one",), dtype) if config.scaled_output else None)
        self.config = config

    def __call__(
        self, x: Float[Array, "tokens width"], view: View, scope: Scope, side: Float[Array, "tokens side"] | None = None
    ) -> tuple[Float[Array, "tokens width"], Any, Int[Array, "tokens k"] | None]:
        """The stream, what the block would add to the cache, and each token's experts if there are any."""

        def normed(norm: Norm | None, x: Array) -> Array:
            return x if norm is None else norm(x, scope)

        mixer = self.linear_attn if self.config.recurrence else self.self_attn
        mixed, entries = mixer(normed(self.input_layernorm, x), view, scope)
        x = x + normed(self.attention_output_norm, mixed)
        y, routes = self._feed_forward(x, scope)
        x = x + normed(self.mlp_output_norm, y)
        if side is not None:
            gate = ACTIVATIONS[self.config.activation](self.per_layer_input_gate(x, scope))
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gate * side, scope), scope)
        return x if self.layer_scalar is None else x * scope.vector(self.layer_scalar[...]), entries, routes

    def _feed_forward(self, stream: Array, scope: Scope) -> tuple[Array, Array | None]:
        x = self.post_attention_layernorm(stream, scope)
        if not isinstance(self.mlp, Experts):
            return self.mlp(x, scope), None
        return self.shared_expert.beside(self.mlp, stream, x, scope) if self.shared_expert else self.mlp(x, scope)


class SideInputs(Module):
    """A second embedding with a part for each layer, mixed with a projection of the first."""

    def __init__(self, config: TransformerConfig, dtype: DTypeLike) -> None:
        layer, self.width = config.layer, config.layer.side_width
        self.embed_tokens_per_layer = Table(config.num_layers * self.width, config.side_vocab, dtype, ("vocab", "side"))
        self.per_layer_model_projection = Linear(layer.width, config.num_layers * self.width, dtype)
        self.per_layer_projection_norm = Norm(layer, dtype, self.width)

    def __call__(
        self, tokens: Int[Array, " tokens"], embedded: Float[Array, "tokens width"], scope: Scope
    ) -> Float[Array, "tokens layers side"]:
        by_layer = tokens.size, -1, self.width
        projected = self.per_layer_model_projection(embedded, scope) * embedded.shape[-1] ** -0.5
        own = embed(self.embed_tokens_per_layer, tokens, scope.placement) * self.width**0.5
        return (self.per_layer_projection_norm(projected.reshape(by_layer), scope) + own.reshape(by_layer)) * 2**-0.5
