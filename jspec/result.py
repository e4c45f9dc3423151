"""What generation returns."""

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Stats:
    # Draft tokens accepted in each round, before a stop or a limit cut them. The first token is from prefill.
    accepted: list[int]
    prompt_tokens: int
    compile_seconds: float
    prefill_seconds: float
    decode_seconds: float

    @property
    def tokens_per_round(self) -> float:
        """Counting the target's own token, so plain decoding gives 1."""
        return 1 + sum(self.accepted) / max(1, len(self.accepted))


@dataclass(frozen=True)
class Result:
    text: str  # without the stop token or string
    tokens: list[int]  # the new ones, through the token that stopped it
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] | None  # the target's, before temperature, filters and penalties
    stats: Stats

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["stats"]["tokens_per_round"] = self.stats.tokens_per_round
        return fields
