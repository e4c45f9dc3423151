"""`verify="none"`: a drafter that imitates the target's sampling runs alone. It is the one mode that is lossy."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jspec.decoding.drafter import Drafter
from jspec.decoding.sampling import NO_FILTERS
from jspec.decoding.state import LoopState
from jspec.models.cache import KVCache
from jspec.models.config import TransformerConfig
from jspec.models.model_cache import ModelCache
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement

NEEDS_STUDENT = "verify='none' needs a K-Forcing student as the drafter: no other can generate alone"


class NoTarget(Transformer):
    """Stands where the target would, with no weights, no cache and no pass."""

    def __init__(self, config: TransformerConfig, dtype: DTypeLike, placement: Placement) -> None:
        self.config = dataclasses.replace(config, layer=dataclasses.replace(config.layer, experts=0))
        self.dtype, self.placement = jnp.dtype(dtype), placement

    def empty_cache(self, rows: int, slots: int) -> ModelCache:
        """Only its lengths are used."""
        no_layers = KVCache.empty(self.config.layer, 0, rows, 1, self.dtype, self.placement)
        return ModelCache((no_layers,))


def commit_unverified(target: NoTarget, drafter: Drafter, state: LoopState) -> LoopState:
    """Commits a whole draft. Its last token takes the place of the target's own, so it is not counted as accepted."""
    with jax.named_scope("draft"):
        context = state.context.on(target.placement).replace(shared=state.shared)
        draft, memory = drafter.propose(target, state.memory, context, jnp.int32(drafter.draft_tokens))

    with jax.named_scope("commit"):
        count = jnp.full(len(draft.tokens), draft.depth)
        state = state.replace(record=state.record.count_round(accepted=count - 1), memory=memory)
        return state.commit(draft.tokens[:, 1:], jnp.where(draft.not_numbers()[:, 1:], jnp.nan, 0.0), count)


def as_verified_by(verifier: str, target: Transformer, drafter: Drafter) -> Transformer:
    """The target as the loop should see it."""
    if verifier != "none":
        return target
    if not drafter.runs_alone:
        raise ValueError(NEEDS_STUDENT)
    if drafter.confidence_threshold is not None:
        raise ValueError("verify='none' keeps every token of a pass: leave out confidence_threshold")
    return NoTarget(target.config, target.dtype, target.placement)


def check_alone(settings: Mapping[str, Any], drafter: Drafter) -> None:
    """The student has learned one way to sample, and has no distribution to report or to reshape."""
    if settings.get("logprobs") or settings.get("top_logprobs"):
        raise ValueError("verify='none' has no logprobs, because the model is not run: use verify='auto'")
    if cause := unlearned(settings, drafter):
        raise ValueError(f"{cause}, and with verify='none' has no other: leave it out, or use verify='auto'")


def unlearned(settings: Mapping[str, Any], drafter: Drafter) -> str | None:
    """Names a setting under which the target samples otherwise than a taped drafter does."""
    learned: dict[str, Any] = {"temperature": drafter.tape_temperature, **NO_FILTERS}
    for name, value in learned.items():
        if settings.get(name) is not None and not np.allclose(settings[name], value):
            return f"the student was trained for {name}={value:g}"
    return None
