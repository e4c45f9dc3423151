"""One request's answers, from when the engine has them until they are sent, whole or as a stream."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jspec.interface.requests import Request
from jspec.protocol.chunks import Chunk, Chunks
from jspec.protocol.errors import error_body
from jspec.result import Result
from jspec.server.dispatch import Dispatcher
from jspec.server.gate import as_json, for_the_caller
from jspec.server.metrics import Metrics


class Exchange:
    """It cancels requests, and never the tasks that await them, so an abandoned answer still ends and is counted."""

    def __init__(self, requests: list[Request], dispatcher: Dispatcher, metrics: Metrics, arrival: float) -> None:
        self._requests = requests
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._arrival = arrival

    def cancel(self) -> None:
        self._dispatcher.cancel([request for request in self._requests if not request.done()])

    async def cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.cancel()

    async def results(self) -> list[Result]:
        return await self._all(self._result(request) for request in self._requests)

    async def stream(self, chunks: Chunks, emit: Callable[[Chunk | None], Awaitable[None]]) -> list[Result]:
        async def relay(index: int, request: Request) -> Result:
            await emit(chunks.opening(index, request.sequence.prompt))
            has_begun = False
            async for delta in request.deltas():
                if not has_begun and delta.tokens:
                    has_begun = True
                    self._metrics.first_token.observe(time.perf_counter() - self._arrival)
                await emit(chunks.piece(index, delta))
            result = await self._result(request)
            await emit(chunks.ending(index, result))
            return result

        return await self._all(relay(index, request) for index, request in enumerate(self._requests))

    async def _result(self, request: Request) -> Result:
        result = await request
        self._metrics.count(result, time.perf_counter() - self._arrival)
        return result

    async def _all(self, answers: Iterable[Awaitable[Result]]) -> list[Result]:
        """If one fails, the rest are cancelled, and its error is raised once they have ended."""
        tasks = [asyncio.ensure_future(answer) for answer in answers]
        try:
            return await asyncio.gather(*tasks)
        except Exception:
            self.cancel()
            await asyncio.wait(tasks)
            raise


class EventStream(Response):
    """Server-sent events. Each answer's task writes its own chunks, so a chunk passes through no queue."""

    def __init__(self, exchange: Exchange, chunks: Chunks, include_usage: bool) -> None:
        super().__init__(
            headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type="text/event-stream"
        )
        del self.headers["content-length"]
        self._exchange = exchange
        self._chunks = chunks
        self._include_usage = include_usage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(chunk: Chunk | None) -> None:
            if chunk is not None:
                event = f"data: {as_json(chunk)}\n\n".encode()
                await send({"type": "http.response.body", "body": event, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            results = await self._exchange.stream(self._chunks, emit)
            if self._include_usage:
                await emit(self._chunks.usage(results))
        except Exception as error:  # the status has been sent, so the error is an event
            await emit(error_body(for_the_caller(error)))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
