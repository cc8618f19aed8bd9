"""Puts the gateway's routes together."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.telemetry import TelemetryConfig
from pydantic import TypeAdapter
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from api.batches.routes import batch_routes, file_routes
from api.dialects import dialect_at, dialects, modules
from api.dialects.base import Dialect, StreamedReply
from api.gateway import Gateway
from api.http.access import REFRESH_EVERY, KeyCheck, Keyring
from api.http.body import Intake
from api.http.budget import Lanes
from api.http.errors import failure_of, headers_of
from api.http.exchange import HEADERS, ID_HEADERS, Recorder, endpoint
from api.page import page_routes
from api.routes.admin import admin_routes
from api.routes.jobs import JobStatus, job_routes
from api.routes.metrics import metrics_routes, report_refusals
from api.routes.status import status_routes
from api.tracing import tracer_from_environment
from shared.errors import Code, Failure, RedisCallError, RequestError
from shared.models.folder import watch_models_dir
from shared.request_record import TIMING_HEADERS

_REFERENCE = "#/components/schemas/{model}"
_JSON = "application/json"
# FastAPI's own would repeat the spans of api/tracing/, and looks for a provider on every request.
_NO_TELEMETRY: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The dialects read and write their own bodies, so their schemas are needed only now, and not at start."""
        document = super().openapi()
        shapes = dict.fromkeys(
            shape
            for dialect in dialects().values()
            for shape in (
                dialect.request,
                dialect.reply_schema,
                dialect.event_schema,
                dialect.error_schema,
                dialect.error_reply_schema,
            )
            if shape
        )
        # All in one call, which tells apart the classes that several dialects have under one name.
        schemas, shared = TypeAdapter.json_schemas(
            [(shape, "validation", TypeAdapter(shape)) for shape in shapes], ref_template=_REFERENCE
        )
        named = {shape.__name__: schema for (shape, _), schema in schemas.items()}
        document["components"]["schemas"] |= named | shared["$defs"]
        return document


def create_app(gateway: Gateway) -> FastAPI:
    settings, keyring = gateway.settings, Keyring(gateway.link, gateway.settings)
    tracer = tracer_from_environment()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        gateway.duties.start(watch_models_dir(gateway.link, settings))
        gateway.duties.repeat(keyring.refresh, REFRESH_EVERY)
        gateway.duties.repeat(lambda: report_refusals(gateway.link), 1)
        async with gateway.running():
            yield
        if tracer:
            await tracer.close()

    app = _App(title="Baton", version=version("baton-llm"), lifespan=lifespan, redoc_url=None, telemetry=_NO_TELEMETRY)
    for dialect in dialects().values():
        generate = endpoint(gateway, dialect)
        app.post(dialect.path, name=dialect.name, tags=["Generation"], openapi_extra=_describe(dialect))(generate)
        for path in dialect.other_paths:
            app.post(path, include_in_schema=False)(generate)
    app.include_router(status_routes(gateway))
    app.include_router(job_routes(gateway))
    for module in modules():
        if hasattr(module, "routes"):
            app.include_router(module.routes(gateway))
    app.include_router(file_routes(gateway.link, settings))
    app.include_router(batch_routes(gateway.link, settings))
    app.include_router(admin_routes(gateway))
    app.include_router(metrics_routes(gateway.link))
    app.include_router(page_routes())
    app.add_middleware(Intake, Lanes(settings), settings.body_timeout)
    if settings.checks_keys:
        app.add_middleware(KeyCheck, keyring, _refuse_at)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=settings.cors_methods or ["*"],
            allow_headers=settings.cors_headers or ["*"],
            allow_credentials=settings.cors_credentials,
            expose_headers=[*ID_HEADERS, *TIMING_HEADERS, "retry-after", "location"],
        )
    for kind in (RequestError, RedisCallError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    # `add_middleware` would leave it inside the handler of unexpected errors.
    trace = tracer.trace if tracer else None
    app.middleware_stack = Recorder(app.build_middleware_stack(), checks_keys=settings.checks_keys, trace=trace)
    return app


def _describe(dialect: Dialect) -> dict[str, Any]:
    def content(media_type: str, *shapes: type | None) -> dict[str, Any]:
        references = [{"$ref": _REFERENCE.format(model=shape.__name__)} for shape in shapes if shape]
        return {media_type: {"schema": {"anyOf": references} if references[1:] else references[0]}}

    reply_type = "*/*" if dialect.reply_schema is bytes else _JSON
    replies = content(reply_type, dialect.reply_schema, dialect.error_reply_schema)
    if dialect.event_schema and issubclass(dialect.reply, StreamedReply):
        replies |= content(dialect.reply.media_type, dialect.event_schema, dialect.error_reply_schema)
    return {
        "parameters": [
            {"name": name, "in": "header", "description": text, "schema": {"type": "string"}}
            for name, text in HEADERS.items()
        ]
        + [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"\{(\w+)", dialect.path)
        ],
        "requestBody": {
            "description": "The request.",
            "content": content(dialect.request.media_type, dialect.request),
            "required": True,
        },
        "responses": {
            "200": {"description": "The reply.", "content": replies},
            "202": {"description": "With Prefer: respond-async.", "content": content(_JSON, JobStatus)},
            "4XX": {"description": "The request is at fault.", "content": content(_JSON, dialect.error_schema)},
            "5XX": {"description": "The server is at fault.", "content": content(_JSON, dialect.error_schema)},
        },
    }


def _refuse_at(path: str, failure: Failure, headers: Headers) -> Response:
    return dialect_at(path).refuse(failure, headers, {"www-authenticate": "Bearer"})


async def _on_error(request: Request, error: Exception) -> Response:
    refuse = dialect_at(request.scope["path"]).refuse
    if not isinstance(error, HTTPException):
        return refuse(failure_of(error), request.headers, headers_of(error))
    code = Code.METHOD_NOT_ALLOWED if error.status_code == 405 else Code.NOT_FOUND
    message = f"There is no route {request.method} {request.url.path[:200]}; /docs lists those there are."
    return refuse(Failure(code, message), request.headers, dict(error.headers or {}))
