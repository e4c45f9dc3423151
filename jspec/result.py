"""What generation returns."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from jspec.text.colours import LEGEND, Kind, Span, as_ansi, as_html
from jspec.text.replies.parser import AssistantMessage, Parsed
from jspec.text.transcript import Transcript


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
    cached_tokens: int = 0  # of the prompt, which were not computed again
    temperature: float = 0.0
    # If `update_weights` ran while this was generated: the index in `tokens` of the first token from each new model.
    weights_changed_at: list[int] = field(default_factory=list)

    @property
    def tokens_per_round(self) -> float:
        """Counting the target's own token, so plain decoding gives 1."""
        return 1 + sum(self.accepted) / max(1, len(self.accepted))


@dataclass(frozen=True)
class Result:
    text: str  # without the stop token or string
    tokens: list[int]  # the new ones, through the token that stopped it
    finish_reason: Literal["stop", "length", "cancelled"]
    logprobs: list[float] | None  # the target's: before penalties, temperature and filters, or if "sampled" after
    stats: Stats
    top_logprobs: list[dict[int, float]] | None = None  # for each token, the likeliest ids in order
    prompt_token_ids: list[int] = field(default_factory=list, repr=False)
    # With the option `prompt_logprobs`: an entry for each token of the prompt, which is None for the first.
    prompt_logprobs: list[float | None] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float] | None] | None = field(default=None, repr=False)

    @cached_property
    def message(self) -> AssistantMessage:
        """The assistant's turn in OpenAI's form, with `content`, `reasoning` and `tool_calls`, to append to the chat.

        If the prompt skipped the chat template, the content is `text`.
        """
        read_message = vars(self).get("_read_message")
        return Parsed(content=self.text).message() if read_message is None else read_message()

    @property
    def decoded(self) -> int:
        """How many of the tokens came from rounds, and not from prefill."""
        return max(0, len(self.tokens) - (not self.stats.lossy))

    @property
    def kinds(self) -> list[Kind]:
        """Where each token came from. The target's own is a bonus after a whole draft, and else a correction."""
        stats = self.stats
        kinds: list[Kind] = ["plain"] * (len(self.tokens) if stats.lossy else 1)
        for accepted, verified, corrected in zip(stats.accepted, stats.verified, stats.corrected, strict=False):
            own: Kind = "corrected" if corrected else "bonus" if verified else "plain"
            kinds += [*["accepted"] * accepted, own]  # type: ignore[list-item]
        return kinds[: len(self.tokens)]

    def spans(self) -> list[Span]:
        """`text` cut into its tokens, or the ids if there is no tokenizer."""
        if (new_transcript := vars(self).get("_new_transcript")) is None:
            ids: list[Span] = [(f"{token} ", kind) for token, kind in zip(self.tokens, self.kinds, strict=False)]
            return [(self.text, "plain")] if self.text else ids
        transcript, spans, shown = new_transcript(), [], 0
        for count, (token, kind) in enumerate(zip(self.tokens, self.kinds, strict=True), 1):
            transcript.extend([token])
            size = len(transcript.take(final=count == len(self.tokens)))
            spans.append((self.text[shown : shown + size], kind))
            shown += size
        return [span for span in spans if span[0]]

    def coloured(self) -> str:
        """For a terminal."""
        return as_ansi(self.spans())

    def _repr_html_(self) -> str:
        figures: Span = (f"  ({self.stats.tokens_per_round:.2f} tokens per round)", "plain")
        return as_html(self.spans()) + f"<small>{as_html([*LEGEND, figures])}</small>"

    def cut_by(self, new_transcript: Callable[[], Transcript]) -> "Result":
        """Few results are ever shown, so cutting the text waits. The tokenizer is no field, and is not pickled."""
        vars(self)["_new_transcript"] = new_transcript
        return self

    def read_by(self, read_message: Callable[[], AssistantMessage]) -> "Result":
        """The reply is parsed when `message` is first asked for, or when the result is pickled."""
        vars(self)["_read_message"] = read_message
        return self

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return fields | {"message": self.message}

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["stats"]["tokens_per_round"] = self.stats.tokens_per_round
        if self.prompt_logprobs is None:
            del fields["prompt_logprobs"], fields["prompt_top_logprobs"]
        return fields


@dataclass(frozen=True)
class Usage:
    """Totals over the life of an `LLM`. Bytes are those of one device."""

    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    draft_seconds: float = 0.0  # the part of decoding that the scheduler puts down to drafting
    prefilled: int = 0
    tokens: int = 0
    rounds: int = 0  # each is one for all the rows that it advances
    cache_bytes: int = 0  # that running rows hold now
    peak_cache_bytes: int = 0
    pool_bytes: int = 0
    drafter_cache_share: float = 0.0


@dataclass(frozen=True)
class Lesson:
    """What one call of `LLM.learn` did."""

    steps: int
    seconds: float  # without compiling
    loss: float  # the mean over its steps


def acceptance(results: Iterable[Result], depth: int) -> dict[str, Any]:
    """Over all the rounds of several results."""
    accepted = [count for result in results for count in result.stats.accepted]
    shares = [sum(count > position for count in accepted) / max(1, len(accepted)) for position in range(depth)]
    return {"tokens_per_round": 1 + sum(shares), "acceptance_by_position": shares}


def imbalance(expert_load: ArrayLike) -> float:
    """The load of a layer's busiest expert over the mean, averaged over the layers. An even routing gives 1."""
    load = np.asarray(expert_load)
    return float((load.max(1) / np.maximum(load.mean(1), 1e-9)).mean())
