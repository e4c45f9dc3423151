"""The decoder-only transformer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.attention import Attention, View
from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.layers import MLP, Norm
from jspec.models.linear import Linear, Table
from jspec.models.vocabulary import embed, project
from jspec.models.weights import Module, Network
from jspec.parallel.mesh import Placement


class Layer(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike, *, input_norm: bool = True) -> None:
        self.input_layernorm = nnx.data(Norm(config, dtype) if input_norm else None)
        self.self_attn = Attention(config, dtype)
        self.post_attention_layernorm = Norm(config, dtype)
        self.mlp = MLP(config, dtype)

    def __call__(
        self, x: Float[Array, "tokens width"], view: View, placement: Placement
    ) -> tuple[Float[Array, "tokens width"], Entries]:
        normed = x if self.input_layernorm is None else self.input_layernorm(x)
        attended, entries = self.self_attn(normed, view, placement)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x), placement), entries


# Layers are unrolled, which runs faster than a scan over stacked weights. This way they are still traced only once.
_apply = jax.jit(Layer.__call__, static_argnames="placement")


class Pass(NamedTuple):
    hidden: Float[Array, "rows tokens width"]  # after the final norm: what the head reads
    features: Float[Array, "rows tokens features"]
    entries: tuple[Entries, ...]


class Transformer(Network):
    def __init__(self, config: TransformerConfig, dtype: DTypeLike, placement: Placement) -> None:
        self.config, self.dtype, self.placement = config, jnp.dtype(dtype), placement
        vocabulary = (config.layer.width, config.vocab, dtype, ("vocab", "width"))
        self.embed_tokens = Linear(*vocabulary) if config.tied else Table(*vocabulary)
        self.layers = nnx.List([Layer(config.layer, dtype) for _ in range(config.depth)])
        self.norm = Norm(config.layer, dtype)
        self.lm_head = nnx.data(None if config.tied else Linear(*vocabulary))

    def __call__(
        self,
        tokens: Int[Array, "rows tokens"],
        block: Block,
        cache: KVCache | None = None,
        *,
        scratch: tuple[Entries, ...] | None = None,
        feature_layers: tuple[int, ...] = (),
    ) -> Pass:
        """Runs a block of tokens after the cached prefix, which it leaves as it is.

        Feature l is the stream that enters layer l, and feature `depth` is `hidden`, as in `hidden_states` of
        Hugging Face. Logits are a separate step, so that they are computed only where they are needed.
        Without a cache the pass is differentiable.
        """
        cache = self.empty_cache(len(tokens), 0) if cache is None else cache
        rotation = self.config.rotary.at(block.positions, self.config.layer.head_dim)
        streams, entries = [self.embed(tokens.reshape(-1))], []
        for index, layer in enumerate(self.layers):
            view = View(
                block,
                rotation,
                cache.layers[index],
                cache.length,
                scratch and scratch[index],
                self.config.windows[index],
            )
            x, new = _apply(layer, streams[-1], view, self.placement)
            streams.append(x)
            entries.append(new)
        hidden = streams[-1] = self.norm(streams[-1])
        features = jnp.concatenate([hidden[:, :0], *(streams[index] for index in feature_layers)], axis=-1)
        return Pass(*(x.reshape(*tokens.shape, x.shape[-1]) for x in (hidden, features)), tuple(entries))

    def embed(self, tokens: Int[Array, "*tokens"]) -> Float[Array, "*tokens width"]:
        return embed(self.embed_tokens, tokens, self.placement)

    def logits(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        return project(self.head, hidden, self.placement)

    @property
    def head(self) -> Linear:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def empty_cache(self, rows: int, slots: int) -> KVCache:
        return KVCache.empty(self.config.layer, len(self.layers), rows, slots, self.dtype, self.placement)
