"""Times several configurations in turns, so that a machine whose speed drifts treats them alike."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jspec.benchmark import profile
from jspec.decoding.drafter import Drafter, check_sizing
from jspec.decoding.sampling import UNWARPED
from jspec.llm import LLM
from jspec.methods.loading import load_drafter
from jspec.models.transformer import Transformer
from jspec.result import Result, acceptance
from jspec.runtime import progress
from jspec.serving import capacity
from jspec.serving.jobs import Job, Shape
from jspec.serving.preparation import for_scheduling, is_scheduled

log = logging.getLogger("jspec")

SIZING = ("tree_nodes", "tree_width", "confidence_threshold")


@dataclass
class Case:
    drafter: str
    draft_tokens: int | str
    verifier: str
    batch_size: int
    temperature: float
    llm: LLM
    prompts: list[Any] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    passes: int = 0  # over a whole batch: the target's, or those of a student alone
    decode_seconds: float = 0.0
    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    drafting_seconds: float = 0.0  # as the scheduler reckons them
    last_run: tuple[Shape, Job] | None = None

    def warm_up(self, prompts: Sequence[Any], options: Mapping[str, Any]) -> None:
        before = self.llm.engine.seconds["compile"]
        self.llm.warm_up(prompts, **self._options(prompts, options))
        self.compile_seconds += self.llm.engine.seconds["compile"] - before

    def copies_that_fit(self, prompts: Sequence[Any], options: Mapping[str, Any]) -> int:
        """Of this run's state, in half of the free memory."""
        engine = self.llm.engine
        jobs = self.llm._jobs(list(prompts), self._options(prompts, options))
        size = engine.row_bytes(engine.needed_slots(jobs)) * (
            engine.shape(jobs, self.batch_size).rows // engine.shards + 1
        )
        return max(1, (capacity.free_bytes(engine.target.placement) or 0) // 2 // size)

    def steps(self, prompts: Sequence[Any], options: Mapping[str, Any]) -> Iterator[int]:
        """Generates, and after each call of the device yields the tokens so far. Other cases may run in between."""
        engine, tokens, finished = self.llm.engine, 0, dict[int, Result]()
        updates = self.llm._updates(prompts, self._options(prompts, options))
        while len(finished) < len(prompts):
            seconds, count, rounds = engine.seconds.copy(), engine.tokens, engine.rounds
            index, _, result = next(updates)
            self.decode_seconds += engine.seconds["decode"] - seconds["decode"]
            self.prefill_seconds += engine.seconds["prefill"] - seconds["prefill"]
            self.drafting_seconds += engine.seconds["draft"] - seconds["draft"]
            self.passes += engine.rounds - rounds
            self.last_run = engine.last_run if not tokens else self.last_run
            if result is not None:
                finished[index] = result
            yield (tokens := tokens + engine.tokens - count)
        results = [finished[index] for index in range(len(prompts))]
        self.prompts += prompts
        self.results += results

    def _options(self, prompts: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """Each sample has a seed of its own, or those of different batches would share their noise."""
        seed = options.get("seed")
        seeds = None if seed is None else [(seed + len(self.prompts) + row) % 2**64 for row in range(len(prompts))]
        return {**options, "temperature": self.temperature, "seed": seeds}

    @property
    def tokens_per_second(self) -> float:
        """Of decoding alone, without the tokens that come from prefill."""
        return sum(result.decoded for result in self.results) / max(self.decode_seconds, 1e-9)

    def figures(self, plain: "Case") -> dict[str, Any]:
        loads = [result.stats.expert_load for result in self.results if result.stats.expert_load]
        verified, accepted = (sum(sum(getattr(r.stats, x)) for r in self.results) for x in ("verified", "accepted"))
        prefill_seconds = sum(result.stats.prefill_seconds for result in self.results)
        return {
            "drafter": self.drafter,
            "draft_tokens": self.draft_tokens,
            "verify": self.verifier,
            "lossy": self.llm.lossy,
            "batch_size": self.batch_size,
            "temperature": self.temperature,
            "tokens_per_second": self.tokens_per_second,
            "speedup": self.tokens_per_second / max(plain.tokens_per_second, 1e-9),
            **acceptance(self.results, self.llm.drafter.draft_tokens),
            "passes": self.passes,
            "tokens_per_pass": sum(result.decoded for result in self.results) / max(1, self.passes * self.batch_size),
            "verified": verified,
            "wasted": 1 - accepted / verified if verified else None,
            "first_token_seconds": prefill_seconds / len(self.results),
            "prefill_tokens_per_second": sum(r.stats.prompt_tokens for r in self.results) / self.prefill_seconds,
            "compile_seconds": self.compile_seconds,
            "expert_load": np.sum(loads, axis=0).tolist() if loads else None,
        }

    def profile(self) -> dict[str, Any]:
        engine = self.llm.engine
        assert self.last_run is not None
        drafting, model = self.drafting_seconds, engine.target
        if self.llm.lossy:
            drafting, model = self.decode_seconds, engine.drafter.network  # type: ignore[attr-defined]
        elif engine.drafter.draft_tokens and not engine.scheduled:
            drafting = self.passes * profile.draft_seconds(engine, *self.last_run)
        return {
            "drafting_share": min(1.0, drafting / max(self.decode_seconds, 1e-9)),
            **profile.memory(engine, *self.last_run),
            "bandwidth_share": profile.bandwidth_share(model, self.results, self.passes, self.decode_seconds),
            "bandwidth": profile.bandwidth(model.placement),
        }


def build_cases(
    target: Transformer,
    drafter: Sequence[str] = (),
    draft_tokens: Sequence[int | str] = ("auto",),
    verify: Sequence[str] = ("auto",),
    batch_size: Sequence[int] = (1,),
    temperature: Sequence[float] | None = None,
    **settings: Any,
) -> list[Case]:
    """Every combination, and plain decoding for each batch size and temperature.

    The temperature is that of the K-Forcing students by default, and else 0.
    """
    for depth in draft_tokens:
        check_sizing(draft_tokens=None if depth == "auto" else depth)
    loaded = {name: load_drafter(name, target) for name in drafter if name != "none"}
    learned = {x.tape_temperature for x in loaded.values() if x.tape_temperature is not None}
    temperatures, cases = temperature or sorted(learned) or [0.0], []
    for rows, (name, depth, rule) in itertools.product(
        batch_size, [("none", 0, "auto"), *itertools.product(loaded, draft_tokens, verify)]
    ):
        # Alone, a student has one temperature, and another drafter none. Asked for nothing else, that is an error.
        possible = [x for x in temperatures if rule != "none" or x == loaded[name].tape_temperature]
        if (possible or len(verify) == 1) and (len(draft_tokens) == 1 or _reaches(name, loaded.get(name), depth)):
            chosen, sizing = loaded.get(name), {key: settings[key] for key in SIZING if key in settings}
            if chosen is not None and is_scheduled(chosen := chosen.resized(**sizing), depth, rule):
                chosen = for_scheduling(chosen, rule)  # as `LLM` does for a drafter that it loads itself
            others = {key: value for key, value in settings.items() if key not in sizing or chosen is not None}
            size: Any = "auto" if chosen is None else depth
            llm = LLM(target, chosen, draft_tokens=size, verify=rule, batch_size=rows, **others)
            cases += [Case(name, depth, rule, rows, x, llm) for x in possible or temperatures]
    return cases


def _reaches(name: str, drafter: Drafter | None, depth: int | str) -> bool:
    """In a sweep of depths, one that a drafter was not trained for is left out."""
    if drafter is None or depth == "auto":
        return True
    try:
        drafter.resized(draft_tokens=depth)
    except ValueError as error:
        log.warning("Leaving out %s: %s.", name, error)
        return False
    return True


def take_turns(cases: Sequence[Case], prompts: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Each case answers all the prompts, refilling its rows. Too few for a batch are repeated."""
    if any(case.llm.drafter.tape_temperature is not None for case in cases):  # all should sample by the same law
        options = {**UNWARPED, **options}
    for rows in sorted({case.batch_size for case in cases}):
        alike = [case for case in cases if case.batch_size == rows]
        enough = list(itertools.islice(itertools.cycle(prompts), max(rows, len(prompts))))
        for case in alike:
            case.warm_up(enough, options)
        together = min(case.copies_that_fit(enough, options) for case in alike)
        with progress.step(f"Measuring at batch {rows}"):
            for start in range(0, len(alike), together):
                _abreast([case.steps(enough, options) for case in alike[start : start + together]])


def _abreast(runs: Sequence[Iterator[int]]) -> None:
    """Whichever is furthest behind goes next, so that all span the same stretch of time."""
    tokens = dict.fromkeys(runs, 0)
    while tokens:
        run = min(tokens, key=tokens.__getitem__)
        if (count := next(run, None)) is None:
            del tokens[run]
        else:
            tokens[run] = count


def measure(cases: Sequence[Case], prompts: Sequence[Any], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    take_turns(cases, prompts, options)
    plain = {(case.batch_size, case.temperature): case for case in cases if case.drafter == "none"}
    return [case.figures(plain[case.batch_size, case.temperature]) for case in cases]
