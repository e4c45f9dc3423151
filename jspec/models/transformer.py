"""The decoder-only transformer."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.attention import View, in_order
from jspec.models.block import Block
from jspec.models.cache import KVCache
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.layer import Layer as Layer
from jspec.models.layer import SideInputs
from jspec.models.layers import Norm
from jspec.models.linear import Linear, Table, embed, project
from jspec.models.packing import pack
from jspec.models.periods import Turn, scan_layers
from jspec.models.rotary import Rotation
from jspec.models.stages import Stage, through_stages
from jspec.models.states import States
from jspec.models.unlike import Cache, Caches, parts_of
from jspec.models.weights import Network, Scope, stack
from jspec.parallel.mesh import Placement
from jspec.parallel.ring import stripe, unstripe
from jspec.parallel.tensor import all_tokens, own_tokens
from pallas_kernels.backend import REFERENCE

NO_WINDOW = 1 << 30


class Pass(NamedTuple):
    hidden: Float[Array, "rows tokens width"]  # after the final norm: what the head reads
    features: Float[Array, "rows tokens features"]
    routes: Int[Array, "rows tokens layers k"]  # each token's experts
    entries: Any  # what the cache's `append` takes


class Transformer(Network):
    """`layers` is one `Layer` whose weights are stacked, or a list of one for each kind if layers are unlike.

    Each stage of a pipeline holds a run of every stack.
    """

    config: TransformerConfig

    def __init__(self, config: TransformerConfig, dtype: DTypeLike, placement: Placement) -> None:
        self.config, self.dtype, self.placement = config, jnp.dtype(dtype), placement
        width = config.layer.width
        vocabulary = (width, config.vocab, dtype, ("vocab", "width"))
        self.embed_tokens = Linear(*vocabulary) if config.tied else Table(*vocabulary)
        self.embed_positions = nnx.data(None if config.rotary else Table(width, config.max_positions, dtype))
        self.side_inputs = nnx.data(SideInputs(config, dtype) if config.side_vocab else None)
        stacks = [stack(Layer(kind, dtype), numbers) for kind, numbers in config.stacks.items()]
        self.layers: Any = nnx.List(stacks) if config.unlike else stacks[0]
        self.norm = Norm(config.layer, dtype)
        self.lm_head = nnx.data(None if config.tied else Linear(*vocabulary))

    def __call__(
        self,
        tokens: Int[Array, "rows tokens"] | Float[Array, "rows tokens width"],
        block: Block,
        cache: Cache | None = None,
        *,
        scratch: Any = None,
        feature_layers: tuple[int, ...] = (),
    ) -> Pass:
        """Runs a block of tokens after the cached prefix, which it leaves as it is. Without a cache it has a gradient.

        Vectors may stand in for the tokens' embeddings. Feature l is the stream that enters layer l, and feature
        `num_layers` is `hidden`, as in `hidden_states` of Hugging Face. Feature -1 is the stream that enters the final
        norm. Logits are a separate step, so that they are computed only where they are needed.
        """
        x = tokens if tokens.ndim == 3 else self.embed(self._own(tokens, block))
        placement, num_layers, side = self.placement, self.config.num_layers, None
        if cache is None:
            cache, placement = self.empty_cache(len(x), 0), dataclasses.replace(placement, backend=REFERENCE)
        if self.side_inputs is not None:
            side = self.side_inputs(self._own(tokens, block), x, Scope(placement))
        if self.embed_positions is not None:
            x += self.embed_positions.lookup(self._positions(block))

        wanted = sorted({*feature_layers, num_layers} - {-1})
        run = partial(self._run_stage, side=side, wanted=wanted, placement=placement)
        pipelined = placement.size("pipeline") > 1
        out = through_stages(run, x, block, cache, placement) if pipelined else run(x, block, cache, scratch)
        streams, routes = out.streams, out.routes
        if block.is_striped(placement):
            streams, routes = unstripe(streams, 1, placement), unstripe(routes, 1, placement)

        hidden = self.norm(streams[:, :, -1], Scope(placement))
        by_layer = {layer: streams[:, :, index] for index, layer in enumerate(wanted)}
        by_layer |= {-1: streams[:, :, -1], num_layers: hidden}
        features = [by_layer[layer] for layer in feature_layers]
        return Pass(hidden, jnp.concatenate([hidden[..., :0], *features], axis=-1), routes, out.entries)

    def _run_stage(
        self,
        x: Float[Array, "rows tokens width"],
        block: Block,
        cache: Cache,
        scratch: Any,
        *,
        side: Float[Array, "rows*tokens layers side"] | None,
        wanted: list[int],
        placement: Placement,
    ) -> Stage:
        """This device's layers. Without a pipeline, that is all of them."""
        (rows, tokens, width), config, stacks = x.shape, self.config, self.stacks
        devices, count = placement.size("tensor"), self.layers_here
        split_tokens = block.prefill and devices > 1 and rows * tokens % devices == 0
        placement = dataclasses.replace(placement, split_tokens=split_tokens)
        before, live, range_of = placement.index("pipeline") * count, block.live(placement), self._ranges(block)
        # Indexing the whole stack would give each layer a gradient of the whole stack's size.
        sliced = placement.backend.name == "reference"

        def keep(kept: Array, x: Array, stream: ArrayLike) -> Array:
            return jnp.where((jnp.array(wanted[:-1], jnp.int32) == stream)[:, None], x[:, None], kept)

        def one_layer(carry: tuple[Array, Array], turn: Turn) -> Any:
            (x, kept), (own, own_scratch), layer = carry, turn.inputs, stacks[turn.stack]
            window, rotation = range_of(before + turn.layer, layer.config.head_dim)
            if (lender := layer.config.borrows_from) is None:
                view = View(block, rotation, parts_of(cache)[turn.stack], turn.place, own_scratch, window)
            else:
                theirs, index = config.place_of(lender)
                view = View(block, rotation, parts_of(cache)[theirs], index, turn.earlier[theirs][0].of(index), window)
            layer, scope = (own, Scope(placement)) if sliced else (layer, Scope(placement, turn.place, live))
            own_side = None if side is None else own_tokens(side[:, turn.layer], placement)
            x, entries, chosen = layer(x, view, scope, own_side)
            routes = jnp.zeros((rows * tokens, 0), jnp.int32) if chosen is None else chosen
            return (x, keep(kept, x, before + turn.layer + 1)), (entries, routes)

        x = own_tokens(x.reshape(-1, width), placement)
        kept = keep(jnp.zeros((len(x), len(wanted) - 1, width)), x, jnp.where(before == 0, 0, -1))
        order = [config.place_of(layer)[0] for layer in range(count)]
        inputs = [(x if sliced else None, scratch and parts_of(scratch)[i]) for i, x in enumerate(stacks)]
        (x, kept), outputs = scan_layers(one_layer, (x, kept), order, inputs, placement)
        entries, by_stack = zip(*outputs, strict=True)
        if any(kind.borrows_from is not None for kind in config.stacks):
            x, entries = in_order(x, entries, placement)
        routes = jnp.concatenate(by_stack)[np.argsort(order, stable=True).argsort()] if config.unlike else by_stack[0]
        last = jnp.where(before + count == config.num_layers, x, 0)
        output, streams = all_tokens(x, placement), jnp.concatenate([kept, last[:, None]], axis=1)
        flat = output, all_tokens(streams, placement), routes.swapaxes(0, 1)
        by_row = (y.reshape(rows, tokens, *y.shape[1:]) for y in flat)
        return Stage._make([*by_row, entries if config.unlike else entries[0]])

    def _ranges(self, block: Block) -> Callable[[ArrayLike, int], tuple[ArrayLike | None, Rotation | None]]:
        """A layer's window and rotation, which it looks up, so that they do not make layers unlike."""
        config, positions = self.config, self._positions(block)
        sizes = [layer.head_dim for layer in config.layers]
        rotaries = [
            config.window_rotary if window and config.window_rotary else config.rotary for window in config.windows
        ]
        kinds = [(x.still() if x and i in config.unrotated else x, sizes[i]) for i, x in enumerate(rotaries)]
        rotations = {(x, size): x.at(positions, size) if x else None for x, size in dict.fromkeys(kinds)}

        def of_layer(layer: ArrayLike, head_dim: int) -> tuple[ArrayLike | None, Rotation | None]:
            windows = {window for window, size in zip(config.windows, sizes, strict=True) if size == head_dim}
            window = windows.pop() if len(windows) == 1 else jnp.array([x or NO_WINDOW for x in config.windows])[layer]
            first, *others = [kind for kind in rotations if kind[1] == head_dim]
            rotation = rotations[first]
            for other in others:
                its = jnp.array([kind == other for kind in kinds])[layer]
                rotation = jax.tree.map(partial(jnp.where, its), rotations[other], rotation)
            return window, rotation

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
        logits, cap = project(self.head, hidden, Scope(self.placement, count=count)), self.config.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    @property
    def stacks(self) -> list[Layer]:
        return list(self.layers) if self.config.unlike else [self.layers]

    @property
    def head(self) -> Linear:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    @property
    def layers_here(self) -> int:
        return self.config.num_layers // self.placement.size("pipeline")

    def empty_cache(self, rows: int, slots: int) -> Any:
        def part(kind: LayerConfig, layers: int) -> KVCache | States | None:
            if kind.recurrence:
                return States.empty(kind.recurrence, layers, rows, self.placement)
            return KVCache.empty(kind, layers, rows, slots, self.dtype, self.placement) if kind.has_entries else None

        stages = self.placement.size("pipeline")
        parts = tuple(part(kind, len(numbers) // stages) for kind, numbers in self.config.stacks.items())
        return Caches(parts) if self.config.unlike else parts[0]
