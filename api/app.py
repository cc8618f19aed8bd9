"""Puts the gateway's routes together."""

from contextlib import AbstractAsyncContextManager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from pydantic import TypeAdapter
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from api.batches.routes import batch_routes, file_routes
from api.dialects import DIALECTS, dialect_at
from api.dialects.base import Dialect
from api.dialects.fastchat.controller import controller_routes
from api.dialects.openai.kept_responses import conversation_routes
from api.gateway import Gateway
from api.http.access import KeyCheck, Keyring, key_of
from api.http.body import read_json
from api.http.delivery import HEADERS
from api.http.errors import ErrorBody, error_response, failure_of, headers_of
from api.http.exchange import Exchange
from api.page import page_routes
from api.routes.jobs import JobStatus, job_routes
from api.routes.metrics import keep_reporting, metrics_routes
from api.routes.status import status_routes
from shared.errors import Code, Failure, RequestError
from shared.redis.link import RedisUnavailableError

_REFERENCE = "#/components/schemas/{model}"


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The dialects read and write their own bodies, so their schemas are needed only now, and not at start."""
        document = super().openapi()
        for dialect in DIALECTS.values():
            for shape in filter(None, (dialect.request, dialect.reply_schema, dialect.event_schema)):
                schema = TypeAdapter(shape).json_schema(ref_template=_REFERENCE)
                document["components"]["schemas"] |= schema.pop("$defs", {}) | {shape.__name__: schema}
        return document


def create_app(gateway: Gateway) -> FastAPI:
    settings, keyring = gateway.settings, Keyring(gateway.link, gateway.settings)

    def lifespan(_: FastAPI) -> AbstractAsyncContextManager[None]:
        return gateway.running(keyring.keep_fresh(), keep_reporting(gateway.link))

    app = _App(title="Baton", version=version("baton-llm"), lifespan=lifespan, redoc_url=None)
    for dialect in DIALECTS.values():
        _add_dialect(app, gateway, dialect)
    app.include_router(status_routes(gateway))
    app.include_router(job_routes(gateway))
    app.include_router(conversation_routes(gateway.conversations))
    app.include_router(controller_routes(gateway))
    app.include_router(file_routes(gateway.link, settings))
    app.include_router(batch_routes(gateway.link, settings))
    app.include_router(metrics_routes(gateway.link))
    app.include_router(page_routes())
    if settings.checks_keys:
        app.add_middleware(KeyCheck, keyring, _refuse_at)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=settings.cors_methods or ["*"],
            allow_headers=settings.cors_headers or ["*"],
            allow_credentials=settings.cors_credentials,
            expose_headers=["x-request-id", "request-id", "retry-after", "location"],
        )
    for kind in (RequestError, RedisUnavailableError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    return app


def _add_dialect(app: FastAPI, gateway: Gateway, dialect: Dialect) -> None:
    async def generate(request: Request) -> Response:
        try:
            body = await read_json(request, gateway.settings.max_body_bytes) | request.path_params
            if dialect.expand:
                body = await dialect.expand(body, partial(gateway.conversations.read, owner=key_of(request).id))
            return Exchange(gateway, dialect, request, body)
        except RequestError as error:
            return dialect.refuse(error.failure, request.headers, {})

    app.post(dialect.path, name=dialect.name, tags=["Generation"], openapi_extra=_describe(dialect))(generate)
    for path in dialect.other_paths:
        app.post(path, include_in_schema=False)(generate)


def _describe(dialect: Dialect) -> dict[str, Any]:
    def holding(description: str, whole: type, streamed: type | None = None) -> dict[str, Any]:
        shapes = {"application/json": whole} | ({"text/event-stream": streamed} if streamed else {})
        content = {kind: {"schema": {"$ref": _REFERENCE.format(model=one.__name__)}} for kind, one in shapes.items()}
        return {"description": description, "content": content}

    return {
        "parameters": [
            {"name": name, "in": "header", "description": text, "schema": {"type": "string"}}
            for name, text in HEADERS.items()
        ],
        "requestBody": holding("The request.", dialect.request) | {"required": True},
        "responses": {
            "200": holding("The reply.", dialect.reply_schema, dialect.event_schema),
            "202": holding("With Prefer: respond-async.", JobStatus),
            "4XX": holding("The request is at fault.", ErrorBody),
            "5XX": holding("The server is at fault.", ErrorBody),
        },
    }


def _refuse_at(path: str, failure: Failure, headers: Headers) -> Response:
    return dialect_at(path).refuse(failure, headers, {"www-authenticate": "Bearer"})


async def _on_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(failure_of(error), headers_of(error))
    code = Code.METHOD_NOT_ALLOWED if error.status_code == 405 else Code.NOT_FOUND
    message = f"There is no route {request.method} {request.url.path[:200]}; /docs lists those there are."
    return error_response(Failure(code, message), dict(error.headers or {}))
