"""Networks that read the target's features, and may borrow its vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.attention import View
from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache
from jspec.models.config import LayerConfig
from jspec.models.linear import Linear, Table, embed, project
from jspec.models.rotary import Rotary
from jspec.models.transformer import Transformer
from jspec.models.weights import Network
from jspec.parallel.mesh import Placement

BEFORE_FINAL_NORM = -1  # as a feature layer: the output of the target's last layer. Feature `num_layers` is normalised


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    layer: LayerConfig
    num_layers: int
    rotary: Rotary  # the drafter's own, whatever the target uses
    vocab: int
    draft_vocab: int  # below `vocab`, the head covers only the frequent tokens
    feature_layers: tuple[int, ...]
    feature_width: int  # of each stream
    own_embedding: bool = False
    own_head: bool = False
    # For each layer, how many positions it sees. Empty, or None, is all of them.
    windows: tuple[int | None, ...] = ()
    # Of a borrowed embedding. We train on plain rows even where the target scales them, but our version 1 did not.
    embedding_scale: float = 1.0


class Offsets(nnx.Variable):
    """Integers, which are not trained."""


class DraftNetwork(Network):
    config: NetworkConfig

    has_layer_ids: ClassVar[bool] = True  # whether its config names the features that it reads

    def __init__(self, config: NetworkConfig, dtype: DTypeLike, placement: Placement) -> None:
        self.config, self.dtype, self.placement = config, jnp.dtype(dtype), placement
        width, dims = config.layer.width, ("vocab", "width")
        self.embed_tokens = nnx.data(Table(width, config.vocab, dtype, dims) if config.own_embedding else None)
        self.lm_head = nnx.data(Linear(width, config.draft_vocab, dtype, dims) if config.own_head else None)
        # Draft id j stands for target id j + d2t[j].
        offsets = Offsets(jax.ShapeDtypeStruct((config.draft_vocab,), jnp.int32), dims=("ids",))
        self.d2t = nnx.data(offsets if config.draft_vocab < config.vocab else None)

    def embed(self, target: Transformer, tokens: Int[Array, "*tokens"]) -> Float[Array, "*tokens width"]:
        if self.embed_tokens is None:
            return embed(target.embed_tokens, tokens, target.placement) * self.config.embedding_scale
        return embed(self.embed_tokens, tokens, self.placement)

    def head(self, target: Transformer, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens draft_vocab"]:
        """A borrowed head is the matrix alone, without any cap that the target puts on its logits."""
        if self.lm_head is None:
            return project(target.head, hidden, target.scope)
        return project(self.lm_head, hidden, self.scope)

    def with_head(self, cut: Callable[[Linear], Linear], target: Transformer) -> Self:
        """With `cut` of each matrix that has a row for each token of the draft vocabulary."""
        return self.replace(lm_head=cut(target.head if self.lm_head is None else self.lm_head))

    def target_ids(self) -> Int[Array, " draft_vocab"]:
        return jnp.arange(self.config.draft_vocab) + (0 if self.d2t is None else self.d2t[...])

    def draft_ids(self, tokens: Int[Array, "*tokens"]) -> Int[Array, "*tokens"]:
        """`draft_vocab` for a token that has none."""
        if self.d2t is None:  # the TPU compiler also aborts on a scatter whose indices are its values
            return tokens
        size = self.config.draft_vocab
        return jnp.full(self.config.vocab, size).at[self.target_ids()].set(jnp.arange(size))[tokens]

    def widen(self, logits: Float[Array, "*tokens draft_vocab"]) -> Float[Array, "*tokens vocab"]:
        """From the draft vocabulary to the target's, where every other token has probability 0."""
        if self.d2t is None:
            return logits
        source = self.draft_ids(jnp.arange(self.config.vocab))
        return jnp.take(logits, source, axis=-1, mode="fill", fill_value=-jnp.inf)

    def empty_cache(self, rows: int, slots: int) -> KVCache:
        return KVCache.empty(self.config.layer, self.config.num_layers, rows, slots, self.dtype, self.placement)

    def views(self, block: Block, cache: KVCache, scratch: Entries | None = None) -> list[View]:
        rotation = self.config.rotary.at(block.positions, self.config.layer.head_dim)
        return [
            View(block, rotation, cache, index, scratch and scratch.of(index), window)
            for index, window in enumerate(self.config.windows or (None,) * self.config.num_layers)
        ]


def soft_capped(logits: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(logits / cap) if cap else logits
