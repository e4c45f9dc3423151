"""DSpark (2026, arXiv 2607.05147): DFlash's block, made sequential by a cheap head, with a confidence for each token.

Proposal k has the logits U_k + W2 u_k. U_k comes from the backbone's h_k, and u_k from the token before, by way of
its low-rank embedding e_k. Only this last small step is serial.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.methods.dflash.drafter import DFlash, DFlashConfig, DFlashNetwork
from jspec.methods.shared.frontier import Frontier, Guess
from jspec.models.cache import KVCache
from jspec.models.linear import Linear, Table, embed, project
from jspec.models.transformer import Transformer
from jspec.models.weights import Module, Scope
from jspec.parallel.mesh import Placement


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    rank: int  # 0: no sequential head
    head: Literal["vanilla", "gated", "rnn"] = "vanilla"
    confidence: Literal["hidden", "hidden+token"] | None = None  # what the confidence head reads


class MarkovHead(Module):
    def __init__(self, config: DSparkConfig, dtype: DTypeLike) -> None:
        rank, width = config.rank, config.layer.width
        self.markov_w1 = Table(rank, config.vocab, dtype, ("vocab", "rank"))
        self.markov_w2 = Linear(rank, config.draft_vocab, dtype, ("vocab", "rank"))
        gated, rnn = config.head == "gated", config.head == "rnn"
        self.gate_proj = nnx.data(Linear(width + rank, rank, dtype, bias=True) if gated else None)
        self.joint_proj = nnx.data(Linear(2 * rank + width, 3 * rank, dtype, bias=True) if rnn else None)

    def __call__(
        self, h: Array, e: Array, state: Array, scope: Scope
    ) -> tuple[Float[Array, "*nodes rank"], Float[Array, "*nodes rank"]]:
        """u_k, and the recurrent state, which only the RNN head uses."""
        if self.gate_proj is not None:
            return jax.nn.sigmoid(self.gate_proj(jnp.concatenate([h, e], axis=-1), scope)) * e, state
        if self.joint_proj is not None:
            joint = self.joint_proj(jnp.concatenate([state, e, h], axis=-1), scope)
            gate, candidate, output = jnp.split(joint, 3, axis=-1)
            keep = jax.nn.sigmoid(gate)
            return jnp.tanh(output), keep * state + (1 - keep) * jnp.tanh(candidate)
        return e, state


class ConfidenceHead(Module):
    def __init__(self, config: DSparkConfig, dtype: DTypeLike) -> None:
        self.with_token = config.confidence == "hidden+token"
        self.proj = Linear(config.layer.width + config.rank * self.with_token, 1, dtype, bias=True)

    def __call__(self, h: Array, e: Array, scope: Scope) -> Float[Array, "*nodes"]:
        """The logit of proposal k being accepted. It sees the token before, never the proposal itself."""
        return self.proj(jnp.concatenate([h, e], axis=-1) if self.with_token else h, scope)[..., 0]


class DSparkNetwork(DFlashNetwork):
    config: DSparkConfig

    def __init__(self, config: DSparkConfig, dtype: DTypeLike, placement: Placement) -> None:
        super().__init__(config, dtype, placement)
        self.markov_head = nnx.data(MarkovHead(config, dtype) if config.rank else None)
        self.confidence_head = nnx.data(ConfidenceHead(config, dtype) if config.confidence else None)

    def with_head(self, cut: Callable[[Linear], Linear], target: Transformer) -> Self:
        markov = self.markov_head and self.markov_head.replace(markov_w2=cut(self.markov_head.markov_w2))
        return super().with_head(cut, target).replace(markov_head=markov)

    def step(
        self, h: Float[Array, "*nodes width"], previous: Int[Array, "*nodes"], state: Float[Array, "*nodes rank"]
    ) -> tuple[Array, Array | None, Array]:
        """One proposal's bias W2 u_k, the logit of its confidence, and the next state."""
        bias, e = jnp.zeros((*previous.shape, 1)), state
        if self.markov_head is not None:
            e = embed(self.markov_head.markov_w1, previous, self.placement)
            u, state = self.markov_head(h, e, state, self.scope)
            bias = project(self.markov_head.markov_w2, u, self.scope)
        return bias, None if self.confidence_head is None else self.confidence_head(h, e, self.scope), state


class DSpark(DFlash):
    network: DSparkNetwork
    temperatures: Float[ArrayLike, " proposals"] | None = None  # calibrate the logits of the confidences

    default_width: ClassVar[int] = 10

    def propose(
        self, target: Transformer, memory: KVCache, context: Context, depth: Int[Array, ""]
    ) -> tuple[Draft, KVCache]:
        network = self.network
        hidden = network(target, context.root, memory)[:, : self.draft_tokens]
        base = network.head(target, hidden)

        def guess(slot: Array | int, previous: Array, state: Array) -> tuple[Guess, Array]:
            h, logits = (lax.dynamic_slice_in_dim(x, slot, 1, 1) for x in (hidden, base))
            bias, confidence, state = network.step(jnp.repeat(h, previous.shape[1], axis=1), previous, state)
            if confidence is not None:
                temperature = 1 if self.temperatures is None else jnp.asarray(self.temperatures)[slot]
                confidence = jax.nn.sigmoid(confidence / temperature)
            return Guess(network.widen(logits + bias), confidence), state

        def expand(states: Array, frontier: Frontier) -> tuple[Guess, Array]:
            return guess(frontier.depth, frontier.tokens, frontier.inherit(states))

        first, state = guess(0, context.root[:, None], jnp.zeros((len(hidden), 1, network.config.rank), jnp.float32))
        return self.grow(context, depth, first, expand, jnp.repeat(state, self.width, axis=1))[0], memory
