"""K-Forcing (Tang et al., 2026, arXiv 2606.10820): k tokens, sampled jointly, from one pass.

Inverse-CDF sampling makes the next k tokens a function of the context and of k uniform noises. A push-forward model
learns that function, so its tokens are argmaxes and all of their randomness is in the noise. Checking them with the
target's own inverse CDF on the same noise is lossless, as in Parallel Token Prediction (arXiv 2512.21323).
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jspec.decoding.confidence import top_probability
from jspec.decoding.context import Context, argmax
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import CATCH_UP_WIDTH, Chunk, Drafter
from jspec.decoding.sampling import pick
from jspec.decoding.unverified import NoTarget
from jspec.models.block import Block
from jspec.models.cache import with_length
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.linear import Linear, Precise, project
from jspec.models.model_cache import ModelCache, ModelEntries
from jspec.models.norm import Norm
from jspec.models.packing import Packing
from jspec.models.transformer import Transformer
from jspec.models.weights import Module, Scope
from jspec.parallel.mesh import Placement


@dataclass(frozen=True, kw_only=True)
class PushForwardConfig(TransformerConfig):
    k: int
    # "causal": a token for each noise, and one head. "heads": one token for all noises, and a head for each.
    # "sequential": the backbone sees no noise, and a small head samples the tokens one after another.
    architecture: str = "causal"
    # "self-forcing", or a baseline: "inversion", or "marginals", which sees no noise and samples each position apart.
    objective: str = "self-forcing"
    temperature: float = 1.0

    @property
    def further(self) -> int:
        """How many noises have weights of their own, after the first. At k = 1 the architectures are the same."""
        return self.k - 1 if self.architecture == "heads" else 0


def phi(s: Float[ArrayLike, "*values"], width: int) -> Float[Array, "*values width"]:
    half = width // 2
    angles = jnp.asarray(s, jnp.float32)[..., None] * np.float32(2 * np.pi * 10_000 ** (-np.arange(half) / half))
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)


class NoiseEncoder(Module):
    """In float32: neighbouring tokens' noises differ by less than bfloat16 can hold."""

    def __init__(self, layer: LayerConfig, further: int) -> None:
        self.width = width = layer.width
        self.combined_proj = Precise(2 * width, width, bias=True)
        self.further_projs = nnx.List([Precise(width, width) for _ in range(further)])
        self.norm = Norm(replace(layer, norm="layer", norm_eps=1e-5), jnp.float32)
        self.up_proj = Precise(width, 4 * width, bias=True)
        self.down_proj = Precise(4 * width, width, bias=True)

    def __call__(
        self, z: Float[Array, "rows k"], temperature: float, scope: Scope
    ) -> Float[Array, "rows vectors width"]:
        noise = phi(z, self.width)
        own = noise[:, :1] if self.further_projs else noise
        tau = jnp.broadcast_to(phi(temperature, self.width), own.shape)
        a = self.combined_proj(jnp.concatenate([own, tau], -1), scope)
        a += sum(proj(noise[:, j : j + 1], scope) for j, proj in enumerate(self.further_projs, 1))
        return a + self.down_proj(jax.nn.gelu(self.up_proj(self.norm(a, scope), scope), approximate=False), scope)


class SampledWindow(NamedTuple):
    """The tokens that a student makes in one pass."""

    tokens: Int[Array, "rows k"]
    confidences: Float[Array, "rows k"]
    entries: ModelEntries  # of the committed tokens that the pass has read


class WindowModel(Transformer):
    """A backbone that turns the next k noises of the tape into tokens in one pass."""

    config: PushForwardConfig

    def __init__(self, config: PushForwardConfig, dtype: DTypeLike, placement: Placement) -> None:
        if config.unlike or config.side_vocab:
            raise ValueError(
                "K-Forcing is not implemented for a model with unlike layers or with inputs for each layer, "
                "as Qwen3.5 and Gemma 4 have: use another method"
            )
        super().__init__(config, dtype, placement)

    def window(
        self,
        unread: Int[Array, "rows width"],
        count: Int[Array, " rows"],
        cache: ModelCache,
        context: Context,
        k: int,
        vocab: int,
    ) -> SampledWindow:
        """Reads each row's first `count` unread tokens, which end with its root, and writes k ids below `vocab`."""
        raise NotImplementedError


class PushForward(WindowModel):
    """The paper's student, whose backbone reads the noise."""

    def __init__(self, config: PushForwardConfig, dtype: DTypeLike, placement: Placement) -> None:
        super().__init__(config, dtype, placement)
        self.noise_encoder = NoiseEncoder(config.layer, config.further)
        head = config.layer.width, config.vocab, dtype, ("vocab", "width")
        self.further_heads = nnx.List([Linear(*head) for _ in range(config.further)])

    def push(
        self,
        tokens: Int[Array, "rows width"],
        count: Int[Array, " rows"],
        z: Float[Array, "rows k"],
        start: Int[Array, " rows"],
        cache: ModelCache,
    ) -> tuple[Float[Array, "rows vectors width"], ModelEntries]:
        """One causal pass over each row's first `count` tokens, from position `start` on, and then its noise.

        Returns the hidden states of the noise, and the entries of the tokens: those of the noise are never kept.
        """
        seen = 0 * z if self.config.objective == "marginals" else z
        noise = self.noise_encoder(seen, self.config.temperature, self.scope)
        width = tokens.shape[1]
        index, count = jnp.arange(width + noise.shape[1]), count[:, None]
        positions = start[:, None] + jnp.where(index < width, index, index - width + count)
        mask = jnp.tri(len(index), dtype=bool) & ((index < count) | (index >= width))[:, None]
        block = Block.tree(positions, mask | jnp.eye(len(index), dtype=bool))
        out = self(jnp.concatenate([self.embed(tokens), noise], axis=1), block, cache)
        return out.hidden[:, width:], jax.tree.map(lambda x: x[..., :width, :], out.entries)

    def window_logits(self, hidden: Float[Array, "rows vectors width"]) -> Float[Array, "rows k vocab"]:
        """They say how sure it is of each token. Only the marginals baseline's are a distribution to sample from."""
        further = [project(head, hidden, self.scope) for head in self.further_heads]
        return jnp.concatenate([self.logits(hidden), *further], axis=1)

    def choose(self, logits: Float[Array, "*slots vocab"], z: Float[Array, "*slots"]) -> Int[Array, "*slots"]:
        return pick(logits, z) if self.config.objective == "marginals" else argmax(logits)

    def window(
        self, unread: Array, count: Array, cache: ModelCache, context: Context, k: int, vocab: int
    ) -> SampledWindow:
        z = context.tape(jnp.arange(self.config.k if self.config.further else k))
        hidden, entries = self.push(unread, count, z, cache.length, cache)
        logits = self.window_logits(hidden)[:, :k, :vocab]
        z = z[:, :k]
        steered = context.bias is not None or context.constraints is not None
        tokens = context.if_any(
            context.needs.penalties or steered,
            context.sampling.penalised | steered,
            lambda: self._penalised(logits, z, context),
            lambda: self.choose(logits, z),
        )
        return SampledWindow(tokens, top_probability(logits), entries)

    def _penalised(self, logits: Array, z: Array, context: Context) -> Int[Array, "rows k"]:
        """In order, because a penalty counts the earlier tokens of the same pass."""
        only_penalties = context.replace(sampling=context.sampling.replace(temperature=jnp.zeros(len(z))))

        def choose(j: Array, tokens: Array) -> Array:
            lowered = only_penalties.process(logits[:, j, None], tokens[:, None])
            return tokens.at[:, j].set(self.choose(lowered[:, 0], z[:, j]))

        return lax.fori_loop(0, z.shape[1], choose, jnp.full(z.shape, -1))


class KForcing(Drafter):
    """Its memory is the student's cache, which lacks the last round's tokens: they are read with the next noise."""

    network: WindowModel

    @property
    def tape_temperature(self) -> float:
        return self.network.config.temperature

    def resized(self, **sizing: Any) -> Self:
        resized, k = super().resized(**sizing), self.network.config.k
        if resized.draft_tokens > k:
            raise ValueError(f"draft_tokens={resized.draft_tokens} is more than this student was trained for: {k}")
        return resized

    def start(self, target: Transformer, rows: int, slots: int) -> ModelCache:
        return self.network.empty_cache(rows, slots)

    def observe(self, target: Transformer, memory: ModelCache, chunk: Chunk) -> ModelCache:
        return self._read(memory, chunk.tokens, chunk.count) if chunk.prefill else memory

    def propose(
        self, target: Transformer, memory: ModelCache, context: Context, depth: Int[Array, ""]
    ) -> tuple[Draft, ModelCache]:
        k = self.draft_tokens
        width = k if isinstance(target, NoTarget) else k + 1  # the most that a round commits
        memory = with_length(memory, jnp.minimum(memory.length, context.lengths - 1))
        if context.branching and not isinstance(target, NoTarget):
            memory = self._catch_up(memory, context, width)
        elif context.early_stop is not None:  # a scheduler then lets it fall only so far behind
            width = max(width, CATCH_UP_WIDTH)
        count = context.lengths - memory.length
        unread = context.read(memory.length, width)
        window = self.network.window(unread, count, memory, context, k, target.config.vocab)
        draft = Draft.chain(context.root, window.tokens, confidences=window.confidences)
        return draft.replace(origin="taped"), memory.append(window.entries, count)

    def _read(self, memory: ModelCache, tokens: Array, count: Array) -> ModelCache:
        rows, width = tokens.shape
        block = Block.causal(memory.length, width, Packing.regular(rows, width, count))
        out = self.network(tokens, block, memory)
        return memory.append(out.entries, count)

    def _catch_up(self, memory: ModelCache, context: Context, width: int) -> ModelCache:
        """After rounds that it has sat out, reads on until no row has more than `width` tokens left."""

        def read(memory: ModelCache) -> ModelCache:
            count = jnp.minimum(context.lengths - 1 - memory.length, CATCH_UP_WIDTH)
            return self._read(memory, context.read(memory.length, CATCH_UP_WIDTH), count)

        return lax.while_loop(lambda memory: (context.lengths - memory.length > width).any(), read, memory)
