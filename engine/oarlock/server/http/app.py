"""Binds the endpoints to their paths, and describes them."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from oarlock.server.admission.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from oarlock.server.errors import ApiError
from oarlock.server.frontend import Frontend
from oarlock.server.http import shapes
from oarlock.server.http.reply import error_response, json_response
from oarlock.server.http.routes import VERSION, Routes
from oarlock.server.parsers.tools import ToolFields


class _App(FastAPI):
    """Bodies are read by msgspec and not by FastAPI, so their schemas are added here."""

    def __init__(self) -> None:
        super().__init__(title="oarlock", version=VERSION, redoc_url=None, redirect_slashes=False)
        self._shapes: dict[tuple[str, str], tuple[list[type], type | None]] = {}

    def add(
        self,
        method: str,
        path: str,
        endpoint: Callable[..., Awaitable[Response]],
        body_types: list[type] | None = None,
        answer_type: type | None = None,
    ) -> None:
        self.add_api_route(path, endpoint, methods=[method], response_class=Response)
        self._shapes[path.replace(":path", ""), method.lower()] = (body_types or [], answer_type)

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema:
            return self.openapi_schema
        page = super().openapi()
        types = {shapes.Error} | {t for body, answer in self._shapes.values() for t in (*body, answer) if t}
        references, schemas = msgspec.json.schema_components(
            types, ref_template="#/components/schemas/{name}"
        )
        schema_of = dict(zip(types, references, strict=True))
        page["components"] = {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        }
        page["security"] = [{"key": []}, {}]
        for (path, method), (body_types, answer_type) in self._shapes.items():
            operation = page["paths"][path][method]
            operation["responses"] = {
                "200": {"description": "Success"} | (_json(schema_of[answer_type]) if answer_type else {}),
                "default": {"description": "Error"} | _json(schema_of[shapes.Error]),
            }
            if body_types:
                main, *others = body_types
                for other in others:
                    schemas[main.__name__]["properties"] |= schemas[other.__name__]["properties"]
                operation["requestBody"] = {"required": True} | _json(schema_of[main])
        return page


def create_app(frontend: Frontend) -> FastAPI:
    routes, app = Routes(frontend), _App()
    app.root_path = frontend.config.root_path.rstrip("/")  # paths then work with and without it
    app.add("GET", "/metrics", routes.metrics)
    app.add("GET", "/health", routes.health)
    app.add(
        "POST", "/v1/chat/completions", routes.chat, [ChatBody, ToolFields], shapes.Answer[shapes.ChatChoice]
    )
    app.add(
        "POST",
        "/v1/completions",
        routes.completions,
        [CompletionBody],
        shapes.Answer[shapes.CompletionChoice],
    )
    app.add("GET", "/v1/models", routes.models, None, shapes.ModelList)
    app.add("GET", "/v1/models/{name:path}", routes.model, None, shapes.ModelCard)
    app.add("POST", "/tokenize", routes.tokenize, [TokenizeBody], shapes.Tokenized)
    app.add("POST", "/detokenize", routes.detokenize, [DetokenizeBody], shapes.Detokenized)
    app.add("GET", "/ping", routes.health)
    app.add("POST", "/ping", routes.health)
    app.add("GET", "/version", routes.version, None, shapes.Version)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # no such path or method
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        detail = shapes.ErrorDetail(message, error.detail.replace(" ", "") + "Error", None, error.status_code)
        return json_response(shapes.Error(detail), error.status_code, dict(error.headers or {}))
    return error_response(
        error if isinstance(error, ApiError) else ApiError("The server failed. See its log.")
    )


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
