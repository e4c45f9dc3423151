"""A sequence as its caller sees it: pieces of text while it runs, and then a result."""

import asyncio
import contextlib
import warnings
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from jspec.engine.engine import Engine
from jspec.engine.sequence import Sequence
from jspec.interface.deltas import Delta, DeltaMaker, Piece
from jspec.result import Result, Stats
from jspec.text.detokenizer import Detokenizer
from jspec.text.replies.reader import ReplyRules
from jspec.text.transcript import PRECEDING_TOKENS, Transcript


@dataclass
class Call:
    """What the requests of one call have in common."""

    engine: Engine
    detokenizer: Detokenizer | None
    stops: list[str]
    logprobs: bool
    lossy: bool
    warned: bool = False

    @cached_property
    def hidden(self) -> dict[int, str]:
        """The special tokens that a stop string holds, and that the text leaves out."""
        return {} if self.detokenizer is None else self.detokenizer.hidden_in(self.stops)


class Request:
    """`result()` waits for the answer, as `await` does. `for` and `async for` give its text in pieces."""

    def __init__(self, call: Call, sequence: Sequence, index: int, rules: ReplyRules | None = None) -> None:
        self.call = call
        self.sequence = sequence
        self._index = index
        self._rules = rules
        sequence.listener = self._update
        self._transcript: Transcript | None = None
        self._outcome: Result | Exception | None = None
        self._pieces: list[Piece] = []
        self._wakers: list[Callable[[], Any]] = []

    def done(self) -> bool:
        return self._outcome is not None

    def cancel(self) -> None:
        """Ends it soon, with the text that it has by then and the `finish_reason` "cancelled"."""
        self.call.engine.cancel([self.sequence])

    def result(self) -> Result:
        self.call.engine.wait(self.done)
        if not isinstance(self._outcome, Result):
            raise self._outcome  # type: ignore[misc]
        if self.sequence.drafter_nan and not self.call.warned:
            self.call.warned = True
            warnings.warn("the drafter returned NaN: the output is right, but slow", RuntimeWarning, 2)
        return self._outcome

    def deltas(self) -> "Deltas":
        """The answer as it comes, with its tokens and the parts of its message, for `for` or `async for`."""
        return Deltas(self)

    def __iter__(self) -> Iterator[str]:
        self._needs_tokenizer()
        for pieces in self._new_pieces():
            yield from (piece.text for piece in pieces if piece.text)

    async def __aiter__(self) -> AsyncIterator[str]:
        self._needs_tokenizer()
        async for pieces in self._new_pieces_async():
            for piece in pieces:
                if piece.text:
                    yield piece.text

    def __await__(self) -> Generator[Any, None, Result]:
        yield from self._until(self.done).__await__()
        return self.result()

    def _new_pieces(self) -> Iterator[list[Piece]]:
        """Each time, all the pieces that have come since the last. It raises the request's error after them."""
        given = 0
        while True:
            self.call.engine.wait(partial(self._has_more, given))
            pieces = self._pieces[given:]
            if not pieces:
                self.result()
                return
            given += len(pieces)
            yield pieces

    async def _new_pieces_async(self) -> AsyncIterator[list[Piece]]:
        given = 0
        while True:
            await self._until(partial(self._has_more, given))
            pieces = self._pieces[given:]
            if not pieces:
                self.result()
                return
            given += len(pieces)
            yield pieces

    def _delta_maker(self) -> DeltaMaker:
        return DeltaMaker(self.sequence, self._rules, self.call.logprobs)

    def _has_more(self, pieces: int) -> bool:
        return self.done() or len(self._pieces) > pieces

    def _needs_tokenizer(self) -> None:
        if self.call.detokenizer is None:
            raise ValueError("the model has no tokenizer, so there is no text to stream: ask for the result")

    async def _until(self, ready: Callable[[], bool]) -> None:
        changed = asyncio.Event()
        self._wakers.append(wake := partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set))
        self.call.engine.awaited.add(wake)
        try:
            while not ready() and self.call.engine.work_in_background():
                await changed.wait()
                changed.clear()
            self.call.engine.wait(ready)
        except asyncio.CancelledError:
            self.cancel()
            raise
        finally:
            self._wakers.remove(wake)
            self.call.engine.awaited.remove(wake)

    def _update(self) -> None:
        """On the thread that steps. It ends the sequence at a stop string."""
        sequence = self.sequence
        try:
            outcome = sequence.error or self._read()
        except Exception as error:  # it is this request's alone
            outcome = error
        if outcome is not None:
            sequence.finish()
            sequence.listener = lambda: None
            self._transcript = None
            self._outcome = outcome
        for wake in list(self._wakers):
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                wake()

    def _read(self) -> Result | None:
        sequence, call = self.sequence, self.call
        if sequence.target_nan:
            raise ValueError(
                f"the {'student' if call.lossy else 'model'}'s logits for prompt {self._index} are NaN "
                f"after {np.isnan(sequence.logprobs).argmax()} new tokens: "
                "its weights may be damaged, or it overflows its type and needs dtype='float32'"
            )
        start = sequence.prompt_length
        preceding = sequence.tokens[max(0, start - PRECEDING_TOKENS) : start].tolist()
        new_transcript = partial(Transcript, call.detokenizer or _no_text, preceding=preceding)
        if self._transcript is None:
            self._transcript = new_transcript(stops=call.stops, hidden=call.hidden)
        transcript = self._transcript
        end = len(sequence.tokens) - sequence.stopped  # the stop token is no part of the text
        new_tokens = sequence.tokens[start + transcript.count : end].tolist()
        transcript.extend(new_tokens)
        if not (sequence.finished or transcript.stopped):
            if sequence.streamed and new_tokens:
                self._pieces.append(Piece(transcript.take(False), transcript.count, transcript.count, final=False))
            return None

        result = _result(sequence, transcript, call)
        self._pieces.append(Piece(transcript.take(True), len(result.tokens), transcript.count, final=True))
        if self._rules is not None:
            result.read_by(partial(self._rules.message, result.prompt_token_ids, result.tokens[: transcript.count]))
        return result if call.detokenizer is None else result.cut_by(new_transcript)


class Deltas:
    """The deltas of one request, from its first token. A reader who falls behind gets fewer and larger ones."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __iter__(self) -> Iterator[Delta]:
        maker = self._request._delta_maker()
        for pieces in self._request._new_pieces():
            if delta := maker.delta(pieces):
                yield delta

    async def __aiter__(self) -> AsyncIterator[Delta]:
        maker = self._request._delta_maker()
        async for pieces in self._request._new_pieces_async():
            if delta := maker.delta(pieces):
                yield delta


def results(requests: Iterable[Request]) -> Iterator[Result]:
    """In order. The work starts with the first that is asked for, and ends if the rest are abandoned."""
    remaining = deque(requests)
    del requests  # a finished one is then freed
    try:
        if remaining:
            remaining[0].call.engine.submit(request.sequence for request in remaining)
        while remaining:
            yield remaining[0].result()
            remaining.popleft()
    finally:
        for request in remaining:
            request.cancel()


class Stream(Iterator[str]):
    """The pieces of one answer. Once they are exhausted, `result` is its `Result`."""

    def __init__(self, request: Request) -> None:
        self._pieces = _pieces(request)
        self.result: Result | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.result = end.value or self.result
            raise StopIteration from None

    def close(self) -> None:
        self._pieces.close()


def _pieces(request: Request) -> Generator[str, None, Result]:
    try:
        request.call.engine.submit([request.sequence])
        yield from request
        return request.result()
    finally:
        request.cancel()


def _result(sequence: Sequence, transcript: Transcript, call: Call) -> Result:
    count = transcript.count if transcript.stopped else sequence.answer_length
    # The device may have run on past a stop string. Those rounds are no part of this result.
    before_round = np.cumsum([not call.lossy, *(accepted + 1 for accepted in sequence.accepted)])[:-1]
    rounds = int((before_round < count).sum())
    cut_short = sequence.cancelled and sequence.prompt_length + count < sequence.max_length
    return Result(
        text=transcript.text,
        tokens=sequence.answer[:count],
        finish_reason="stop" if sequence.stopped or transcript.stopped else "cancelled" if cut_short else "length",
        logprobs=sequence.logprobs[:count] if call.logprobs else None,
        stats=Stats(
            accepted=sequence.accepted[:rounds],
            prompt_tokens=sequence.prompt_length,
            compile_seconds=sequence.compile_seconds,
            prefill_seconds=sequence.prefill_seconds,
            decode_seconds=sequence.decode_seconds,
            expert_load=None if sequence.expert_load is None else sequence.expert_load.tolist(),
            lossy=call.lossy,
            verified=sequence.verified[:rounds],
            corrected=sequence.corrected[:rounds],
            cached_tokens=sequence.cached_tokens or 0,
            temperature=float(sequence.sampling["temperature"]),
            weights_changed_at=sorted({index for index in sequence.weights_changed_at if index < count}),
        ),
        top_logprobs=sequence.top_logprobs[:count] if sequence.top else None,
        prompt_token_ids=sequence.prompt,
    )


def _no_text(tokens: list[int]) -> str:
    return ""
