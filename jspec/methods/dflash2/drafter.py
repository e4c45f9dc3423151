"""DFlash 2 (z-lab, 2026): DFlash with short convolutions along the block, and a selector that makes it sequential.

The backbone names a few candidates for each slot. The selector scores them against the token before, from left to
right, and no other token can be proposed.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.methods.dflash.drafter import DFlash, DFlashConfig, DFlashNetwork
from jspec.methods.shared.frontier import Frontier, Guess, only
from jspec.models.attention import View
from jspec.models.cache import Entries, KVCache
from jspec.models.linear import Linear, Table, embed
from jspec.models.transformer import Layer, Transformer
from jspec.models.weights import Module, Scope, weight
from jspec.parallel.mesh import Placement
from pallas_kernels.likeliest import top_k

Kernels = Float[Array, "rows slots taps width"]


@dataclass(frozen=True, kw_only=True)
class DFlash2Config(DFlashConfig):
    taps: int
    group_size: int  # channels that share the part of a kernel that depends on the input
    rank: int
    candidates: int


class Convolution(Module):
    """The kernels of two causal, depthwise convolutions: one of a sublayer's input, and one of its output."""

    def __init__(self, config: DFlash2Config, dtype: DTypeLike) -> None:
        width, self.group_size = config.layer.width, config.group_size
        self.base_kernel = weight((2, config.taps, width), ("sides", "taps", "width"), dtype)
        self.kernel_projection = Linear(width, 2 * config.taps * width // config.group_size, dtype)

    def __call__(self, u: Float[Array, "tokens width"], rows: int, scope: Scope) -> tuple[Kernels, Kernels]:
        """Both come from the input, before it is convolved."""
        base = self.base_kernel[...]
        delta = self.kernel_projection(u, scope).reshape(rows, len(u) // rows, *base.shape[:2], -1)
        kernels = base + jnp.repeat(delta, self.group_size, axis=-1)
        return kernels[:, :, 0], kernels[:, :, 1]


def convolve(x: Float[Array, "tokens width"], kernels: Kernels) -> Float[Array, "tokens width"]:
    """Tap k reads k slots back, and finds zero before its own block."""
    rows, slots, taps, width = kernels.shape
    padded = jnp.pad(x.reshape(rows, slots, width), ((0, 0), (taps - 1, 0), (0, 0)))
    terms = [kernels[:, :, k] * padded[:, taps - 1 - k :][:, :slots] for k in range(taps)]
    return sum(terms[1:], terms[0]).reshape(x.shape)


class ConvolvedLayer(Layer):
    def __init__(self, config: DFlash2Config, dtype: DTypeLike) -> None:
        super().__init__(config.layer, dtype)
        self.attention_conv, self.mlp_conv = Convolution(config, dtype), Convolution(config, dtype)

    def __call__(
        self, x: Float[Array, "tokens width"], view: View, scope: Scope, side: Array | None = None
    ) -> tuple[Array, Entries, None]:
        assert self.input_layernorm is not None
        rows, u = len(view.block.positions), self.input_layernorm(x, scope)
        before, after = self.attention_conv(u, rows, scope)
        attended, entries = self.self_attn(convolve(u, before), view, scope)
        x = x + convolve(attended, after)

        u = self.post_attention_layernorm(x, scope)
        before, after = self.mlp_conv(u, rows, scope)
        return x + convolve(self.mlp(convolve(u, before), scope), after), entries, None  # type: ignore[arg-type]


class Selector(Module):
    """Adds sum_r predecessor[a, r] (projection h)[r] successor[b, r] to the logit of candidate b after token a."""

    def __init__(self, config: DFlash2Config, dtype: DTypeLike) -> None:
        self.predecessor_codebook = Table(config.rank, config.vocab, dtype, ("vocab", "rank"))
        self.successor_codebook = Table(config.rank, config.vocab, dtype, ("vocab", "rank"))
        self.hidden_projection = Linear(config.layer.width, config.rank, dtype)

    def keys(
        self, hidden: Float[Array, "*slots width"], candidates: Int[Array, "*slots k"], scope: Scope
    ) -> Float[Array, "*slots k rank"]:
        """All that does not depend on the token before."""
        successors = embed(self.successor_codebook, candidates, scope.placement)
        return self.hidden_projection(hidden, scope)[..., None, :] * successors

    def __call__(
        self, keys: Float[Array, "*slots k rank"], previous: Int[Array, "*slots"], scope: Scope
    ) -> Float[Array, "*slots k"]:
        return (embed(self.predecessor_codebook, previous, scope.placement)[..., None, :] * keys).sum(-1)


class DFlash2Network(DFlashNetwork):
    config: DFlash2Config

    def __init__(self, config: DFlash2Config, dtype: DTypeLike, placement: Placement) -> None:
        super().__init__(config, dtype, placement)
        self.candidate_selector = Selector(config, dtype)

    def new_layer(self) -> Layer:
        return ConvolvedLayer(self.config, self.dtype)

    def shortlist(self, logits: Float[Array, "*slots draft_vocab"]) -> tuple[Array, Int[Array, "*slots k"]]:
        """The candidates' logits, and their ids in the draft vocabulary."""
        return top_k(logits, min(self.config.candidates, self.config.draft_vocab))


class DFlash2(DFlash):
    network: DFlash2Network

    default_width: ClassVar[int] = 10

    def propose(
        self, target: Transformer, memory: KVCache, context: Context, depth: Int[Array, ""]
    ) -> tuple[Draft, KVCache]:
        network, selector = self.network, self.network.candidate_selector
        hidden = network(target, context.root, memory)[:, : self.draft_tokens]
        logits, ids = network.shortlist(network.head(target, hidden))
        candidates = network.target_ids()[ids]
        by_slot = candidates, logits, selector.keys(hidden, candidates, network.scope)

        def guess(slot: Array | int, previous: Int[Array, "rows nodes"]) -> Guess:
            tokens, logits, keys = (lax.dynamic_slice_in_dim(x, slot, 1, 1) for x in by_slot)
            return Guess(only(tokens, logits + selector(keys, previous, network.scope), network.config.vocab))

        def expand(carry: None, frontier: Frontier) -> tuple[Guess, None]:
            return guess(frontier.depth, frontier.tokens), carry

        return self.grow(context, depth, guess(0, context.root[:, None]), expand, None)[0], memory
