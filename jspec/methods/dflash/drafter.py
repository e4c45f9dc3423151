"""DFlash (2026, arXiv 2602.06036): a whole block of tokens from one pass.

The block is the root followed by mask tokens. It attends in both directions within itself, and to the target's
features, which every layer takes in as keys and values. Only those are cached: the block's own never are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.decoding.confidence import top_probability
from jspec.decoding.context import Context, argmax
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Chunk
from jspec.methods.shared.frontier import Frontier, Guess
from jspec.methods.shared.growth import GrowingDrafter
from jspec.methods.shared.network import DraftNetwork, NetworkConfig, soft_capped
from jspec.models.attention import View
from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache
from jspec.models.linear import Linear
from jspec.models.norm import Norm
from jspec.models.transformer import Layer, Transformer
from jspec.parallel.mesh import Placement


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(NetworkConfig):
    block_size: int
    mask_token: int
    # The slot convention, which the tensors do not reveal. If set, slot s predicts the token after its position, so
    # the root's slot proposes too. Otherwise slot s predicts its own token, and the root's slot is not read.
    predicts_next: bool
    # The layers that have a window, or all, may be causal within the block.
    causal_windows: bool = False
    causal: bool = False
    # z-lab's windows move with the slot, and reach both ways. Those of speculators count the positions before the root.
    moving_windows: bool = False
    input_scale: float = 1.0  # of the embedding's stored rows
    output_scale: float = 1.0
    soft_cap: float = 0.0  # of the scaled logits, if it is not 0

    @property
    def proposals(self) -> int:
        return self.block_size - (not self.predicts_next)


class DFlashNetwork(DraftNetwork):
    config: DFlashConfig

    def __init__(self, config: DFlashConfig, dtype: DTypeLike, placement: Placement) -> None:
        super().__init__(config, dtype, placement)
        self.fc = Linear(len(config.feature_layers) * config.feature_width, config.layer.width, dtype)
        self.hidden_norm = Norm(config.layer, dtype)
        self.layers = nnx.List([self.new_layer() for _ in range(config.num_layers)])
        self.norm = Norm(config.layer, dtype)

    def new_layer(self) -> Layer:
        return Layer(self.config.layer, self.dtype)

    def head(self, target: Transformer, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens draft_vocab"]:
        return soft_capped(super().head(target, hidden) * self.config.output_scale, self.config.soft_cap)

    def inject(self, features: Float[Array, "rows tokens features"], start: Int[Array, " rows"]) -> Entries:
        """Each layer's keys and values for the features. They skip the layer's input norm, and ask no queries."""
        rows, tokens, _ = features.shape
        fused = self.hidden_norm(self.fc(features.reshape(rows * tokens, -1), self.scope), self.scope)
        rotation = self.config.rotary.at(start[:, None] + jnp.arange(tokens), self.config.layer.head_dim)
        return Entries.stack([layer.self_attn.entries(fused, rotation, rows, self.scope) for layer in self.layers])

    def __call__(
        self, target: Transformer, root: Int[Array, " rows"], cache: KVCache
    ) -> Float[Array, "rows proposals width"]:
        """The root's position is the cache's length: the root has no features yet."""
        config, size = self.config, self.config.block_size
        tokens = jnp.full((len(root), size), config.mask_token).at[:, 0].set(root)
        x = self.embed(target, tokens.reshape(-1)) * config.input_scale
        views = self.views(Block.causal(cache.length, size), cache)
        for layer, view, window in zip(self.layers, views, config.windows, strict=True):
            x, *_ = self.placement.layer(partial(layer, view=self._sight(view, window), scope=self.scope))(x)
        return self.norm(x, self.scope).reshape(len(root), size, -1)[:, -config.proposals :]

    def _sight(self, view: View, window: int | None) -> View:
        config, size, positions = self.config, self.config.block_size, view.block.positions
        causal = config.causal or (window is not None and config.causal_windows)
        reach = window if window and config.moving_windows else size
        mask = jnp.tri(size, k=0 if causal else reach - 1, dtype=bool)
        if window and not config.moving_windows:
            positions, window = jnp.broadcast_to(positions[:, :1], positions.shape), window + 1
        return view._replace(block=Block.tree(positions, mask), window=window)


class DFlash(GrowingDrafter):
    """Slots see each other, so a shorter draft still runs the whole block, and drops the end."""

    network: DFlashNetwork

    default_width: ClassVar[int] = 64  # expanding costs no pass, so the search can be exact

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.network.config.feature_layers

    @property
    def depths(self) -> tuple[int, ...]:
        return (self.draft_tokens,)

    def resized(self, **sizing: Any) -> Self:
        most = self.network.config.proposals
        resized = super().resized(**sizing)
        if max(resized.draft_tokens, sizing.get("draft_tokens") or 0) > most:
            raise ValueError(f"draft_tokens={sizing['draft_tokens']} is more than the drafter's block proposes: {most}")
        return resized

    def misreadings(self, target: Transformer) -> Iterator[tuple[str, str, Self]]:
        config = self.network.config
        if config.block_size > 1:
            other = replace(config, predicts_next=not config.predicts_next)
            depth = min(self.draft_tokens, other.proposals)
            change = f"set sample_from_anchor to {str(other.predicts_next).lower()}"
            yield "anchor slot", change, self.replace(network=self.network.replace(config=other), draft_tokens=depth)
        for scale in dict.fromkeys((1.0, target.config.embedding_scale)):
            if scale != config.input_scale:
                network = self.network.replace(config=replace(config, input_scale=scale))
                yield "embedding scale", f"set input_embedding_scale to {scale:g}", self.replace(network=network)

    def start(self, target: Transformer, rows: int, slots: int) -> KVCache:
        return self.network.empty_cache(rows, slots)

    def observe(self, target: Transformer, memory: KVCache, chunk: Chunk) -> KVCache:
        return memory.append(self.network.inject(chunk.features, memory.length), chunk.count)

    def propose(
        self, target: Transformer, memory: KVCache, context: Context, depth: Int[Array, ""]
    ) -> tuple[Draft, KVCache]:
        hidden = self.network(target, context.root, memory)[:, : self.draft_tokens]
        logits = self.network.widen(self.network.head(target, hidden))

        if self.tree_nodes is not None or context.constraints is not None:  # a mask depends on the tokens before
            return self.tree(context, depth, logits), memory

        # Each convention's authors measured acceptance their own way: sampled proposals, or the likeliest ones.
        if self.network.config.predicts_next:
            tokens, logits = context.draw(logits, jnp.arange(self.draft_tokens))
            return Draft.chain(context.root, tokens, logits=logits, confidences=top_probability(logits)), memory
        logits = context.process(logits)
        return Draft.chain(context.root, argmax(logits), confidences=top_probability(logits)), memory

    def tree(self, context: Context, depth: Int[Array, ""], logits: Float[Array, "rows depth vocab"]) -> Draft:
        """All the nodes at one depth share a distribution."""

        def expand(carry: None, frontier: Frontier) -> tuple[Guess, None]:
            return Guess(lax.dynamic_slice_in_dim(logits, frontier.depth, 1, 1)), carry

        return self.grow(context, depth, Guess(logits[:, :1]), expand, None)[0]
