"""Sequential temperature scaling: makes DSpark's confidences multiply to the true chance that a prefix is accepted."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jspec.decoding.context import Context
from jspec.decoding.decode import decode_and_report
from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Chunk, Drafter
from jspec.decoding.sampling import Sampling
from jspec.models.transformer import Transformer
from jspec.parallel import hosts

BINS, NEW_TOKENS = 20, 192
TEMPERATURES = np.exp(np.linspace(-np.log(8), np.log(8), 85))


class Recording(Drafter):
    """Keeps the confidences of the drafter that it wraps, at the length that each round started from."""

    inner: Drafter

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.inner.feature_layers

    def start(self, target: Transformer, rows: int, slots: int) -> Any:
        return self.inner.start(target, rows, slots), jnp.zeros((rows, slots, self.draft_tokens))

    def observe(self, target: Transformer, memory: Any, chunk: Chunk) -> Any:
        return self.inner.observe(target, memory[0], chunk), memory[1]

    def propose(self, target: Transformer, memory: Any, context: Context, depth: Array) -> tuple[Draft, Any]:
        draft, inner = self.inner.propose(target, memory[0], context, depth)
        assert draft.confidences is not None
        kept = memory[1].at[jnp.arange(len(draft.tokens)), context.lengths].set(draft.confidences[:, 1:])
        return draft, (inner, kept)


def calibrate(
    target: Transformer, drafter: Drafter, prompts: list[list[int]], temperature: float, stops: list[int]
) -> dict[str, list[float]]:
    """Decodes, and fits to each round's confidences and how many of its proposals were accepted."""
    lengths = np.array([len(prompt) for prompt in prompts])
    padded = np.array([prompt + [0] * (lengths.max() - len(prompt)) for prompt in prompts])
    recording = Recording(drafter, draft_tokens=drafter.draft_tokens)
    arguments = target, recording, padded, lengths, jax.random.key(0), Sampling(temperature=temperature)
    out, recorded = hosts.to_host(decode_and_report(*arguments, NEW_TOKENS, stops, "auto", _confidences))
    accepted = [out.accepted[row, : out.rounds[row]] for row in range(len(prompts))]
    starts = [n + 1 + np.cumsum(counts + 1) - (counts + 1) for n, counts in zip(lengths, accepted, strict=True)]
    confidences = [row[where] for row, where in zip(recorded, starts, strict=True)]
    return fit_temperatures(np.concatenate(confidences), np.concatenate(accepted))


def _confidences(memory: Any) -> Array:
    return memory[1]


def calibration_error(predicted: np.ndarray, happened: np.ndarray) -> float:
    bins = np.minimum((predicted * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, predicted - happened)).sum() / max(1, len(predicted)))


def fit_temperatures(confidences: np.ndarray, accepted: np.ndarray) -> dict[str, list[float]]:
    """Position by position, with the earlier ones fixed. Also gives each position's error before and after."""
    clipped = confidences.astype(np.float64).clip(1e-7, 1 - 1e-7)
    logits, survival = np.log(clipped / (1 - clipped)), np.ones(len(accepted))
    fit: dict[str, list[float]] = {"temperatures": [], "error_before": [], "error_after": []}
    for k in range(confidences.shape[1]):
        scaled = survival / (1 + np.exp(-logits[:, k] / TEMPERATURES[:, None]))
        errors = np.array([calibration_error(candidate, accepted > k) for candidate in scaled])
        best = int(np.argmin(errors + 1e-9 * np.abs(np.log(TEMPERATURES))))  # a tie leaves it nearest to 1
        survival = scaled[best]
        fit["temperatures"].append(round(float(TEMPERATURES[best]), 4))
        fit["error_before"].append(calibration_error(clipped[:, : k + 1].prod(1), accepted > k))
        fit["error_after"].append(float(errors[best]))
    return fit
