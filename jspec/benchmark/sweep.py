"""Measures every combination of some settings beside plain decoding."""

import gc
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jspec import LLM, Drafter, Result
from jspec.benchmark import plan, profile
from jspec.decoding.drafter import check_sizing
from jspec.decoding.sampling import UNWARPED
from jspec.engine import capacity
from jspec.interface import requests
from jspec.interface.preparation import for_scheduling, is_scheduled
from jspec.methods.loading import DrafterSource
from jspec.models.transformer import Transformer
from jspec.result import acceptance
from jspec.runtime import progress
from jspec.runtime.validation import check_integer
from jspec.text.prompts import as_prompts
from pallas_kernels.timing import race, take_turns

log = logging.getLogger("jspec")

Row = dict[str, Any]


class Case(NamedTuple):
    drafter: str
    draft_tokens: Any
    verify: str
    batch_size: int
    temperature: float


def build_cases(
    target: Transformer,
    drafter: Sequence[str] = (),
    draft_tokens: Sequence[int | str] = ("auto",),
    verify: Sequence[str] = ("auto",),
    batch_size: Sequence[int] = (1,),
    temperature: Sequence[float] | None = None,
    **sizing: Any,
) -> dict[Case, Drafter]:
    """Every combination, and plain decoding for each batch size and temperature.

    The temperature is by default that which the drafters were trained for, and else 0.
    """
    for depth in draft_tokens:
        check_sizing(draft_tokens=None if depth == "auto" else depth)
    chains_only = "block" in verify or "token" in verify
    sources = {name: DrafterSource(name, chains_only=chains_only) for name in drafter if name != "none"}
    loaded = {name: source.load(target).resized(**sizing) for name, source in sources.items()}
    learned = {x.tape_temperature for x in loaded.values() if x.tape_temperature is not None}
    temperatures, cases = temperature or sorted(learned) or [0.0], dict[Case, Drafter]()
    depths = {name: _depths_for(name, chosen, draft_tokens) for name, chosen in loaded.items()}
    for rows in batch_size:
        cases |= {Case("none", 0, "auto", check_integer("batch_size", rows, 1), x): Drafter() for x in temperatures}
        for (name, chosen), depth, rule in itertools.product(loaded.items(), draft_tokens, verify):
            # Alone, a student has one temperature, and another drafter none. Asked for nothing else, that is an error.
            possible = [x for x in temperatures if rule != "none" or x == chosen.tape_temperature]
            if (possible or len(verify) == 1) and depth in depths[name]:
                if is_scheduled(chosen, depth, rule):
                    chosen = for_scheduling(chosen, rule)  # as `LLM` does for a drafter that it loads itself
                cases |= {Case(name, depth, rule, rows, x): chosen for x in possible or temperatures}
    return cases


def _depths_for(name: str, drafter: Drafter, depths: Sequence[int | str]) -> list[int | str]:
    """A sweep over several drafters may go deeper than one of them can. One that can run at no depth is refused."""
    reached = []
    causes = []
    for depth in depths:
        try:
            drafter.resized(draft_tokens=None if depth == "auto" else depth)
            reached.append(depth)
        except ValueError as error:
            causes.append(str(error))
    if not reached:
        raise ValueError(f"{name}: {causes[0]}")
    for cause in causes:
        log.warning("Leaving out %s: %s.", name, cause)
    return reached


def by_one_law(drafters: Iterable[Drafter], options: Mapping[str, Any]) -> Row:
    """Beside a drafter that has learned to sample without filters, none uses the model's."""
    return {**(UNWARPED if any(x.tape_temperature is not None for x in drafters) else {}), **options}


def measure(
    target: Transformer,
    cases: Mapping[Case, Drafter],
    prompts: Sequence[Any],
    length: int,
    options: Mapping[str, Any],
    judge: Callable[[Sequence[Result]], Row] = lambda _: {},
    **settings: Any,
) -> list[Row]:
    """Each case answers all the prompts, in rows of up to `length` tokens. Too few for a batch are repeated."""

    answer_speeds: dict[Case, list[float]] = {}

    def make(case: Case, drafter: Drafter) -> LLM:
        own = {"draft_tokens": case.draft_tokens or "auto", "verify": case.verify}
        return profile.contender(target, drafter, case.batch_size, length, **settings | own)

    def as_many_as_fit(waiting: list[Case]) -> dict[Case, Row]:
        gc.collect()  # the pools of those before
        rows, room, llms = waiting[0].batch_size, (capacity.free_bytes(target.placement) or 0) // 2, {}
        enough = list(itertools.islice(itertools.cycle(prompts), max(rows, len(prompts))))
        sampling: Any = by_one_law(cases.values(), options) | {"temperature": waiting[0].temperature}
        if (seed := options.get("seed")) is not None:
            sampling["seed"] = [(seed + index) % 2**64 for index in range(len(enough))]
        for case in waiting:
            llm = llms[case] = make(case, cases[case])
            with progress.step(f"Compiling {case.drafter} at batch {rows}"):
                llm.warm_up(enough, **sampling)
                size = plan.peak_bytes(llm) - profile.device_bytes((llm.target, llm.drafter))
            if (room := room - size) < size:
                break
        with progress.step(f"Measuring at batch {rows}"):
            answers = take_turns({case: answers_to(llm, enough, sampling) for case, llm in llms.items()})
            found = {case: _figures(case, llm, answers[case]) for case, llm in llms.items()}
            for case, llm in llms.items():
                found[case] |= {"drafting_share": _drafting(case, llm, sampling, make)} | judge(answers[case])
                answer_speeds[case] = [_speed(result) for result in answers[case]]
        return found

    found: dict[Case, Row] = {}
    for plain in [case for case in cases if case.drafter == "none"]:
        alike = [case for case in cases if (case.batch_size, case.temperature) == (plain.batch_size, plain.temperature)]
        while waiting := [case for case in alike if case not in found]:
            found |= as_many_as_fit(waiting)
        for case in alike:
            found[case]["speedup"] = found[case]["tokens_per_second"] / max(found[plain]["tokens_per_second"], 1e-9)
            found[case]["speedup_quartiles"] = speedup_quartiles(answer_speeds[case], answer_speeds[plain])
    return [found[case] for case in cases]


def answers_to(llm: LLM, prompts: Sequence[Any], options: Any) -> Iterator[Result]:
    """A drafter's table lasts from one prompt to the next, as in use, but never serves a repeat of the same prompt."""
    if not llm.runner.limits.drafter_shares:
        return llm.results(prompts, **options)
    made = llm.requests(as_prompts(prompts), options)
    seen = Counter[tuple[int, ...]]()
    for request in made:
        prompt = tuple(request.sequence.prompt)
        request.sequence.drafter_salt = f"repeat {seen[prompt]}".encode() if seen[prompt] else b""
        seen[prompt] += 1
    return requests.results(made)


def _speed(result: Result) -> float:
    return result.decoded / max(result.stats.decode_seconds, 1e-9)


def speedup_quartiles(speeds: Sequence[float], plain_speeds: Sequence[float]) -> list[float] | None:
    """The first and third, of each answer's speed over plain decoding's on the same prompt. One answer has none."""
    ratios = [speed / plain for speed, plain in zip(speeds, plain_speeds, strict=True) if speed and plain]
    if len(ratios) < 2:
        return None
    return np.quantile(ratios, [0.25, 0.75]).tolist()


def _figures(case: Case, llm: LLM, results: Sequence[Result]) -> Row:
    """Of an `LLM` that has done nothing else. A pass is over a whole batch: the target's, or a student's alone."""
    usage, stats, decoded = llm.usage, [x.stats for x in results], sum(x.decoded for x in results)
    verified, accepted = sum(sum(x.verified) for x in stats), sum(sum(x.accepted) for x in stats)
    loads = [x.expert_load for x in stats if x.expert_load]
    model = llm.drafter.network if llm.lossy else llm.target  # type: ignore[attr-defined]
    drafter_bytes = profile.device_bytes(llm.drafter) + llm.runner.capacity.shared_bytes
    return case._asdict() | {
        "lossy": llm.lossy,
        "tokens_per_second": decoded / max(usage.decode_seconds, 1e-9),
        **acceptance(results, llm.drafter.draft_tokens),
        "passes": usage.rounds,
        "tokens_per_pass": decoded / max(1, usage.rounds * case.batch_size),
        "verified": verified,
        "wasted": 1 - accepted / verified if verified else None,
        "first_token_seconds": sum(x.prefill_seconds for x in stats) / len(stats),
        "prefill_tokens_per_second": usage.prefilled / max(usage.prefill_seconds, 1e-9),
        "compile_seconds": usage.compile_seconds,
        "expert_load": np.sum(loads, axis=0).tolist() if loads else None,
        "peak_bytes": plan.peak_bytes(llm) - usage.pool_bytes + usage.peak_cache_bytes,
        "drafter_bytes": drafter_bytes + round(usage.drafter_cache_share * usage.peak_cache_bytes),
        "bandwidth_share": profile.bandwidth_share(model, results, usage.rounds, usage.decode_seconds),
        "bandwidth": profile.bandwidth(model.placement),
    }


def _drafting(case: Case, llm: LLM, options: Row, make: Callable[[Case, Drafter], LLM]) -> float:
    """Its share of the time so far. At a fixed depth, that is what a round takes beyond one whose draft is free."""
    usage, drafter = llm.usage, llm.drafter
    seconds = usage.decode_seconds if llm.lossy else usage.draft_seconds
    if drafter.draft_tokens and not llm.lossy and not is_scheduled(drafter, case.draft_tokens, case.verify):
        free = make(case, profile.Filler(drafter.nodes - 1, draft_tokens=drafter.draft_tokens))
        options = options | {"tools": None, "seed": 0 if options.get("seed") else None}
        each = race({x: profile.round_stopwatch(x, [[0]] * case.batch_size, 8, **options) for x in (llm, free)})
        seconds = usage.rounds * max(0.0, each[llm] - each[free])
    return min(1.0, seconds / max(usage.decode_seconds, 1e-9))
