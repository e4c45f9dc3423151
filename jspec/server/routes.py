"""What each route does. All that takes long runs in a worker thread, so that the streams go on meanwhile."""

import asyncio
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from jspec.interface.requests import Request
from jspec.protocol.bodies import ChatBody, CompletionBody, DetokenizeBody, ModelBody, TokenizeBody
from jspec.protocol.chunks import chunks_for
from jspec.protocol.errors import ProtocolError
from jspec.protocol.parsing import parse_body, parse_json
from jspec.protocol.responses import response_body
from jspec.protocol.served_model import ServedModel
from jspec.protocol.tokenizing import detokenized, tokenized
from jspec.protocol.translation import count_answers, prompts_and_options
from jspec.server.access import cache_salt
from jspec.server.dispatch import Dispatcher
from jspec.server.exchange import EventStream, Exchange
from jspec.server.gate import json_response
from jspec.server.limits import AnswerQueue, read_body
from jspec.server.metrics import Metrics

Addressed = TypeVar("Addressed", bound=ModelBody)


class Routes:
    """`aliases` are further names that a request may give the model, and that no reply shows."""

    def __init__(
        self, dispatcher: Dispatcher, model: ServedModel, max_queue: int, aliases: Collection[str] = ()
    ) -> None:
        self._dispatcher = dispatcher
        self._model = model
        self._names = {model.name, *aliases}
        self._queue = AnswerQueue(max_queue)
        self._metrics = Metrics(dispatcher.llm.engine, model.name)
        self._started = int(time.time())

    async def chat(self, request: HttpRequest) -> Response:
        """Gives the assistant's next turn."""
        return await self._generate(request, ChatBody)

    async def completions(self, request: HttpRequest) -> Response:
        """Continues a text, without the chat template."""
        return await self._generate(request, CompletionBody)

    async def tokenize(self, request: HttpRequest) -> Response:
        """Gives the token ids of a text or a chat."""
        body = await self._body(request, TokenizeBody)
        return await _json_from_thread(lambda: tokenized(body, self._model))

    async def detokenize(self, request: HttpRequest) -> Response:
        """Gives the text of token ids."""
        body = await self._body(request, DetokenizeBody)
        return await _json_from_thread(lambda: detokenized(body, self._model))

    async def models(self) -> Response:
        """Lists the one model."""
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, name: str) -> Response:
        """Describes the model."""
        self._check_name(name)
        return json_response(self._model_card())

    async def health(self) -> Response:
        """Answers once the server is ready."""
        if not self._dispatcher.can_serve:
            raise ProtocolError("a process of the mesh has failed: restart them all", status=503)
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        """Gives Prometheus metrics."""
        return Response(self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def _generate(self, request: HttpRequest, kind: type[ChatBody] | type[CompletionBody]) -> Response:
        arrival = time.perf_counter()
        cleanup = request.state.cleanup
        body: ChatBody | CompletionBody = await self._body(request, kind)  # type: ignore[assignment]
        answers = count_answers(body)
        self._queue.check_could_hold(answers)
        cleanup.enter_context(self._queue.places(answers - 1))

        requests = await run_in_threadpool(self._submit, body, request.state.caller)
        exchange = Exchange(requests, self._dispatcher, self._metrics, arrival)
        cleanup.callback(exchange.cancel)
        watcher = asyncio.create_task(exchange.cancel_on_disconnect(request.receive))
        cleanup.callback(watcher.cancel)
        if body.stream:
            return EventStream(exchange, chunks_for(body, self._model), body.stream_options.include_usage)
        results = await exchange.results()
        return await _json_from_thread(lambda: response_body(body, results, self._model))

    async def _body(self, request: HttpRequest, kind: type[Addressed]) -> Addressed:
        """The request takes its first place in the queue before its body is read, so a full server reads none."""
        request.state.cleanup.enter_context(self._queue.places(1))
        text = await read_body(request)
        body = await run_in_threadpool(lambda: parse_body(kind, parse_json(text)))
        if body.model:
            self._check_name(body.model)
        return body

    def _submit(self, body: ChatBody | CompletionBody, caller: int) -> list[Request]:
        try:
            prompts, options = prompts_and_options(body, self._model)
            options["cache_salt"] = cache_salt(caller, body.cache_salt)
            return self._dispatcher.submit(prompts, options)
        except ProtocolError:
            raise
        except ValueError as error:
            raise ProtocolError(str(error)) from error

    def _check_name(self, name: str) -> None:
        if name not in self._names:
            message = f"the model {name!r} is not served here: use {self._model.name!r}"
            raise ProtocolError(message, "model", status=404, code="model_not_found")

    def _model_card(self) -> dict[str, Any]:
        return {
            "id": self._model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "jspec",
            "max_model_len": self._model.max_length,
        }


async def _json_from_thread(content: Callable[[], Any]) -> Response:
    return await run_in_threadpool(lambda: json_response(content()))
