"""What every request passes through: the check of its caller, and the reply to its errors."""

import contextlib
import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from jspec.protocol.errors import ProtocolError, error_body
from jspec.server.access import Access
from jspec.text.constraints import ConstraintError

OPEN_PATH = "/health"  # a load balancer has no key
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

log = logging.getLogger("jspec")


class Gate:
    """Gives a route `request.state.caller`, and `request.state.cleanup`, which unwinds once the reply is sent."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.setdefault("state", {})
        try:
            if scope["path"] != OPEN_PATH:
                state["caller"] = self._access.caller(Headers(scope=scope))
            with contextlib.ExitStack() as state["cleanup"]:
                await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(for_the_caller(error))(scope, receive, send)


def for_the_caller(error: BaseException) -> ProtocolError:
    """The server's own errors go to its log, since their text may name its files."""
    if isinstance(error, ProtocolError):
        return error
    if isinstance(error, ConstraintError):  # the caller's grammar has proved too costly, partway through an answer
        return ProtocolError(str(error))
    log.error("A request failed: %s: %s", type(error).__name__, error)
    log.debug("", exc_info=error)
    return ProtocolError("the server failed to answer, and its log says why", status=500)


async def unknown_route(request: HttpRequest, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}. OpenAI's routes begin with /v1"
    return error_response(ProtocolError(message, status=error.status_code), error.headers)


def error_response(error: ProtocolError, headers: Mapping[str, str] | None = None) -> Response:
    return json_response(error_body(error), error.status, headers or HEADERS_BY_STATUS.get(error.status))


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(as_json(content), status, headers, "application/json")


# ASCII only: some clients also split a stream's lines at U+2028 and U+0085.
as_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
