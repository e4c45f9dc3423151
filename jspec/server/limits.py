"""What the server takes on: the size of a body, and the number of unfinished answers."""

import asyncio
import contextlib
from collections.abc import Iterator

from starlette.requests import Request as HttpRequest

from jspec.protocol.errors import ProtocolError

MOST_BODY_BYTES = 8 << 20
BODY_SECONDS = 60  # in which a body must arrive, since it holds a place in the queue


class AnswerQueue:
    """Counts the answers that run or wait. Only the event loop touches it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        if self.taken + count > self.limit:
            message = f"the queue is full, at its limit of {self.limit} unfinished answers: try again soon"
            raise ProtocolError(message, status=429, code="queue_full")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count

    def check_could_hold(self, answers: int) -> None:
        """Trying again would not help such a request, so it gets no 429."""
        if answers > self.limit:
            raise ProtocolError(f"{answers} answers are over the queue's limit of {self.limit}: ask for fewer", "n")


async def read_body(request: HttpRequest) -> bytes:
    """A web page may post other types of content to any address, but JSON only to a server that invites it."""
    content_type = request.headers.get("content-type", "").partition(";")[0]
    if content_type.strip().lower() != "application/json":
        raise ProtocolError("the body must be JSON, with the header `Content-Type: application/json`", status=415)
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                _check_size(len(body))
    except TimeoutError:
        raise ProtocolError(f"the body did not arrive within {BODY_SECONDS} seconds", status=408) from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise ProtocolError(f"the body is over the limit of {MOST_BODY_BYTES:,} bytes: send less", status=413)
