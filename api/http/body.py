"""Reads a request's body, JSON or a form, within limits of size, time and memory, and words what is wrong."""

import asyncio
import codecs
import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from api.http.budget import SMALL_BYTES, DiskRoom, Lane, Lanes
from api.http.large_json import MAX_NESTING as MAX_NESTING
from api.http.large_json import parse_in_slices
from shared.api_keys import ANYONE
from shared.errors import Code, RequestError
from shared.system.spool import Spool

FORM_BYTES = 64 * 1024  # Room for what surrounds the files in a form.
_PROGRESS_BYTES = 16 * 1024
# The native parser makes this many values in some tens of milliseconds.
_VALUES_AT_ONCE = 250_000
# A bounded run of sound JSON text, so that no one match holds the GIL for long; then any lone surrogate that ends it.
_ESCAPES = re.compile(
    rb"(?:[^\\]{1,1024}+|\\ud[89ab]..\\ud[c-f]..|\\(?!ud[89a-f]).){0,1024}+(\\ud[89a-f][0-9a-f]{2}(?!(?<=[89ab]..)\\ud[c-f]))?",
    re.IGNORECASE | re.DOTALL,
)

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)


def refusal(field: str, problem: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{field}: {problem}.", field)


def too_large(max_bytes: int) -> RequestError:
    return RequestError(Code.REQUEST_TOO_LARGE, f"The request body is over the limit of {max_bytes} bytes.")


class Share:
    """One request's part of the gateway's budget. A small request has none, and does its work on the event loop."""

    def __init__(self, lanes: Lanes | None = None, body_timeout: float | None = None, owner: str = "") -> None:
        """`owner` is the id of the request's API key."""
        self.lanes, self.body_timeout, self.owner = lanes, body_timeout, owner
        self._lane: Lane | None = None
        self.size = 0
        self._holders = 1

    @property
    def is_taken(self) -> bool:
        return self._lane is not None

    @property
    def keeps_others_waiting(self) -> bool:
        return bool(self._lane and self.size and self._lane.memory.is_waited_for)

    async def take(self, size: int, *, is_form: bool = False) -> None:
        """Wait for room. A request that has some already takes more at once, or two might wait for each other."""
        if self._lane:
            self.resize(self.size + size)
        elif self.lanes:
            lane = self.lanes.of(size, is_form=is_form)
            await lane.memory.take(size, self.owner)
            self._lane, self.size = lane, size

    def resize(self, size: int) -> None:
        if self._lane:
            self._lane.memory.give_back(self.size - size, self.owner)
            self.size = size

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """For work that grows with the request. No single native call in it may take long, as that holds the GIL."""
        if not self._lane:
            return work(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._lane.thread, work, *arguments)

    def hold(self) -> None:
        """Keep it until one more `release`."""
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.resize(0)


class Intake:
    """Gives each request a share, and takes it back however the request ends."""

    def __init__(self, app: ASGIApp, lanes: Lanes, body_timeout: float) -> None:
        self._app, self._lanes, self._body_timeout = app, lanes, body_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["share"] = share = Share(self._lanes, self._body_timeout, scope.get("api_key", ANYONE).id)
        try:
            await self._app(scope, receive, send)
        finally:
            share.release()


def share_of(request: Request) -> Share:
    share: Share = request.scope["share"]
    return share


async def _stream_body(request: Request, max_bytes: int, slack: int = 0) -> AsyncGenerator[bytes]:
    size = 0
    if int(request.headers.get("content-length", 0)) > max_bytes + slack:
        raise too_large(max_bytes)
    timeout = share_of(request).body_timeout or math.inf
    time_left, has_more = timeout, True
    while has_more:
        asked_at = time.monotonic()
        try:
            async with asyncio.timeout(time_left):
                message = await request.receive()
        except TimeoutError:
            problem = f"The request body stalled: under {_PROGRESS_BYTES} bytes of it came in {timeout:g} s."
            raise RequestError(Code.INVALID_REQUEST, problem, headers={"connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise RequestError(Code.INVALID_REQUEST, "The connection closed before the body had arrived.")
        part, has_more = message.get("body", b""), message.get("more_body", False)
        # Only time spent waiting for the client counts against it.
        has_progressed = (size + len(part)) // _PROGRESS_BYTES > size // _PROGRESS_BYTES
        time_left = timeout if has_progressed else time_left - (time.monotonic() - asked_at)
        if (size := size + len(part)) > max_bytes + slack:
            raise too_large(max_bytes)
        yield part


async def read_json(request: Request, max_bytes: int, schema: Any = Any) -> dict[str, Any]:
    """What `schema` ignores may be left out of a large body."""
    share, spool, subject = share_of(request), Spool(), "The request body"
    room, largest = None, int(request.headers.get("content-length", max_bytes))
    try:
        async for part in _stream_body(request, max_bytes):
            spool.append(part)
            if len(spool) > SMALL_BYTES and share.lanes:
                room = room or DiskRoom(share.lanes, share.owner, largest)
                await room.grow_to(len(spool))
        if room:
            await share.take(len(spool))
        return await share.run(lambda: parse_object(spool.read(), subject, schema))
    finally:
        if room:
            room.release()


@asynccontextmanager
async def read_form(request: Request, max_bytes: int, max_files: int, max_fields: int) -> AsyncIterator[FormData]:
    """The parser keeps a large file on disk."""
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        raise refusal("file", "The request must be multipart/form-data")
    share, largest = share_of(request), int(request.headers.get("content-length", max_bytes))
    room = DiskRoom(share.lanes, share.owner, largest) if share.lanes else None

    async def body() -> AsyncGenerator[bytes]:
        size = 0
        async for part in _stream_body(request, max_bytes, slack=FORM_BYTES):
            if (size := size + len(part)) > SMALL_BYTES and room:
                await room.grow_to(size)
            yield part

    async with AsyncExitStack() as leaving:
        if room:
            leaving.callback(room.release)
        try:
            form = await MultiPartParser(request.headers, body(), max_files=max_files, max_fields=max_fields).parse()
        except (MultiPartException, ValueError) as error:
            raise refusal("file", f"The form cannot be read: {str(error).rstrip('.')}") from None
        leaving.push_async_callback(form.close)
        yield form


def parse_object(content: bytes, subject: str, schema: Any = Any) -> dict[str, Any]:
    try:
        parsed = _parse(_as_utf8(content), schema)
    except ValueError as error:
        problem = f"is nested over {MAX_NESTING} levels deep" if "recursion" in str(error) else f"is not JSON: {error}"
        raise RequestError(Code.INVALID_REQUEST, f"{subject} {problem}.") from None
    if not isinstance(parsed, dict):
        raise RequestError(Code.INVALID_REQUEST, f"{subject} must be a JSON object.")
    return parsed


def _parse(content: bytes, schema: Any) -> Any:
    is_dense = len(content) > _VALUES_AT_ONCE and sum(map(content.count, b",[{")) > _VALUES_AT_ONCE
    try:
        return parse_in_slices(content, schema) if is_dense else from_json(content, allow_inf_nan=False)
    except ValueError as error:
        if "hex escape" not in str(error) or (mended := _without_lone_surrogates(content)) == content:
            raise
    return _parse(mended, schema)


def _without_lone_surrogates(content: bytes) -> bytes:
    """JavaScript cuts strings between the halves of an emoji, and writes the half that is left as an escape."""
    return _ESCAPES.sub(lambda found: found[0][:-6] + rb"\ufffd" if found[1] else found[0], content)


def whole_number(text: str) -> int:
    """From a form or a query string; 0 if it is none. Digits past the twelfth make no difference to any limit."""
    return int(text.lstrip("0")[:12] or 0) if text.isascii() and text.isdigit() else 0


def _as_utf8(content: bytes) -> bytes:
    """`curl -d @file` sends a file as it was saved, and Windows tools save a byte order mark, or UTF-16."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace").encode()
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
            # As in {"type": "function", "function": {}}.
            if is_tag and not is_last and isinstance(value.get(step), dict):
                is_tag = location[number] in value
            if (step in value and not is_tag) or (is_last and re.fullmatch(r"[a-z_]+", step)):
                name, value = f"{name}.{step[:64]}", value.get(step)
            elif is_tag:
                value = value | {"type": None}
    return name.lstrip(".")
