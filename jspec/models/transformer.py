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

from jspec.models.attention import View, in_order
from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache
from jspec.models.config import TransformerConfig
from jspec.models.layer import Layer as Layer
from jspec.models.layer import SideInputs
from jspec.models.linear import Linear, Table, embed, project
from jspec.models.micro_batches import StageOutput, TokenResults, through_stages
from jspec.models.model_cache import ModelCache, ModelEntries
from jspec.models.norm import Norm
from jspec.models.periods import LayerStep, in_layer_order, scan_layers
from jspec.models.recurrent import RecurrentState, Updates
from jspec.models.rotary import Rotation
from jspec.models.weights import Network, Scope, stack
from jspec.parallel.mesh import Placement
from jspec.parallel.tensor import all_tokens, own_tokens
from pallas_kernels.backend import REFERENCE

NO_WINDOW = 1 << 30


class Pass(NamedTuple):
    """The results for each token, in the shape in which the tokens were given."""

    hidden: Float[Array, "*tokens width"]  # after the final norm: what the head reads
    features: Float[Array, "*tokens features"]
    routes: Int[Array, "*tokens layers k"]  # each token's experts
    entries: ModelEntries  # what the cache's `append` takes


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
        tokens: Int[Array, "*tokens"] | Float[Array, "*tokens width"],
        block: Block,
        cache: ModelCache | None = None,
        *,
        scratch: ModelEntries | None = None,
        feature_layers: tuple[int, ...] = (),
    ) -> Pass:
        """Runs a list of tokens after the cached prefix, which it leaves as it is. Without a cache it has a gradient.

        The tokens may have any shape, and are read in order: the block says which row each belongs to. Vectors may
        stand in for their embeddings. Feature l is the stream that enters layer l, and feature `num_layers` is
        `hidden`, as in `hidden_states` of Hugging Face. Feature -1 is the stream that enters the final norm. Logits are
        a separate step, so that they are computed only where they are needed.
        """
        placement = self.placement
        if cache is None:
            cache = self.empty_cache(block.packing.rows, 0)
            placement = dataclasses.replace(placement, backend=REFERENCE)

        are_vectors = jnp.issubdtype(tokens.dtype, jnp.floating)
        shape = tokens.shape[:-1] if are_vectors else tokens.shape
        tokens = block.share_here(lax.collapse(tokens, 0, len(shape)), placement)
        x = tokens if are_vectors else self.embed(tokens)
        side = None
        if self.side_inputs is not None:
            side = self.side_inputs(tokens, x, Scope(placement))
        if self.embed_positions is not None:
            x += self.embed_positions.lookup(self._positions(block))

        wanted = self._wanted(feature_layers)
        run = partial(self._run_stage, side=side, wanted=wanted, placement=placement)
        if placement.size("pipeline") > 1:
            results, entries = through_stages(run, x, block, cache, placement)
        else:
            results, entries = run(x, block, cache, scratch)
        streams = block.join_shares(results.streams, placement)
        routes = block.join_shares(results.routes, placement)
        hidden, features = self.outputs(streams, feature_layers, placement)

        def as_given(flat: Array) -> Array:
            return flat.reshape(*shape, *flat.shape[1:])

        return Pass(as_given(hidden), as_given(features), as_given(routes), entries)

    def stage(
        self,
        tokens: Int[Array, " places"],
        received: Float[Array, "places width"],
        block: Block,
        cache: ModelCache,
        feature_layers: tuple[int, ...],
    ) -> StageOutput:
        """This stage's part of a pass. The first begins with the tokens, and the others with what they received."""
        x = self.embed(tokens)
        if self.embed_positions is not None:
            x += self.embed_positions.lookup(self._positions(block))
        x = jnp.where(self.placement.index("pipeline") == 0, x, received)
        wanted = self._wanted(feature_layers)
        return self._run_stage(x, block, cache, None, side=None, wanted=wanted, placement=self.placement)

    def outputs(
        self, streams: Float[Array, "places wanted width"], feature_layers: tuple[int, ...], placement: Placement
    ) -> tuple[Float[Array, "places width"], Float[Array, "places features"]]:
        """Returns `hidden` and `features` of a pass, from the streams of all stages."""
        last_stream = streams[:, -1]
        hidden = self.norm(last_stream, Scope(placement))
        by_layer = {layer: streams[:, index] for index, layer in enumerate(self._wanted(feature_layers)[:-1])}
        by_layer |= {-1: last_stream, self.config.num_layers: hidden}
        return hidden, jnp.concatenate([hidden[:, :0], *(by_layer[layer] for layer in feature_layers)], axis=-1)

    def _wanted(self, feature_layers: tuple[int, ...]) -> list[int]:
        """The streams that a pass keeps."""
        return sorted({*feature_layers, self.config.num_layers} - {-1})

    def _run_stage(
        self,
        x: Float[Array, "places width"],
        block: Block,
        cache: ModelCache,
        scratch: ModelEntries | None,
        *,
        side: Float[Array, "places layers side"] | None,
        wanted: list[int],
        placement: Placement,
    ) -> StageOutput:
        """Runs this device's layers. Without a pipeline, that is all of them."""
        config = self.config
        stacks = self.stacks
        places, width = x.shape
        devices = placement.size("tensor")
        split_tokens = block.prefill and devices > 1 and places % devices == 0
        placement = dataclasses.replace(placement, split_tokens=split_tokens)
        first_layer = placement.index("pipeline") * self.layers_here
        live = block.live(placement)
        range_of = self._ranges(block)
        # Indexing the whole stack would give each layer a gradient of the whole stack's size.
        sliced = placement.backend.name == "reference"

        def keep(kept: Array, x: Array, stream: ArrayLike) -> Array:
            return jnp.where((jnp.array(wanted[:-1], jnp.int32) == stream)[:, None], x[:, None], kept)

        def view_of(step: LayerStep, layer_scratch: Entries | Updates | None) -> View:
            kind = stacks[step.stack].config
            window, rotation = range_of(first_layer + step.layer, kind.head_dim)
            if kind.borrows_from is None:
                return View(block, rotation, cache.parts[step.stack], step.place, layer_scratch, window)
            lender_stack, lender_place = config.place_of(kind.borrows_from)
            lender_entries, _ = step.earlier[lender_stack]
            lent = lender_entries.of(lender_place)
            return View(block, rotation, cache.parts[lender_stack], lender_place, lent, window)

        def one_layer(carry: tuple[Array, Array], step: LayerStep) -> tuple[tuple[Array, Array], tuple]:
            x, kept = carry
            sliced_layer, layer_scratch = step.inputs
            view = view_of(step, layer_scratch)
            layer_side = None if side is None else own_tokens(side[:, step.layer], placement)
            if sliced:
                x, entries, routes = sliced_layer(x, view, Scope(placement), layer_side)
            else:
                x, entries, routes = stacks[step.stack](x, view, Scope(placement, step.place, live), layer_side)
            if routes is None:
                routes = jnp.zeros((places, 0), jnp.int32)
            return (x, keep(kept, x, first_layer + step.layer + 1)), (entries, routes)

        x = own_tokens(x, placement)
        kept = keep(jnp.zeros((len(x), len(wanted) - 1, width)), x, jnp.where(first_layer == 0, 0, -1))
        order = [config.place_of(layer)[0] for layer in range(self.layers_here)]
        unused = (None,) * len(stacks)
        inputs = list(zip(stacks if sliced else unused, scratch or unused, strict=True))
        (x, kept), outputs = scan_layers(one_layer, (x, kept), order, inputs, placement)
        entries, routes_by_stack = zip(*outputs, strict=True)
        if any(kind.borrows_from is not None for kind in config.stacks):
            x, entries = in_order(x, entries, placement)

        last_stream = jnp.where(first_layer + self.layers_here == config.num_layers, x, 0)
        streams = jnp.concatenate([kept, last_stream[:, None]], axis=1)
        routes = in_layer_order(routes_by_stack, order).swapaxes(0, 1)
        return TokenResults(all_tokens(x, placement), all_tokens(streams, placement), routes), entries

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

    def _positions(self, block: Block) -> Int[Array, " places"]:
        return block.share_here(block.packing.flatten(block.positions), self.placement)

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

    def empty_cache(self, rows: int, slots: int) -> ModelCache:
        parts: list[KVCache | RecurrentState | None] = []
        for kind, numbers in self.config.stacks.items():
            layers = len(numbers) // self.placement.size("pipeline")
            if kind.recurrence:
                parts.append(RecurrentState.empty(kind.recurrence, layers, rows, self.placement))
            elif kind.has_entries:
                parts.append(KVCache.empty(kind, layers, rows, slots, self.dtype, self.placement))
            else:
                parts.append(None)
        return ModelCache(tuple(parts))
