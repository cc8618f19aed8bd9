"""Puts the gateway's routes together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.telemetry import TelemetryConfig
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from api.batches.routes import batch_routes, file_routes
from api.dialects import dialect_at, dialects, modules
from api.gateway import Gateway
from api.http.access import REFRESH_EVERY, KeyCheck, Keyring
from api.http.body import Intake
from api.http.budget import Lanes
from api.http.errors import failure_of, headers_of
from api.http.exchange import ID_HEADERS, Recorder, endpoint
from api.page import page_routes
from api.reference.document import DocumentedApp
from api.reference.routes import reference_routes
from api.routes.admin import admin_routes
from api.routes.jobs import job_routes
from api.routes.metrics import metrics_routes, report_refusals
from api.routes.status import model_routes, status_routes
from api.tracing import tracer_from_environment
from shared.errors import Code, Failure, RedisCallError, RequestError
from shared.models.folder import watch_models_dir
from shared.request_record import TIMING_HEADERS

# FastAPI's own would repeat the spans of api/tracing/, and looks for a provider on every request.
_NO_TELEMETRY: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False}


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

    app = DocumentedApp(
        title="Baton", version=version("baton-llm"), lifespan=lifespan, openapi_url=None, telemetry=_NO_TELEMETRY
    )
    app.checks_keys = settings.checks_keys
    for dialect in dialects().values():
        generate = endpoint(gateway, dialect)
        app.post(dialect.path, name=dialect.name, tags=[dialect.tag])(generate)
        for path in dialect.other_paths:
            app.post(path, include_in_schema=False)(generate)
    app.include_router(status_routes(gateway))
    app.include_router(model_routes(gateway))
    app.include_router(job_routes(gateway))
    for module in modules():
        if hasattr(module, "routes"):
            app.include_router(module.routes(gateway))
    app.include_router(file_routes(gateway.link, settings))
    app.include_router(batch_routes(gateway.link, settings))
    app.include_router(admin_routes(gateway))
    app.include_router(metrics_routes(gateway.link))
    app.include_router(reference_routes(app, gateway))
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


def _refuse_at(path: str, failure: Failure, headers: Headers) -> Response:
    return dialect_at(path).refuse(failure, headers, {"www-authenticate": "Bearer"})


async def _on_error(request: Request, error: Exception) -> Response:
    refuse = dialect_at(request.scope["path"]).refuse
    if not isinstance(error, HTTPException):
        return refuse(failure_of(error), request.headers, headers_of(error))
    code = Code.METHOD_NOT_ALLOWED if error.status_code == 405 else Code.NOT_FOUND
    message = f"There is no route {request.method} {request.url.path[:200]}; /docs lists those there are."
    return refuse(Failure(code, message), request.headers, dict(error.headers or {}))
