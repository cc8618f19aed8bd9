"""Reads a request's body, JSON or a form, within the limits, and words what is wrong with it."""

import codecs
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from shared.errors import Code, RequestError

MAX_NESTING = 200  # The parser's own limit.
FORM_BYTES = 64 * 1024  # Room for what surrounds the files in a form.

Body = TypeVar("Body", bound=BaseModel)


def refusal(field: str, problem: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{field}: {problem}.", field)


async def _stream_body(request: Request, max_bytes: int, slack: int = 0) -> AsyncGenerator[bytes]:
    too_large, size = f"The request body is over the limit of {max_bytes} bytes.", 0
    if int(request.headers.get("content-length", 0)) > max_bytes + slack:
        raise RequestError(Code.REQUEST_TOO_LARGE, too_large)
    try:
        async for part in request.stream():
            if (size := size + len(part)) > max_bytes + slack:
                raise RequestError(Code.REQUEST_TOO_LARGE, too_large)
            yield part
    except ClientDisconnect:
        raise RequestError(Code.INVALID_REQUEST, "The connection closed before the body had arrived.") from None


async def read_json(request: Request, max_bytes: int) -> dict[str, Any]:
    return parse_object(b"".join([part async for part in _stream_body(request, max_bytes)]), "The request body")


@asynccontextmanager
async def read_form(request: Request, max_bytes: int, max_files: int, max_fields: int) -> AsyncIterator[FormData]:
    """The parser keeps a large file on disk."""
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        raise refusal("file", "The request must be multipart/form-data")
    body = _stream_body(request, max_bytes, slack=FORM_BYTES)
    try:
        form = await MultiPartParser(request.headers, body, max_files=max_files, max_fields=max_fields).parse()
    except (MultiPartException, ValueError) as error:
        raise refusal("file", f"The form cannot be read: {str(error).rstrip('.')}") from None
    try:
        yield form
    finally:
        await form.close()


def parse_object(content: bytes, subject: str) -> dict[str, Any]:
    try:
        parsed = from_json(_as_utf8(content), allow_inf_nan=False)
    except ValueError as error:
        problem = f"is nested over {MAX_NESTING} levels deep" if "recursion" in str(error) else f"is not JSON: {error}"
        raise RequestError(Code.INVALID_REQUEST, f"{subject} {problem}.") from None
    if not isinstance(parsed, dict):
        raise RequestError(Code.INVALID_REQUEST, f"{subject} must be a JSON object.")
    return parsed


def whole_number(text: str) -> int:
    """From a form or a query string; 0 if it is none. Digits past the twelfth make no difference to any limit."""
    return int(text.lstrip("0")[:12] or 0) if text.isascii() and text.isdigit() else 0


def _as_utf8(content: bytes) -> bytes:
    """`curl -d @file` sends a file as it was saved, and Windows tools save a byte order mark, or UTF-16."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16").encode()
    return content.removeprefix(codecs.BOM_UTF8)


def validate(schema: type[Body], parsed: dict[str, Any]) -> Body:
    try:
        return schema.model_validate(parsed)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        field = _field_name(first["loc"], parsed)
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise refusal(field, problem) from None


def _field_name(location: tuple[int | str, ...], value: Any) -> str:
    """pydantic puts the name of a union's branch among the steps. A step is a field's if the body has it, or if it is
    the last and looks like one, since a field may be at fault for being absent."""
    name = ""
    for number, step in enumerate(location, 1):
        if isinstance(step, int):
            name += f"[{step}]"
            value = value[step] if isinstance(value, list) else None
        elif isinstance(value, dict):
            is_last, is_tag = number == len(location), value.get("type") == step
            if (step in value and not is_tag) or (is_last and re.fullmatch(r"[a-z_]+", step)):
                name, value = f"{name}.{step[:64]}", value.get(step)
            elif is_tag:
                value = value | {"type": None}
    return name.lstrip(".")
