"""Why a drafter is accepted less than it should be. A wrong one still gives the right text, so nothing else says."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jspec.benchmark.prompts import PROMPTS
from jspec.checkpoints.files import Source
from jspec.checkpoints.model import load_model
from jspec.decoding.drafter import Drafter
from jspec.decoding.sampling import UNWARPED
from jspec.diagnosis.suspects import Trial, suspects
from jspec.interface.generation_config import WITHOUT_UNSUPPORTED
from jspec.llm import LLM
from jspec.methods.loading import DrafterSource
from jspec.models.transformer import Transformer
from jspec.result import Result, acceptance
from jspec.runtime import progress
from jspec.runtime.validation import check_integer
from jspec.text.prompts import as_prompts

SOUND = 0.7  # the agreement that published drafters reach
# What a repair must add to the agreement. Another text is easier or harder by itself, so there it takes more.
GAIN, GAIN_ON_ANOTHER_TEXT, STANDARD_ERRORS = 0.08, 0.2, 2.5


@dataclass(frozen=True)
class Finding:
    suspect: str
    change: str
    tokens_per_round: float
    acceptance_by_position: list[float]
    agreement: float  # the share of draft tokens that are accepted, of those whose predecessors were


@dataclass(frozen=True)
class Diagnosis:
    as_given: Finding
    tried: list[Finding]
    fault: Finding | None  # the change that repairs it

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        given = self.as_given
        fault = self.fault
        lines = [
            f"{given.tokens_per_round:.2f} tokens per round, with {given.agreement:.0%} agreement.",
            "Accepted by position: " + " ".join(f"{share:.0%}" for share in given.acceptance_by_position),
            *self._table(),
        ]
        if fault is not None:
            verdict = f"The fault is the {fault.suspect}: {fault.change}."
        elif given.agreement >= SOUND:
            untried = " No suspect was tried at so high an agreement: --thorough looks for a small fault too."
            verdict = "No fault was found." + untried * (not self.tried)
        else:
            verdict = "No fault was found, but that is low: the drafter is weak on these prompts, or for another model."
        return "\n".join([*lines, verdict])

    def _table(self) -> list[str]:
        """The lines that list what was tried. A change that did not help must not read as advice."""
        if not self.tried:
            return []
        if self.fault is None:
            title = "These changes were tried, one at a time. None helped enough to count as a repair:"
        else:
            title = "These changes were tried, one at a time:"
        lines = ["", title, "  agreement  tokens per round  what was tried"]
        for finding in self.tried:
            mark = " (the repair)" if finding == self.fault else ""
            figures = f"{finding.agreement:9.0%}  {finding.tokens_per_round:16.2f}"
            lines.append(f"  {figures}  {finding.suspect}: {finding.change}{mark}")
        return [*lines, ""]


def diagnose(
    model: Source | Transformer,
    drafter: Source | Drafter,
    prompts: Any = None,
    *,
    max_new_tokens: int = 48,
    thorough: bool = False,
    raw: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    dtype: DTypeLike = "auto",
    mesh: Mapping[str, int] | None = None,
    kernels: str = "auto",
    revision: str | None = None,
    adapter: Source | None = None,
    drafter_revision: str | None = None,
) -> Diagnosis:
    """Decodes the prompts, or built-in ones. If few drafts are accepted, tries the usual suspects, one at a time.

    It stops at the first that repairs the drafter. With `thorough` it tries them all, whatever the acceptance.
    """
    prompts = as_prompts(PROMPTS if prompts is None else prompts)
    check_integer("max_new_tokens", max_new_tokens, 2)
    if not prompts or drafter in (None, "none"):
        raise ValueError("a check needs a drafter, and at least one prompt")
    if isinstance(drafter, Drafter) and drafter_revision is not None:
        raise ValueError(f"drafter_revision={drafter_revision!r} pins a hub id: give it to load_drafter")
    source = drafter if isinstance(drafter, Drafter) else DrafterSource(drafter, drafter_revision)
    weights: dict[str, Any] = {"revision": revision, "adapter": adapter}
    weights = {name: value for name, value in weights.items() if value is not None}
    if isinstance(model, Transformer) and weights:
        raise ValueError(f"the model is loaded already: give {' and '.join(weights)} to load_model")
    if isinstance(model, Transformer):
        target = model
    else:
        target = load_model(model, dtype=dtype, mesh=mesh, kernels=kernels, **weights)
    # A lookup would hide the faults of what stands behind it.
    ready = source if isinstance(source, Drafter) else source.alone(target).resized()

    def run(trial: Trial) -> tuple[LLM, list[Result]]:
        settings: Any = {"draft_tokens": trial.drafter.draft_tokens, "drafter_quantize": None}
        sampling: Any = UNWARPED | {"temperature": ready.tape_temperature or 0, "seed": 0} | trial.options
        with progress.step(f"Trying {trial.suspect}: {trial.change}"):
            llm = LLM(target, trial.drafter, **settings, generation_config=WITHOUT_UNSUPPORTED)
            return llm, llm.generate(prompts, max_new_tokens=max_new_tokens, **sampling)

    given = Trial("the drafter", "as given", ready, {"raw": raw, "chat_template_kwargs": chat_template_kwargs})
    llm, results = run(given)
    if not any(result.stats.accepted for result in results):
        raise ValueError("the model ends every answer at once, so nothing was drafted: give other prompts")
    first, tried, repairs = _finding(given, results), [], []
    for trial in suspects(given, llm, prompts, results) if thorough or first.agreement < SOUND else ():
        others = run(trial)[1]
        tried.append(finding := _finding(trial, others))
        if _is_better(others, results, GAIN if trial.options == given.options else GAIN_ON_ANOTHER_TEXT):
            repairs.append(finding)
            if finding.agreement >= SOUND and not thorough:
                break
    return Diagnosis(first, tried, max(repairs, key=lambda finding: finding.agreement, default=None))


def _finding(trial: Trial, results: Sequence[Result]) -> Finding:
    figures = acceptance(results, trial.drafter.draft_tokens)
    return Finding(trial.suspect, trial.change, **figures, agreement=_agreement(results))


def _agreement(results: Sequence[Result]) -> float:
    right = sum(sum(result.stats.accepted) for result in results)
    return right / max(1, right + sum(sum(result.stats.corrected) for result in results))


def _is_better(new: Sequence[Result], old: Sequence[Result], least: float) -> bool:
    """Over all, and prompt by prompt, so that one answer that repeats itself proves nothing."""
    gains = np.array([_agreement([a]) - _agreement([b]) for a, b in zip(new, old, strict=True)])
    error = gains.std(ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else 0
    return _agreement(new) - _agreement(old) >= least and bool(gains.mean() > STANDARD_ERRORS * error)
