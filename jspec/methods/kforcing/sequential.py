"""A student that departs from the paper: one pass of the backbone, then a small recurrent head, as in DSpark.

The paper's student must work out inside its layers which token each earlier slot chose. Here a slot is told. Its
logits imitate the model's distribution, and its token is their inverse CDF on the slot's noise, as in the check.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context, argmax
from jspec.decoding.sampling import log_probability, pick
from jspec.methods.kforcing.drafter import PushForwardConfig, SampledWindow, WindowModel
from jspec.methods.shared.anchors import Anchors, Batch, Sums
from jspec.methods.shared.vocabulary import chunked
from jspec.models.block import Block
from jspec.models.config import LayerConfig
from jspec.models.linear import Linear
from jspec.models.mlp import MLP
from jspec.models.model_cache import ModelCache
from jspec.models.norm import Norm
from jspec.models.packing import Packing
from jspec.models.transformer import Transformer
from jspec.models.weights import Module, Scope
from jspec.parallel.mesh import Placement

Hidden = Float[Array, "rows width"]


class RecurrentHead(Module):
    """One step from a slot to the next. It has about the weights of one layer, and attends to nothing."""

    def __init__(self, backbone: LayerConfig, dtype: DTypeLike) -> None:
        width = backbone.width
        layer = replace(backbone, norm="rms", mlp_width=4 * width, activation="silu", gated=True, mlp_bias=False)
        self.root_norm = Norm(layer, dtype)
        self.previous_norm = Norm(layer, dtype)
        self.token_norm = Norm(layer, dtype)
        self.input_proj = Linear(3 * width, width, dtype)
        self.mlp_norm = Norm(layer, dtype)
        self.mlp = MLP(layer, dtype)

    def __call__(self, root: Hidden, previous: Hidden, embedded: Hidden, scope: Scope) -> Hidden:
        inputs = [self.root_norm(root, scope), self.previous_norm(previous, scope), self.token_norm(embedded, scope)]
        stream = self.input_proj(jnp.concatenate(inputs, axis=-1), scope)
        return stream + self.mlp(self.mlp_norm(stream, scope), scope)


class SequentialStudent(WindowModel):
    """The first slot's hidden state is the backbone's at the root, so a copy of the model starts with it exact."""

    def __init__(self, config: PushForwardConfig, dtype: DTypeLike, placement: Placement) -> None:
        super().__init__(config, dtype, placement)
        self.recurrent_head = RecurrentHead(config.layer, dtype)

    def next_slot(self, root: Hidden, previous: Hidden, chosen: Int[Array, " rows"]) -> Hidden:
        """Returns the hidden state of the slot after one whose state was `previous`, and whose token is `chosen`."""
        return self.norm(self.recurrent_head(root, previous, self.embed(chosen), self.scope), self.scope)

    def slots(self, root: Hidden, chosen: Int[Array, "rows k-1"]) -> Float[Array, "rows k width"]:
        """Returns the hidden states of a window whose tokens are given, but for the last."""
        states = [root]
        for tokens in chosen.T:
            states.append(self.next_slot(root, states[-1], tokens))
        return jnp.stack(states, axis=1)

    def window(
        self, unread: Array, count: Array, cache: ModelCache, context: Context, k: int, vocab: int
    ) -> SampledWindow:
        rows, width = unread.shape
        out = self(unread, Block.causal(cache.length, width, Packing.regular(rows, width, count)), cache)
        root = out.hidden[jnp.arange(rows), count - 1]
        z = context.tape(jnp.arange(k))

        def sample(carry: tuple[Hidden, Array], slot: Array) -> tuple[tuple[Hidden, Array], Array]:
            hidden, tokens = carry
            # The row's own settings, as the model will apply them. Penalties count the window's earlier tokens.
            logits = context.process(self.logits(hidden)[:, None, :vocab], tokens[:, None])[:, 0]
            token = jnp.where(context.sampling.sampled, pick(logits, z[:, slot]), argmax(logits))
            confidence = jnp.exp(log_probability(logits, token, context.backend))
            return (self.next_slot(root, hidden, token), tokens.at[:, slot].set(token)), confidence

        (_, tokens), confidences = lax.scan(sample, (root, jnp.full((rows, k), -1)), jnp.arange(k))
        return SampledWindow(tokens, confidences.T, out.entries)


def loss(student: SequentialStudent, target: Transformer, batch: Batch, anchors: Anchors) -> Sums:
    """Each slot is told the data's tokens, and learns the model's whole distribution after them. No noise is drawn.

    The loss is the mean of the KL divergences in both directions. The usual one alone lets a small head spread mass
    over tokens that the model rules out, and every such token that is sampled spoils the text.
    """
    k = student.config.k
    vocab = min(student.config.vocab, target.config.vocab)  # they may pad their tables differently
    temperature = student.config.temperature or 1.0  # a greedy student takes the argmax of what it learns at 1

    def divergence(student_hidden: Array, target_hidden: Array) -> Array:
        log_q = jax.nn.log_softmax(student.logits(student_hidden)[..., :vocab] / temperature)
        log_p = jax.nn.log_softmax(target.logits(target_hidden)[..., :vocab] / temperature)
        return ((jnp.exp(log_p) - jnp.exp(log_q)) * (log_p - log_q)).sum(-1) / 2

    root = anchors.take(student(batch.rows.tokens, batch.rows.block()).hidden, 0)
    hidden = student.slots(root, anchors.take(batch.rows.tokens, jnp.arange(1, k)))
    divergences = chunked(divergence, k * vocab, hidden, anchors.take(batch.hidden, jnp.arange(k)))
    by_slot = (anchors.valid * divergences).sum(0)
    terms = {f"divergence_{slot + 1}": by_slot[slot] for slot in range(k)}
    return {"loss": by_slot.sum() / k, **terms, "weight": anchors.valid.sum() / k}
