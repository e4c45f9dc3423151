"""What `generate` says on stderr about its answers, once they are written."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jspec.result import Result, imbalance

if TYPE_CHECKING:
    from jspec.llm import LLM


@dataclass
class Cuts:
    """The answers that one limit ended before the model did."""

    limit: str
    way_out: str
    count: int = 0
    first: str = ""  # where its prompt is

    def add(self, where: str) -> None:
        self.count += 1
        self.first = self.first or where

    def describe(self, answers: int) -> str:
        if answers == 1:
            return f"The answer was cut short at {self.limit}: {self.way_out}"
        verb = "was" if self.count == 1 else "were"
        counted = f"{self.count:,} of {answers:,} answers {verb}"
        return f"{counted} cut short at {self.limit}, the first for {self.first}: {self.way_out}"


class Totals:
    """Counts the answers of one run."""

    def __init__(self, llm: "LLM") -> None:
        from jspec.parallel.kernels import describe  # it imports jax

        self.device = describe(llm.target.placement)
        self.max_length = llm.max_length
        self.began = time.perf_counter()
        self.results = self.tokens = self.rounds = self.accepted = 0
        self.has_samples = False  # whether any prompt has several
        self.expert_load = np.array(0)
        self.cut_by_tokens = Cuts("the limit of new tokens", "raise --max-new-tokens")
        way_out = "shorten the prompt"
        if self.max_length < llm.target.config.max_positions:
            way_out = "raise --max-length, or shorten the prompt"
        self.cut_by_context = Cuts(f"the context's limit of {self.max_length:,} tokens", way_out)

    def add(self, result: Result, where: str, samples: int = 1) -> None:
        self.last = result
        self.results += 1
        self.has_samples |= samples > 1
        self.tokens += len(result.tokens)
        self.rounds += len(result.stats.accepted)
        self.accepted += sum(result.stats.accepted)
        self.expert_load = self.expert_load + np.array(result.stats.expert_load or 0)
        if result.finish_reason != "length":
            return
        if result.stats.prompt_tokens + len(result.tokens) >= self.max_length:
            self.cut_by_context.add(where)
        else:
            self.cut_by_tokens.add(where)

    def lines(self) -> list[str]:
        """The answers that were cut short, and last the figures."""
        if not self.results:
            return []
        notes = [cuts.describe(self.results) for cuts in (self.cut_by_tokens, self.cut_by_context) if cuts.count]
        return [*notes, self._figures()]

    def _figures(self) -> str:
        """One prompt's speed leaves out its prefill. That of several is over the whole run."""
        stats = self.last.stats
        if self.results == 1:
            speed = self.last.decoded / max(stats.decode_seconds, 1e-9)
            details = [f"prefill {stats.prefill_seconds:.1f} s"]
        else:
            speed = self.tokens / (time.perf_counter() - self.began - stats.compile_seconds)
            details = [f"{self.results} {'samples' if self.has_samples else 'prompts'}"]
        if self.expert_load.ndim:
            details.append(f"busiest expert {imbalance(self.expert_load):.1f}x the mean")
        if stats.lossy:
            details.append("lossy")
        details.append(f"compiling {stats.compile_seconds:.1f} s")
        per_round = 1 + self.accepted / max(1, self.rounds)
        return (
            f"{self.tokens} tokens, {speed:.1f} tokens/s, {per_round:.2f} tokens per round"
            f" ({', '.join(details)}) on {self.device}"
        )
