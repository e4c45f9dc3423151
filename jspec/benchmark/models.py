"""Plain, quantised and mixture-of-experts models on the device, each through the kernels and through XLA alone."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from jspec import LLM, Result
from jspec.benchmark import profile, shapes
from jspec.benchmark.shapes import Workload
from jspec.benchmark.sweep import Row
from jspec.checkpoints.keys import Raw
from jspec.models.transformer import Transformer
from pallas_kernels.timing import Stopwatch, race

# Between two sound back ends in bfloat16, a token's log-probability differs by some hundredths.
MOST_LOGPROB_GAP = 0.25


class Variant(NamedTuple):
    name: str
    config: Raw
    quantize: str | None = None


class Contender(NamedTuple):
    llm: LLM
    answer: Result
    prefill: Stopwatch
    step: Stopwatch


def variants(workload: Workload) -> list[Variant]:
    quantised = [Variant(kind, workload.target, kind) for kind in ("int4", "int8")]
    return [Variant("plain", workload.target), quantised[0], Variant("experts", workload.mixture), quantised[1]]


def measure(variant: Variant, workload: Workload, dtype: str, kernels: str) -> Iterator[Row]:
    """A row for the kernels that were asked for, and one for XLA. The first also compares their tokens."""
    model = shapes.random_model(variant.config, dtype, kernels)
    prompt = np.random.default_rng(0).integers(0, model.config.vocab, workload.prompt).tolist()
    # One after another, so that the second shares the first's quantised weights where it can.
    ours = profile.contender(model, None, 1, workload.prompt + workload.rounds, quantize=variant.quantize)
    on_xla = profile.contender(ours.target, None, 1, workload.prompt + workload.rounds, kernels="xla")
    with ThreadPoolExecutor() as pool:
        compiled = pool.map(lambda llm: _contender(llm, prompt, workload.rounds), (ours, on_xla))
        contenders = dict(zip(("the kernels", "XLA"), compiled, strict=True))
    prefills = race({name: contender.prefill for name, contender in contenders.items()}, turns=3)
    steps = race({name: contender.step for name, contender in contenders.items()}, turns=3)

    for name, contender in contenders.items():
        row: dict[str, Any] = {"model": variant.name, "through": name}
        row["prefill_tokens_per_second"] = workload.prompt / prefills[name]
        row["milliseconds"] = 1e3 * steps[name]
        row["bandwidth_share"] = _bandwidth_share(contender.llm.target, workload.prompt, steps[name])
        if contender.llm is ours:
            row |= compare(contender.answer, contenders["XLA"].answer)
        yield row


def compare(answer: Result, expected: Result) -> Row:
    """Random weights often give two tokens nearly equal scores, so the texts may diverge, but only at such a tie."""
    assert answer.logprobs is not None
    assert expected.logprobs is not None
    differs = np.not_equal(answer.tokens, expected.tokens)
    equal = int(differs.argmax()) if differs.any() else len(differs)
    gap = float(np.abs(np.subtract(answer.logprobs, expected.logprobs))[: equal + 1].max())
    row: Row = {"equal_tokens": f"{equal} of {len(differs)}", "logprob_gap": gap}
    if not gap <= MOST_LOGPROB_GAP:
        row["failure"] = f"its log-probabilities differ from XLA's by {gap:.2g}"
    return row


def _contender(llm: LLM, prompt: list[int], rounds: int) -> Contender:
    options: Any = {"temperature": 0, "ignore_eos": True}

    def prefill() -> float:
        with profile.metered(llm) as spent:
            llm.generate(prompt, max_new_tokens=1, **options)
        return spent["prefill_seconds"]

    step = profile.round_stopwatch(llm, [prompt], rounds)
    [answer] = llm.generate(prompt, max_new_tokens=rounds, logprobs=True, **options)
    return Contender(llm, answer, prefill, step)


def _bandwidth_share(model: Transformer, length: int, seconds: float) -> float | None:
    """None for experts, where the routing decides what is read."""
    weights = profile.weight_traffic(model)
    if weights is None:
        return None
    return (weights + profile.cache_traffic(model, length)) / seconds / profile.bandwidth(model.placement)
