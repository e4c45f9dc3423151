"""The decoder-only transformer."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.attention import Attention, View
from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.experts import Experts
from jspec.models.layers import MLP, Norm
from jspec.models.linear import Linear, Table, embed, project
from jspec.models.packing import pack
from jspec.models.rotary import Rotation
from jspec.models.stages import Stage, through_stages
from jspec.models.weights import Module, Network, Scope, stack
from jspec.parallel.mesh import Placement
from jspec.parallel.ring import stripe, unstripe
from jspec.parallel.tensor import all_tokens, own_tokens
from pallas_kernels.backend import REFERENCE

NO_WINDOW = 1 << 30
GPU_LAYERS_IN_A_TURN = 4  # which share the small kernels that a turn launches. More take long to compile


class Layer(Module):
    def __init__(self, config: LayerConfig, dtype: DTypeLike, *, input_norm: bool = True) -> None:
        self.input_layernorm = nnx.data(Norm(config, dtype) if input_norm else None)
        self.self_attn = Attention(config, dtype)
        self.attention_output_norm = nnx.data(Norm(config, dtype) if config.output_norms else None)
        self.post_attention_layernorm = Norm(config, dtype)
        self.mlp = Experts(config, dtype) if config.experts else MLP(config, dtype)
        self.mlp_output_norm = nnx.data(Norm(config, dtype) if config.output_norms else None)

    def __call__(
        self, x: Float[Array, "tokens width"], view: View, scope: Scope
    ) -> tuple[Float[Array, "tokens width"], Entries, Int[Array, "tokens k"] | None]:
        """The stream, the block's entries, and each token's experts if there are any."""

        def normed(norm: Norm | None, x: Array) -> Array:
            return x if norm is None else norm(x, scope)

        attended, entries = self.self_attn(normed(self.input_layernorm, x), view, scope)
        x = x + normed(self.attention_output_norm, attended)
        y = self.post_attention_layernorm(x, scope)
        y, routes = self.mlp(y, scope) if isinstance(self.mlp, Experts) else (self.mlp(y, scope), None)
        return x + normed(self.mlp_output_norm, y), entries, routes


class Pass(NamedTuple):
    hidden: Float[Array, "rows tokens width"]  # after the final norm: what the head reads
    features: Float[Array, "rows tokens features"]
    routes: Int[Array, "rows tokens layers k"]  # each token's experts
    entries: Entries


class Transformer(Network):
    """`layers` is one `Layer` whose weights are stacked. Each stage of a pipeline holds a run of them."""

    config: TransformerConfig

    def __init__(self, config: TransformerConfig, dtype: DTypeLike, placement: Placement) -> None:
        self.config, self.dtype, self.placement = config, jnp.dtype(dtype), placement
        width = config.layer.width
        vocabulary = (width, config.vocab, dtype, ("vocab", "width"))
        self.embed_tokens = Linear(*vocabulary) if config.tied else Table(*vocabulary)
        self.embed_positions = nnx.data(None if config.rotary else Table(width, config.max_positions, dtype))
        self.layers = stack(Layer(config.layer, dtype), config.num_layers)
        self.norm = Norm(config.layer, dtype)
        self.lm_head = nnx.data(None if config.tied else Linear(*vocabulary))

    def __call__(
        self,
        tokens: Int[Array, "rows tokens"] | Float[Array, "rows tokens width"],
        block: Block,
        cache: KVCache | None = None,
        *,
        scratch: Entries | None = None,
        feature_layers: tuple[int, ...] = (),
    ) -> Pass:
        """Runs a block of tokens after the cached prefix, which it leaves as it is. Without a cache it has a gradient.

        Vectors may stand in for the tokens' embeddings. Feature l is the stream that enters layer l, and feature
        `num_layers` is `hidden`, as in `hidden_states` of Hugging Face. Logits are a separate step, so that they are
        computed only where they are needed.
        """
        x = tokens if tokens.ndim == 3 else self.embed(self._own(tokens, block))
        placement, num_layers = self.placement, self.config.num_layers
        if cache is None:
            cache, placement = self.empty_cache(len(x), 0), dataclasses.replace(placement, backend=REFERENCE)
        if self.embed_positions is not None:
            x += self.embed_positions.lookup(self._positions(block))

        wanted = sorted({*feature_layers, num_layers})
        run = partial(self._run_stage, wanted=wanted, placement=placement)
        pipelined = placement.size("pipeline") > 1
        out = through_stages(run, x, block, cache, placement) if pipelined else run(x, block, cache, scratch)
        streams, routes = out.streams, out.routes
        if block.is_striped(placement):
            streams, routes = unstripe(streams, 1, placement), unstripe(routes, 1, placement)

        hidden = self.norm(streams[:, :, -1], Scope(placement))
        features = [hidden if layer == num_layers else streams[:, :, wanted.index(layer)] for layer in feature_layers]
        return Pass(hidden, jnp.concatenate([hidden[..., :0], *features], axis=-1), routes, out.entries)

    def _run_stage(
        self,
        x: Float[Array, "rows tokens width"],
        block: Block,
        cache: KVCache,
        scratch: Entries | None,
        *,
        wanted: list[int],
        placement: Placement,
    ) -> Stage:
        """This device's layers. Without a pipeline, that is all of them."""
        rows, tokens, width = x.shape
        devices, count = placement.size("tensor"), self.layers_here
        split_tokens = block.prefill and devices > 1 and rows * tokens % devices == 0
        placement = dataclasses.replace(placement, split_tokens=split_tokens)
        before, live, range_of = placement.index("pipeline") * count, block.live(placement), self._ranges(block)
        # Indexing the whole stack would give each layer a gradient of the whole stack's size.
        sliced = self.layers if placement.backend.name == "reference" else None

        def keep(kept: Array, x: Array, stream: ArrayLike) -> Array:
            return jnp.where((jnp.array(wanted[:-1], jnp.int32) == stream)[:, None], x[:, None], kept)

        def one_layer(carry: tuple[Array, Array], own: tuple[Array, Layer | None, Entries | None]) -> Any:
            (x, kept), (index, layer, own_scratch) = carry, own
            window, rotation = range_of(before + index)
            view = View(block, rotation, cache, index, own_scratch, window)
            if layer is None:
                x, entries, chosen = self.layers(x, view, Scope(placement, index, live))
            else:
                x, entries, chosen = layer(x, view, Scope(placement))
            routes = jnp.zeros((rows * tokens, 0), jnp.int32) if chosen is None else chosen
            return (x, keep(kept, x, before + index + 1)), (entries, routes)

        x = own_tokens(x.reshape(-1, width), placement)
        kept = keep(jnp.zeros((len(x), len(wanted) - 1, width)), x, jnp.where(before == 0, 0, -1))
        each = jnp.arange(count), sliced, scratch
        unroll = GPU_LAYERS_IN_A_TURN if placement.device.platform == "gpu" else 1
        (x, kept), (entries, routes) = lax.scan(placement.layer(one_layer), (x, kept), each, unroll=unroll)
        last = jnp.where(before + count == self.config.num_layers, x, 0)
        output, streams = all_tokens(x, placement), jnp.concatenate([kept, last[:, None]], axis=1)
        flat = output, all_tokens(streams, placement), routes.swapaxes(0, 1)
        return Stage._make([*(y.reshape(rows, tokens, *y.shape[1:]) for y in flat), entries])

    def _ranges(self, block: Block) -> Callable[[ArrayLike], tuple[ArrayLike | None, Rotation | None]]:
        """A layer's window and rotation. Layers differ in nothing else, so unlike ones share a trace too."""
        config, positions = self.config, self._positions(block)
        full = config.rotary.at(positions, config.layer.head_dim) if config.rotary else None
        windowed = config.window_rotary.at(positions, config.layer.head_dim) if config.window_rotary else full

        def of_layer(layer: ArrayLike) -> tuple[ArrayLike | None, Rotation | None]:
            if len(set(config.windows)) == 1:
                return config.windows[0], full if config.windows[0] is None else windowed
            window = jnp.array([size or NO_WINDOW for size in config.windows])[layer]
            return window, jax.tree.map(partial(jnp.where, window == NO_WINDOW), full, windowed)

        return of_layer

    def _positions(self, block: Block) -> Array:
        return pack(self._own(block.positions, block), block.packing)

    def _own(self, x: Int[Array, "rows tokens"], block: Block) -> Array:
        placement = self.placement
        return stripe(x, 1, placement.index("context"), placement) if block.is_striped(placement) else x

    def embed(self, tokens: Int[Array, "*tokens"]) -> Float[Array, "*tokens width"]:
        return embed(self.embed_tokens, tokens, self.placement) * self.config.embedding_scale

    def logits(
        self, hidden: Float[Array, "*tokens width"], count: ArrayLike | None = None
    ) -> Float[Array, "*tokens vocab"]:
        return project(self.head, hidden, Scope(self.placement, count=count))

    @property
    def head(self) -> Linear:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    @property
    def layers_here(self) -> int:
        return self.config.num_layers // self.placement.size("pipeline")

    def empty_cache(self, rows: int, slots: int) -> KVCache:
        return KVCache.empty(self.config.layer, self.layers_here, rows, slots, self.dtype, self.placement)
