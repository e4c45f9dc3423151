"""`ngram+<drafter>` and `suffix+<drafter>`: a lookup where the text has a good match, and another drafter elsewhere."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from jspec.decoding.context import Context
from jspec.decoding.control import placeholder, when
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Chunk, Drafter
from jspec.decoding.lessons import Expectations, NewText
from jspec.methods.ngram import NGram
from jspec.models.transformer import Transformer

GOOD_MATCH = 4  # tokens; such a match goes on about three times in four


@partial(jax.jit, inline=True)  # traced once, for its shapes and for its work
def _propose(drafter: Drafter, target: Transformer, memory: Any, context: Context, depth: Array) -> tuple[Draft, Any]:
    return drafter.propose(target, memory, context, depth)


class LookupFirst(Drafter):
    """The choice depends on committed text alone, so it cannot bias a sampled draft.

    Only a row that never faces rejection lets its lookup see the target's noise.
    """

    inner: Drafter
    lookup: NGram = struct.field(default_factory=NGram)

    @classmethod
    def around(cls, inner: Drafter, lookup: NGram | None = None) -> Self:
        sizing: Any = {"draft_tokens": inner.draft_tokens, "confidence_threshold": inner.confidence_threshold}
        return cls(inner, lookup or NGram(), **sizing)

    @property
    def recalls(self) -> int:
        return self.lookup.recalls

    @property
    def resumes(self) -> bool:
        return self.inner.resumes

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.inner.feature_layers

    @property
    def tape_temperature(self) -> float | None:
        return self.inner.tape_temperature

    @property
    def runs_alone(self) -> bool:
        return False

    @property
    def nodes(self) -> int:
        return self.inner.nodes

    @property
    def top_tokens(self) -> int:
        return self.inner.top_tokens

    @property
    def draft_steps(self) -> int:
        return self.inner.draft_steps

    @property
    def depths(self) -> tuple[int, ...]:
        return self.inner.depths

    def resized(self, **sizing: Any) -> Self:
        return self.around(self.inner.resized(**sizing), self.lookup)

    def with_headroom(self) -> Self:
        return self.around(self.inner.with_headroom(), self.lookup)

    def start(self, target: Transformer, rows: int, slots: int) -> Any:
        return self.inner.start(target, rows, slots)

    def observe(self, target: Transformer, memory: Any, chunk: Chunk) -> Any:
        return self.inner.observe(target, memory, chunk)

    def start_shared(self, target: Transformer) -> Any:
        return self.inner.start_shared(target)

    def learn(self, target: Transformer, shared: Any, expected: Expectations) -> Any:
        return self.inner.learn(target, shared, expected)

    def remember(self, target: Transformer, shared: Any, memory: Any, text: NewText) -> tuple[Any, Any]:
        return self.inner.remember(target, shared, memory, text)

    def without_salted(self, shared: Any) -> Any:
        return self.inner.without_salted(shared)

    def propose(self, target: Transformer, memory: Any, context: Context, depth: Int[Array, ""]) -> tuple[Draft, Any]:
        guess = self.lookup.guess(context, self.draft_tokens, depth, shared=context.coupled)
        found = guess.matched[:, 0] >= GOOD_MATCH
        needed = ~found
        if (early_stop := context.early_stop) is not None:  # these rows should not keep a sequential drafter going
            measuring = early_stop.floors == 0
            floors = jnp.where(found & ~measuring, jnp.inf, early_stop.floors)
            context, needed = context.replace(early_stop=early_stop.replace(floors=floors)), floors < jnp.inf

        def draft_rest(carry: tuple[Any, Any]) -> tuple[Draft, Any]:
            return _propose(self.inner, target, carry[1], context, depth)

        if context.branching:
            blank = placeholder(lambda: draft_rest((None, memory))[0])
            draft, memory = when(needed.any(), draft_rest, (blank, memory))
        else:
            draft, memory = draft_rest((None, memory))

        step = jnp.arange(draft.nodes - 1)
        guess = jax.tree.map(lambda x: x.at[:, step].get(mode="fill", fill_value=0), guess)
        parents = jnp.where(step < draft.depth, step, 0) if draft.branches else step
        valid = (step < draft.depth) & (guess.matched > 0)
        lookup = Draft.tree(context.root, guess.tokens, parents, depth=draft.depth, valid=valid)
        if draft.confidences is not None:
            lookup = lookup.replace(confidences=jnp.pad(guess.confidences, ((0, 0), (1, 0)), constant_values=1))
        if draft.logits is not None:  # a lookup is a draw from a distribution that is certain
            certain = jnp.roll(lookup.tokens, -1, axis=1)[..., None] == jnp.arange(draft.logits.shape[-1])
            lookup = lookup.replace(logits=jnp.where(certain, 0, -jnp.inf).astype(draft.logits.dtype))
        if draft.steps is not None:
            lookup = lookup.replace(steps=draft.steps.at[:, 1:].set(1))
        lookup = lookup.replace(origin=draft.origin, branches=draft.branches)
        draft = jax.tree.map(lambda a, b: jnp.where(found.reshape(-1, *[1] * (a.ndim - 1)), a, b), lookup, draft)
        return draft.replace(free=jnp.broadcast_to((found & ~needed)[:, None], draft.tokens.shape)), memory
