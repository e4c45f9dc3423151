"""EAGLE-1, EAGLE-2 and EAGLE-3 (Li et al., 2024, 2024 and 2025): draft by predicting the target's features.

The drafter's row i joins the target's feature at position i with the embedding of token i + 1, and predicts token
i + 2. Beyond the features that are known, a row takes the output of the row before in their place. EAGLE-2 is
EAGLE-1's network with the dynamic tree of `trees`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, cast

import jax.numpy as jnp
from flax import nnx, struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Chunk
from jspec.methods.shared.frontier import Frontier, Guess
from jspec.methods.shared.growth import GrowingDrafter, last_or
from jspec.methods.shared.network import DraftNetwork, NetworkConfig
from jspec.models.attention import Attention, View
from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache
from jspec.models.linear import Linear
from jspec.models.mlp import MLP
from jspec.models.norm import Norm
from jspec.models.transformer import Layer, Transformer
from jspec.models.weights import Module, Scope
from jspec.parallel.mesh import Placement

Hidden = Float[Array, "rows tokens width"]


@dataclass(frozen=True, kw_only=True)
class EagleConfig(NetworkConfig):
    fc_bias: bool = False
    # Variants of EAGLE-3, named as its trainers name them.
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


def through(network: Any, inputs: Array, views: list[View]) -> tuple[Hidden, Entries]:
    x, entries = inputs.reshape(-1, inputs.shape[-1]), []
    for layer, view in zip(network.layers, views, strict=True):
        x, new, _ = network.placement.layer(partial(layer, view=view, scope=network.scope))(x)
        entries.append(new)
    return x.reshape(*inputs.shape[:2], -1), Entries.stack(entries)


class Eagle1Network(DraftNetwork):
    """Imitates the vector that the target's head reads, so it has no final norm and no head."""

    config: EagleConfig

    has_layer_ids: ClassVar[bool] = False

    def __init__(self, config: EagleConfig, dtype: DTypeLike, placement: Placement) -> None:
        super().__init__(config, dtype, placement)
        self.fc = Linear(2 * config.layer.width, config.layer.width, dtype, bias=config.fc_bias)
        self.layers = nnx.List([Layer(config.layer, dtype, input_norm=index > 0) for index in range(config.num_layers)])

    def fuse(self, features: Hidden) -> Hidden:
        return features

    def __call__(self, embedded: Hidden, hidden: Hidden, views: list[View]) -> tuple[Hidden, Entries]:
        return through(self, self.attention_input(embedded, hidden), views)

    def attention_input(self, embedded: Hidden, hidden: Hidden) -> Array:
        """Of the first layer."""
        return self.fc(jnp.concatenate([embedded, hidden], axis=-1), self.scope)

    def logits(self, target: Transformer, output: Hidden) -> Float[Array, "rows tokens draft_vocab"]:
        return self.head(target, output)


class FusionLayer(Module):
    """EAGLE-3's first layer attends from the embedding and the feature side by side. Only the feature is residual."""

    def __init__(self, config: EagleConfig, dtype: DTypeLike) -> None:
        self.norm_before_residual = config.norm_before_residual
        self.input_layernorm, self.hidden_norm = Norm(config.layer, dtype), Norm(config.layer, dtype)
        self.self_attn = Attention(config.layer, dtype, inputs=2 * config.layer.width)
        self.post_attention_layernorm = Norm(config.layer, dtype)
        self.mlp = MLP(config.layer, dtype)

    def __call__(self, both: Float[Array, "tokens 2*width"], view: View, scope: Scope) -> tuple[Array, Entries, None]:
        embedded, hidden = jnp.split(both, 2, axis=-1)
        attended, entries = self.self_attn(self.join(embedded, hidden, scope), view, scope)
        x = (self.hidden_norm(hidden, scope) if self.norm_before_residual else hidden) + attended
        return x + self.mlp(self.post_attention_layernorm(x, scope), scope), entries, None

    def join(self, embedded: Array, hidden: Array, scope: Scope) -> Array:
        return jnp.concatenate([self.input_layernorm(embedded, scope), self.hidden_norm(hidden, scope)], axis=-1)


class Eagle3Network(DraftNetwork):
    """Fuses several of the target's streams, and is free to carry whatever it likes from one step to the next."""

    config: EagleConfig

    def __init__(self, config: EagleConfig, dtype: DTypeLike, placement: Placement) -> None:
        super().__init__(config, dtype, placement)
        streams, width = len(config.feature_layers), config.feature_width
        self.input_norm = nnx.data(Norm(config.layer, dtype, streams * width) if config.norm_before_fc else None)
        self.fc_norm = nnx.List([Norm(config.layer, dtype, width) for _ in range(streams * config.fc_norm)])
        self.fc = Linear(streams * width, config.layer.width, dtype)
        later = [Layer(config.layer, dtype) for _ in range(1, config.num_layers)]
        self.layers = nnx.List([FusionLayer(config, dtype), *later])
        self.norm = Norm(config.layer, dtype)

    def fuse(self, features: Float[Array, "rows tokens features"]) -> Hidden:
        if self.input_norm is not None:
            features = self.input_norm(features, self.scope)
        if self.config.fc_norm:
            streams = zip(self.fc_norm, jnp.split(features, len(self.fc_norm), axis=-1), strict=True)
            features = jnp.concatenate([norm(x, self.scope) for norm, x in streams], axis=-1)
        return self.fc(features, self.scope)

    def __call__(self, embedded: Hidden, hidden: Hidden, views: list[View]) -> tuple[Hidden, Entries]:
        x, entries = through(self, jnp.concatenate([embedded, hidden], axis=-1), views)
        return self.norm(x, self.scope) if self.config.norm_output else x, entries

    def attention_input(self, embedded: Hidden, hidden: Hidden) -> Array:
        """Of the first layer."""
        return cast(FusionLayer, self.layers[0]).join(embedded, hidden, self.scope)

    def logits(self, target: Transformer, output: Hidden) -> Float[Array, "rows tokens draft_vocab"]:
        return self.head(target, output if self.config.norm_output else self.norm(output, self.scope))


class EagleMemory(NamedTuple):
    """Every cached row was built from the target's true features. Drafted rows are never kept, even if accepted."""

    cache: KVCache
    hidden: Float[Array, "rows 1 width"]  # the fused feature of the last row, which holds the root


class Eagle(GrowingDrafter):
    network: Eagle1Network | Eagle3Network
    draft_tokens: int = struct.field(default=4, kw_only=True, pytree_node=False)

    @property
    def resumes(self) -> bool:
        return True

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.network.config.feature_layers

    @property
    def tree_depth(self) -> int:
        return 8 if isinstance(self.network, Eagle3Network) else 6

    def start(self, target: Transformer, rows: int, slots: int) -> EagleMemory:
        width = self.network.config.layer.width
        return EagleMemory(self.network.empty_cache(rows, slots), jnp.zeros((rows, 1, width), jnp.float32))

    def observe(self, target: Transformer, memory: EagleMemory, chunk: Chunk) -> EagleMemory:
        network, cache = self.network, memory.cache
        views = network.views(Block.causal(cache.length, chunk.tokens.shape[1]), cache)
        embedded, hidden = network.embed(target, chunk.next_tokens), network.fuse(chunk.features)
        if len(views) == 1:  # only keys and values are needed, so a drafter that is switched off costs little
            x, rotation = network.attention_input(embedded, hidden), views[0].rotation
            attention = cast(Layer, network.layers[0]).self_attn
            entries = Entries.stack([attention.entries(x.reshape(-1, x.shape[-1]), rotation, len(x), network.scope)])
        else:
            entries = network(embedded, hidden, views)[1]
        return EagleMemory(cache.append(entries, chunk.count), last_or(hidden, chunk.count, memory.hidden))

    def propose(
        self, target: Transformer, memory: EagleMemory, context: Context, depth: Int[Array, ""]
    ) -> tuple[Draft, EagleMemory]:
        network = self.network

        def guess(outputs: Hidden) -> Guess:
            return Guess(network.widen(network.logits(target, outputs)))

        def expand(carry: tuple[Hidden, Entries], frontier: Frontier) -> tuple[Guess, tuple]:
            outputs, scratch = carry
            # The root's row is one position before the root itself.
            views = network.views(frontier.block(context.lengths - 2), memory.cache, scratch)
            outputs, scratch = network(network.embed(target, frontier.tokens), frontier.inherit(outputs), views)
            return guess(outputs), (outputs, scratch)

        before = memory.cache.replace(length=memory.cache.length - 1)
        views = network.views(Block.causal(before.length, 1), before)
        output, _ = network(network.embed(target, context.root[:, None]), memory.hidden, views)
        carry = jnp.repeat(output, self.width, axis=1), memory.cache.scratch(self.expanded)
        return self.grow(context, depth, guess(output), expand, carry)[0], memory
