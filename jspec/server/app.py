"""The web application: its table of routes, and its OpenAPI specification."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from jspec.protocol.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from jspec.server.access import Access
from jspec.server.gate import OPEN_PATH, Gate, unknown_route
from jspec.server.routes import Routes

REFERENCE = "#/components/schemas/{model}"
ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "OpenAI's error object"}}


def make_app(routes: Routes, access: Access) -> FastAPI:
    # FastAPI's pages of documentation would load scripts from other sites.
    app = FastAPI(title="jspec", version="1", docs_url=None, redoc_url=None, redirect_slashes=False, responses=ERRORS)
    app.add_middleware(Gate, access=access)
    app.add_exception_handler(HTTPException, unknown_route)

    posts: list[tuple[str, Callable[..., Any], type[BaseModel]]] = [
        ("/v1/chat/completions", routes.chat, ChatBody),
        ("/v1/completions", routes.completions, CompletionBody),
        ("/tokenize", routes.tokenize, TokenizeBody),
        ("/detokenize", routes.detokenize, DetokenizeBody),
    ]
    for path, route, body in posts:
        app.add_api_route(path, route, methods=["POST"], openapi_extra=_taking(body))
    app.add_api_route("/v1/models", routes.models)
    app.add_api_route("/v1/models/{name:path}", routes.model)
    app.add_api_route(OPEN_PATH, routes.health)
    app.add_api_route("/metrics", routes.metrics)

    _, schemas = models_json_schema([(body, "validation") for _, _, body in posts], ref_template=REFERENCE)
    specification = app.openapi() | {"components": {"schemas": schemas["$defs"]}}
    app.openapi = lambda: specification  # type: ignore[method-assign]
    return app


def _taking(body: type[BaseModel]) -> dict[str, Any]:
    """Routes read their own bodies, since FastAPI would read one of any size, and check it on the event loop."""
    schema = {"$ref": REFERENCE.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
