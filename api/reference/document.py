"""The OpenAPI document. It is the same for every caller, and says nothing of the fleet."""

import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute, RouteContext, iter_route_contexts
from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from api.dialects import dialects
from api.dialects.base import Dialect, StreamedReply
from api.http.access import OPEN_PATHS
from api.http.exchange import HEADERS
from api.jobs.status import JobStatus
from api.reference.declare import JSON, Body, body_of, parameters
from api.reference.schemas import DescribedSchemas, docstring_of

Object = dict[str, Any]

_INTRODUCTION = """\
Baton serves models through the APIs of OpenAI, Anthropic, Ollama and others. Point a client at this address, with \
`/v1` after it for OpenAI's.

If the server runs with `--auth`, send an API key as `Authorization: Bearer KEY` or in `x-api-key`. \
`baton keys add NAME` makes one.

In a request for a model, null is the same as leaving a field out, and unknown fields have no effect. A field that \
would change the answer, and that Baton cannot honour, gets a 400 that names it."""

_ADMINS = "It needs an admin key, or without `--auth` a caller on the gateway's own machine."
# In the order in which they are shown.
_TAGS = {
    "Text": "Chat, continue a text, fill in code, and count tokens.",
    "Responses": "OpenAI's Responses API.",
    "Messages": "Anthropic's Messages API.",
    "Retrieval": "Embeddings, and the ranking of documents.",
    "Audio": "Text to speech, and speech to text.",
    "Images": "Draw and edit pictures.",
    "Models": "The models that you may use.",
    "Jobs": "Follow or cancel a request, such as one that was sent with `Prefer: respond-async`.",
    "Batches": "Run a file of requests in the background.",
    "Status": "Health checks, the fleet's state, and metrics.",
    "Admin: models": f"Add, change and remove models. {_ADMINS}",
    "Admin: keys": f"Make, limit and revoke API keys. {_ADMINS}",
    "Admin: activity": f"Usage, the record of changes, and every key's batches and jobs. {_ADMINS}",
    "Ollama": "The routes that Ollama's clients call.",
    "FastChat": "The routes of FastChat's controller and workers.",
}
_KEY = {"type": "http", "scheme": "bearer", "description": "An API key. It may be sent in `x-api-key` instead."}
_ERRORS = {"4XX": "The request is at fault.", "5XX": "The server is at fault.", "503": "The server cannot answer now."}


class DocumentedApp(FastAPI):
    checks_keys = False

    def openapi(self) -> Object:
        """It is built when it is first asked for, so that it costs a gateway's start nothing."""
        self.openapi_schema = self.openapi_schema or _build(self)
        return self.openapi_schema


class _Content(NamedTuple):
    """A request's or a reply's body of one media type, whose schema has yet to be filled in."""

    place: Object
    # It is any of these.
    shapes: list[Any]
    mode: JsonSchemaMode


def _build(app: DocumentedApp) -> Object:
    tags = [{"name": name, "description": text} for name, text in _TAGS.items()]
    document = get_openapi(
        title=app.title, version=app.version, description=_INTRODUCTION, tags=tags, routes=app.routes
    )
    by_path, contents = {dialect.path: dialect for dialect in dialects().values()}, list[_Content]()
    for route, operation in _operations(app, document):
        dialect = by_path.get(route.path or "")
        contents += _describe_dialect(operation, dialect) if dialect else _describe_route(operation, route)
        _take_summary(operation)
        if app.checks_keys and not OPEN_PATHS.fullmatch(route.path or ""):
            operation.setdefault("security", [{"key": []}])
    document["components"] = {"schemas": _fill_in(contents), "securitySchemes": {"key": _KEY}}
    return document


def _operations(app: FastAPI, document: Object) -> Iterator[tuple[RouteContext, Object]]:
    for route in iter_route_contexts(app.routes):
        if isinstance(route.original_route, APIRoute) and route.include_in_schema:
            for method in route.methods or ():
                yield route, document["paths"][route.path_format][method.lower()]


def _describe_dialect(operation: Object, dialect: Dialect) -> Iterator[_Content]:
    request, in_reply = dialect.request, dialect.error_reply_schema
    # What is in the path joins the body's fields.
    in_path = {name: docstring_of(request, name) for name in re.findall(r"\{(\w+)", dialect.path)}
    operation["parameters"] = parameters("header", HEADERS)["parameters"] + parameters("path", in_path)["parameters"]
    operation["description"] = inspect.cleandoc(request.__doc__ or "")
    yield _request_body(operation, Body(request, request.media_type))

    operation["responses"] = replies = {
        "200": {"description": "The reply."},
        "202": {"description": "With `Prefer: respond-async`: the job, to be read later."},
        **{status: {"description": _ERRORS[status]} for status in ("4XX", "5XX")},
    }
    yield _content(replies["200"], "*/*" if dialect.reply_schema is bytes else JSON, dialect.reply_schema, in_reply)
    if dialect.event_schema and issubclass(dialect.reply, StreamedReply):
        yield _content(replies["200"], dialect.reply.media_type, dialect.event_schema, in_reply)
    yield _content(replies["202"], JSON, JobStatus)
    yield from (_content(replies[status], JSON, dialect.error_schema) for status in ("4XX", "5XX"))


def _describe_route(operation: Object, route: RouteContext) -> Iterator[_Content]:
    """FastAPI has made schemas for its replies, but without their fields' docstrings."""
    if body := body_of(route.endpoint):
        yield _request_body(operation, body)
    shapes = {str(status): reply.get("model") for status, reply in route.responses.items()}
    shapes[str(route.status_code or 200)] = route.response_model
    for status, shape in shapes.items():
        reply = operation["responses"][status]
        reply["description"] = _ERRORS.get(status, "The reply.")
        if shape:
            yield _content(reply, JSON, shape, mode="serialization")


def _request_body(operation: Object, body: Body) -> _Content:
    operation["requestBody"] = {"required": body.is_required}
    return _content(operation["requestBody"], body.media_type, body.schema)


def _content(owner: Object, media_type: str, *shapes: Any, mode: JsonSchemaMode = "validation") -> _Content:
    return _Content(owner.setdefault("content", {}).setdefault(media_type, {}), list(filter(None, shapes)), mode)


def _take_summary(operation: Object) -> None:
    """A docstring's first sentence is the route's title."""
    if text := " ".join(operation.get("description", "").split()):
        title, _, operation["description"] = text.partition(". ")
        operation["summary"] = title.removesuffix(".")


def _fill_in(contents: list[_Content]) -> Object:
    """Gives the schemas that they refer to. One call makes them all, and so tells apart classes of the same name."""
    wanted = dict.fromkeys((shape, content.mode) for content in contents for shape in content.shapes)
    schemas, shared = TypeAdapter.json_schemas(
        [(shape, mode, TypeAdapter(shape)) for shape, mode in wanted],
        ref_template="#/components/schemas/{model}",
        schema_generator=DescribedSchemas,
    )
    for place, shapes, mode in contents:
        choices = [schemas[shape, mode] for shape in shapes]
        place["schema"] = {"anyOf": choices} if choices[1:] else choices[0]
    named: Object = shared["$defs"]
    return named
