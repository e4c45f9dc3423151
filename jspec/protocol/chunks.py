"""From the deltas of running requests to the chunks of a stream."""

import abc
from collections.abc import Sequence
from typing import Any

from jspec.interface.deltas import Delta
from jspec.protocol.bodies import ChatBody, CompletionBody
from jspec.protocol.logprobs import AnswerOffsets, chat_logprobs, completion_logprobs
from jspec.protocol.responses import echoed_text, finish_reason, heading, reasoning_fields, usage
from jspec.protocol.served_model import ServedModel
from jspec.result import Result

Chunk = dict[str, Any]


class Chunks(abc.ABC):
    """The chunks of one response. Each choice has an opening, pieces and an ending. None stands for an empty chunk."""

    def __init__(self, body: ChatBody | CompletionBody, model: ServedModel) -> None:
        self._model = model
        self._samples = body.n
        self._heading = heading(body, model)
        if body.stream_options.include_usage:
            self._heading["usage"] = None

    @abc.abstractmethod
    def opening(self, index: int, prompt_ids: list[int]) -> Chunk | None: ...

    @abc.abstractmethod
    def piece(self, index: int, delta: Delta) -> Chunk | None: ...

    @abc.abstractmethod
    def ending(self, index: int, result: Result) -> Chunk: ...

    def usage(self, results: Sequence[Result]) -> Chunk:
        return self._heading | {"choices": [], "usage": usage(results, self._samples)}

    def _chunk(self, index: int, fields: dict[str, Any]) -> Chunk:
        return self._heading | {"choices": [{"index": index, "logprobs": None, "finish_reason": None, **fields}]}


class ChatChunks(Chunks):
    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        super().__init__(body, model)
        self._body = body
        self._heading["object"] = "chat.completion.chunk"
        self._with_calls: set[int] = set()

    def opening(self, index: int, prompt_ids: list[int]) -> Chunk:
        chunk = self._chunk(index, {"delta": {"role": "assistant", "content": ""}})
        if self._body.return_token_ids and index == 0:
            chunk["prompt_token_ids"] = prompt_ids
        return chunk

    def piece(self, index: int, delta: Delta) -> Chunk | None:
        added: dict[str, Any] = {}
        if delta.reasoning:
            added |= reasoning_fields(delta.reasoning)
        if delta.content:
            added["content"] = delta.content
        if delta.tool_calls:
            added["tool_calls"] = delta.tool_calls
            self._with_calls.add(index)
        by_token: dict[str, Any] = {}
        if delta.logprobs:
            by_token["logprobs"] = chat_logprobs(delta.tokens, delta.logprobs, delta.top_logprobs, self._model)
        if delta.tokens and self._body.return_token_ids:
            by_token["token_ids"] = delta.tokens
        if not added and not by_token:
            return None
        return self._chunk(index, {"delta": added, **by_token})

    def ending(self, index: int, result: Result) -> Chunk:
        has_calls = index in self._with_calls
        return self._chunk(index, {"delta": {}, "finish_reason": finish_reason(result, has_calls)})


class CompletionChunks(Chunks):
    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        super().__init__(body, model)
        self._body = body
        self._offsets: dict[int, AnswerOffsets] = {}

    def opening(self, index: int, prompt_ids: list[int]) -> Chunk | None:
        if self._body.logprobs is not None:
            self._offsets[index] = AnswerOffsets(0, self._model, self._body.skip_special_tokens)
        fields: dict[str, Any] = {"text": echoed_text(self._body, index, self._model)}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = prompt_ids
        return self._chunk(index, fields) if any(fields.values()) else None

    def piece(self, index: int, delta: Delta) -> Chunk | None:
        fields: dict[str, Any] = {"text": delta.text}
        if delta.logprobs:
            offsets = self._offsets[index].advance(delta.tokens)
            lists = completion_logprobs(delta.tokens, delta.logprobs, delta.top_logprobs, offsets, self._model)
            fields["logprobs"] = lists
        if self._body.return_token_ids:
            fields["token_ids"] = delta.tokens
        return self._chunk(index, fields) if any(fields.values()) else None

    def ending(self, index: int, result: Result) -> Chunk:
        return self._chunk(index, {"text": "", "finish_reason": finish_reason(result)})


def chunks_for(body: ChatBody | CompletionBody, model: ServedModel) -> Chunks:
    if isinstance(body, ChatBody):
        return ChatChunks(body, model)
    return CompletionChunks(body, model)
