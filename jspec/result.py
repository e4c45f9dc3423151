"""What generation returns."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Stats:
    # Draft tokens accepted in each round, before a stop or a limit cut them. The first token is from prefill.
    accepted: list[int]
    prompt_tokens: int
    compile_seconds: float
    prefill_seconds: float
    decode_seconds: float
    # For a mixture of experts: how many of this prompt's tokens and draft nodes each expert of each layer ran.
    expert_load: list[list[int]] | None = None
    # A K-Forcing student wrote the text alone, the first token too. A pass's last token counts as the target's own.
    lossy: bool = False
    # For each round, the draft tokens that the target scored, and whether its own token took the place of one.
    verified: list[int] = field(default_factory=list)
    corrected: list[bool] = field(default_factory=list)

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

    @property
    def decoded(self) -> int:
        """How many of the tokens came from rounds, and not from prefill."""
        return max(0, len(self.tokens) - (not self.stats.lossy))

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["stats"]["tokens_per_round"] = self.stats.tokens_per_round
        return fields


def acceptance(results: Iterable[Result], depth: int) -> dict[str, Any]:
    """Over all the rounds of several results."""
    accepted = [count for result in results for count in result.stats.accepted]
    shares = [sum(count > position for count in accepted) / max(1, len(accepted)) for position in range(depth)]
    return {"tokens_per_round": 1 + sum(shares), "acceptance_by_position": shares}


def imbalance(expert_load: ArrayLike) -> float:
    """The load of a layer's busiest expert over the mean, averaged over the layers. An even routing gives 1."""
    load = np.asarray(expert_load)
    return float((load.max(1) / np.maximum(load.mean(1), 1e-9)).mean())
