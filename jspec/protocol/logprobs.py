"""The two shapes of log-probabilities: a chat's list of entries, and a completion's parallel lists."""

import codecs
from collections.abc import Sequence
from typing import Any

from jspec.protocol.served_model import ServedModel
from jspec.text.detokenizer import Detokenizer

LOWEST_LOGPROB = -9999.0  # JSON has no infinity

Likeliest = dict[int, float]


def chat_logprobs(
    tokens: Sequence[int], logprobs: Sequence[float], likeliest: Sequence[Likeliest] | None, model: ServedModel
) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"token": model.token_text(token), "logprob": _finite(logprob), "bytes": list(model.token_bytes(token))}

    content = []
    for token, logprob, rivals in zip(tokens, logprobs, likeliest or [{}] * len(tokens), strict=True):
        top = [entry(rival, rival_logprob) for rival, rival_logprob in rivals.items()]
        content.append(entry(token, logprob) | {"top_logprobs": top})
    return {"content": content, "refusal": None}


def completion_logprobs(
    tokens: Sequence[int],
    logprobs: Sequence[float | None],
    likeliest: Sequence[Likeliest | None] | None,
    offsets: list[int],
    model: ServedModel,
) -> dict[str, list[Any]]:
    """A prompt's first token has no log-probability. Each other token is listed among its likeliest, as OpenAI does."""
    top: list[dict[str, float] | None] = []
    for token, logprob, rivals in zip(tokens, logprobs, likeliest or [None] * len(tokens), strict=True):
        if logprob is None:
            top.append(None)
            continue
        by_text: dict[str, float] = {}
        for candidate, value in {**(rivals or {}), token: logprob}.items():
            by_text.setdefault(model.token_text(candidate), _finite(value))
        top.append(by_text)
    return {
        "tokens": [model.token_text(token) for token in tokens],
        "token_logprobs": [None if logprob is None else _finite(logprob) for logprob in logprobs],
        "top_logprobs": top,
        "text_offset": offsets,
    }


def prompt_offsets(tokens: Sequence[int], text: str, model: ServedModel) -> list[int]:
    """Where each token begins in the text. The tokenizer may have put a token or a space before it."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offsets = []
    offset = 0
    for token in tokens:
        offsets.append(offset)
        piece = decoder.decode(model.token_bytes(token))
        if not text.startswith(piece, offset):
            piece = piece.removeprefix(" ")
        if text.startswith(piece, offset):
            offset += len(piece)
    return offsets


class AnswerOffsets:
    """Counts where each token of an answer begins in its text, which may arrive in pieces."""

    def __init__(self, start: int, model: ServedModel, skip_special_tokens: bool | None) -> None:
        self._offset = start
        self._model = model
        self._detokenizer = Detokenizer(model.tokenizer, model.eos_token_ids, skip_special_tokens)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if token not in self._detokenizer.skipped:
                self._offset += len(self._decoder.decode(self._model.token_bytes(token)))
        return offsets


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
