"""Gemma 4's assistants: a few narrow layers that ask questions of the target's own cache, and keep none.

Each step takes a token and a state: at first the root and the target's last, and then its own. All steps stand at the
root's position and do not see each other, so a tree needs no mask.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Chunk
from jspec.methods.shared.frontier import Frontier, Guess, only
from jspec.methods.shared.growth import GrowingDrafter, last_or
from jspec.methods.shared.network import DraftNetwork, NetworkConfig, Offsets
from jspec.models.attention import View
from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache
from jspec.models.config import LayerConfig
from jspec.models.linear import Linear, embed
from jspec.models.model_cache import ModelCache
from jspec.models.norm import Norm
from jspec.models.rotary import Rotary
from jspec.models.transformer import Layer, Transformer
from jspec.models.weights import Module, Scope
from jspec.parallel.mesh import Placement

POSITION_OFFSET = "jspec_position_offset"  # a key of config.json

Stream = Float[Array, "rows nodes target_width"]


@dataclass(frozen=True, kw_only=True)
class AssistantConfig(NetworkConfig):
    unlike: tuple[LayerConfig, ...]  # every layer. Each `borrows_from` a layer of the target
    window_rotary: Rotary
    centroids: int  # 0: the whole head is multiplied
    clusters_read: int
    # From the root's position to that of every step: 0 as in transformers, or -1 as in vLLM and SGLang.
    position_offset: int = 0


class Centroids(Module):
    """Splits the vocabulary into clusters of one size, so that only the likeliest need be scored."""

    def __init__(self, config: AssistantConfig, dtype: DTypeLike) -> None:
        self.centroids = Linear(config.layer.width, config.centroids, dtype)
        self.token_ordering = Offsets(jax.ShapeDtypeStruct((config.vocab,), jnp.int32), dims=("ids",))

    @property
    def members(self) -> Int[Array, "clusters size"]:
        return self.token_ordering[...].reshape(self.centroids.outputs, -1)

    def __call__(self, y: Float[Array, "*nodes width"], clusters: int, scope: Scope) -> Int[Array, "*nodes tokens"]:
        return self.members[lax.top_k(self.centroids(y, scope), clusters)[1]].reshape(*y.shape[:-1], -1)


class AssistantNetwork(DraftNetwork):
    config: AssistantConfig

    has_layer_ids: ClassVar[bool] = False

    def __init__(self, config: AssistantConfig, dtype: DTypeLike, placement: Placement) -> None:
        super().__init__(config, dtype, placement)
        self.pre_projection = Linear(2 * config.feature_width, config.layer.width, dtype)
        self.layers = nnx.List([Layer(layer, dtype) for layer in config.unlike])
        self.norm = Norm(config.layer, dtype)
        self.post_projection = Linear(config.layer.width, config.feature_width, dtype)
        self.masked_embedding = nnx.data(Centroids(config, dtype) if config.centroids else None)

    def with_head(self, cut: Callable[[Linear], Linear], target: Transformer) -> Self:
        return super().with_head(cut, target).replace(masked_embedding=None)

    def __call__(
        self,
        target: Transformer,
        tokens: Int[Array, "rows nodes"],
        state: Stream,
        cache: ModelCache,
        root_positions: Int[Array, " rows"],
    ) -> tuple[Float[Array, "rows nodes width"], Stream]:
        """What the head reads, and the next state. `cache` is the target's."""
        config, scope, (rows, nodes) = self.config, self.scope, tokens.shape
        x = self.pre_projection(jnp.concatenate([target.embed(tokens), state], -1).reshape(rows * nodes, -1), scope)
        positions = jnp.repeat(root_positions + config.position_offset, nodes)
        rotation_of = functools.cache(lambda rotary, size: rotary.at(positions, size))
        for layer, own, window in zip(self.layers, config.unlike, config.windows, strict=True):
            assert own.borrows_from is not None
            stack, index = target.config.place_of(own.borrows_from)
            theirs = cache.parts[stack]
            assert isinstance(theirs, KVCache)
            heads = max(1, own.kv_heads // self.placement.size("tensor"))
            block = Block.tree(jnp.repeat(theirs.length[:, None], nodes, 1), jnp.zeros((nodes, nodes), bool))
            nothing = Entries(*[jnp.zeros((rows, heads, nodes, own.head_dim), self.dtype)] * 2)
            rotation = rotation_of(config.window_rotary if window else config.rotary, own.head_dim)
            view = View(block, rotation, theirs, index, nothing, window)
            x, *_ = self.placement.layer(functools.partial(layer, view=view, scope=scope))(x)
        y = self.norm(x, scope).reshape(rows, nodes, -1)
        return y, self.post_projection(y, scope)

    def logits(self, target: Transformer, y: Float[Array, "*nodes width"]) -> Float[Array, "*nodes vocab"]:
        if self.masked_embedding is None or self.lm_head is None:
            return self.widen(self.head(target, y))
        tokens = self.masked_embedding(y, self.config.clusters_read, self.scope)
        scores = (embed(self.lm_head, tokens, self.placement) * y[..., None, :]).sum(-1)
        return only(tokens, scores, self.config.vocab)


class Assistant(GrowingDrafter):
    network: AssistantNetwork
    draft_tokens: int = struct.field(default=4, kw_only=True, pytree_node=False)

    @property
    def resumes(self) -> bool:
        return True

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.network.config.feature_layers

    def misreadings(self, target: Transformer) -> Iterator[tuple[str, str, Self]]:
        offset = 0 if self.network.config.position_offset else -1
        network = self.network.replace(config=replace(self.network.config, position_offset=offset))
        yield "position", f"set {POSITION_OFFSET} to {offset}", self.replace(network=network)

    def start(self, target: Transformer, rows: int, slots: int) -> Stream:
        return jnp.zeros((rows, 1, self.network.config.feature_width), jnp.float32)

    def observe(self, target: Transformer, memory: Stream, chunk: Chunk) -> Stream:
        return last_or(chunk.features, chunk.count, memory)

    def propose(
        self, target: Transformer, memory: Stream, context: Context, depth: Int[Array, ""]
    ) -> tuple[Draft, Stream]:
        def step(tokens: Array, state: Stream) -> tuple[Guess, Stream]:
            y, state = self.network(target, tokens, state, context.target_cache, context.lengths - 1)
            return Guess(self.network.logits(target, y)), state

        def expand(states: Stream, frontier: Frontier) -> tuple[Guess, Stream]:
            return step(frontier.tokens, frontier.inherit(states))

        first, state = step(context.root[:, None], memory)
        return self.grow(context, depth, first, expand, jnp.repeat(state, self.width, axis=1))[0], memory
