"""`recycle+` any other drafter: each drafts as it would alone, and the two drafts become one tree."""

from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter
from jspec.methods.recycle.drafter import Recycle
from jspec.methods.recycle.pair import Pair, PairMemory
from jspec.models.transformer import Transformer

UNSTATED_CONFIDENCE = 0.5  # for a drafter that gives none. The scheduler corrects it


class Merged(Pair):
    """The tree is no deeper than the drafter's own, so the drafter observes no longer a chunk than it would alone."""

    @classmethod
    def around(cls, inner: Drafter, recycle: Recycle) -> Self:
        if not inner.draft_tokens:
            raise ValueError(f"{type(inner).__name__} drafts nothing: give it draft_tokens, or use 'recycle' alone")
        # The table adds as many nodes as the drafter has levels, and one more for a second guess.
        recycle = recycle.resized(draft_tokens=inner.draft_tokens, tree_nodes=inner.draft_tokens + 2)
        return cls(inner, recycle, draft_tokens=inner.draft_tokens, confidence_threshold=inner.confidence_threshold)

    @property
    def nodes(self) -> int:
        return self.inner.nodes + self.recycle.nodes - 1

    @property
    def draft_steps(self) -> int:
        return self.inner.draft_steps

    @property
    def depths(self) -> tuple[int, ...]:
        return self.inner.depths

    def resized(self, **sizing: Any) -> Self:
        return self.around(self.inner.resized(**sizing), self.recycle)

    def with_headroom(self) -> Self:
        return self.around(self.inner.with_headroom(), self.recycle)

    def propose(
        self, target: Transformer, memory: PairMemory, context: Context, depth: Int[Array, ""]
    ) -> tuple[Draft, PairMemory]:
        # A tree is matched, so a drafter that samples does best with the target's own noise.
        coupled = context.replace(coupled=jnp.ones_like(context.coupled), needs=context.needs._replace(rejection=False))
        own, inner = self.inner.propose(target, memory.inner, coupled.replace(shared=None), depth)
        guessed, recycle = self.recycle.propose(target, memory.recycle, coupled, depth)
        return merge(own, guessed, depth), PairMemory(inner, recycle)


def merge(own: Draft, guessed: Draft, depth: Int[Array, ""]) -> Draft:
    """The nodes of `own`, to `depth` steps, and then those of `guessed` that it lacks."""
    own_steps = own.step_numbers()
    own = own.keep(own_steps <= depth)
    guessed = guessed.keep(guessed.valid)
    assert guessed.confidences is not None
    same = _same_paths(own, guessed)
    is_shared = same.any(1)
    numbers = jnp.where(is_shared, same.argmax(1), own.nodes - 1 + jnp.arange(guessed.nodes))
    parents = jnp.take_along_axis(numbers, guessed.parents, axis=1, mode="clip")

    # A token that both expect is likelier, and a guess that competes with the drafter's tokens gets what they leave.
    own_confidences = _confidences(own)
    support = jnp.where(same, guessed.confidences[:, None], 0).max(2)
    is_rival = (own.parents[:, :, None] == parents[:, None]) & own.valid[:, :, None]
    left = 1 - jnp.where(is_rival, own_confidences[:, :, None], 0).sum(1).clip(max=1)

    def joined(of_own: Array, of_guessed: Array) -> Array:
        return jnp.concatenate([of_own, of_guessed[:, 1:]], axis=1)

    steps_run = jnp.where(own.valid, own_steps, 0).max(1) if own.steps is None else own.steps[:, 0]
    return Draft(
        tokens=joined(own.tokens, guessed.tokens),
        parents=joined(own.parents, parents),
        valid=joined(own.valid, guessed.valid & ~is_shared),
        logits=None,
        confidences=joined(1 - (1 - own_confidences) * (1 - support), guessed.confidences * left),
        origin="taped" if own.origin == "taped" else "chosen",
        depth=max(own.depth, guessed.depth),
        branches=True,
        steps=joined(own_steps.at[:, 0].set(steps_run), jnp.ones_like(parents)),
    )


def _confidences(draft: Draft) -> Float[Array, "rows nodes"]:
    if draft.confidences is None:
        return jnp.full(draft.tokens.shape, UNSTATED_CONFIDENCE)
    return draft.confidences


def _same_paths(first: Draft, second: Draft) -> Bool[Array, "rows first second"]:
    """Which valid nodes stand for the same tokens."""
    depth = max(first.depth, second.depth)

    def paths_of(draft: Draft) -> Array:
        return jnp.pad(draft.paths(), ((0, 0), (0, 0), (0, depth - draft.depth)), constant_values=-1)

    is_equal = (paths_of(first)[:, :, None] == paths_of(second)[:, None]).all(-1)
    return is_equal & first.valid[:, :, None] & second.valid[:, None]
