"""One request over HTTP: put on record, answered whole, as a stream or later, and cancelled if its client leaves."""

import asyncio
import hashlib
import json
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.dialects.base import SSE, Dialect, GenerationRequest, StreamedReply
from api.dialects.media.streamed_file import StreamedFile
from api.gateway import Gateway, Order, Submission, cannot_resume
from api.http.access import api_key_of, secrets_of
from api.http.body import refusal, share_of
from api.http.errors import failure_of, headers_of, json_response
from api.http.large_replies import reply_response
from api.jobs.follow import new_job_id
from api.jobs.status import describe_job, describe_stored
from api.jobs.stored import JobGoneError, StoredJob
from shared.api_keys import ANYONE
from shared.blobs import encode_blob
from shared.chunks import Chunk, Head, merge
from shared.errors import Code, Failure, RedisCallError, RequestError
from shared.queue.job_queue import Retention
from shared.request_record import CLIENT_LEFT, Polls, RequestRecord, current_record
from shared.settings import GatewaySettings
from shared.system.tasks import cancel
from shared.usage import end_user_of, named_user

HEADERS = {
    "Idempotency-Key": "The same request with the same key attaches to the same job, on any gateway.",
    "Last-Event-ID": "With Idempotency-Key: resume a stream after this event.",
    "Prefer": "`respond-async` returns 202 and the job's address at once. With Idempotency-Key, "
    "`mark-workers` adds a comment to a stream for each worker that has a part in it. "
    "`timings` ends a stream with where its time went.",
    "traceparent": "The W3C trace that this request's spans are part of, if the gateway sends traces.",
}
_MAX_IDEMPOTENCY_KEY = 255
# Proxies give up on a silent connection, so after this long a stream starts, or says that it is alive.
KEEP_ALIVE = 15.0
ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's name, and Anthropic's.
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class Recorder:
    """Gives every request a record and an id. It stands outside all else, so that it sees each refusal."""

    def __init__(self, app: ASGIApp, *, checks_keys: bool, trace: Callable[[RequestRecord], None] | None) -> None:
        self._app, self._unchecked, self._trace = app, None if checks_keys else ANYONE, trace
        self._polls = Polls()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        def send_and_note(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                if not record.id:
                    record.id = new_job_id()
                    ids = [(name.encode(), record.id.encode()) for name in ID_HEADERS]
                    message["headers"] = [*message.get("headers", ()), *ids]
            return send(message)

        record = scope["record"] = RequestRecord(scope["method"], scope["path"])
        record.hold()
        token = current_record.set(record)
        try:
            await self._app(scope, receive, send_and_note)
        finally:
            current_record.reset(token)
            record.api_key, record.client = scope.get("api_key", self._unchecked), (scope.get("client") or [None])[0]
            record.status = record.status or CLIENT_LEFT
            if self._polls.is_routine(record, scope["headers"]):
                record.level = logging.DEBUG
            elif self._trace:
                record.trace, record.headers = self._trace, scope["headers"]
                record.route, record.scheme = _route_of(scope), scope["scheme"]
            record.release()


def _route_of(scope: Scope) -> str | None:
    """With the prefixes of the routers that it is under, which a route does not know."""
    if not (own := getattr(scope.get("route"), "path_format", None)):
        return None
    return str(scope["path"].removesuffix(own.format(**scope.get("path_params", {}))) + own)


def endpoint(gateway: Gateway, dialect: Dialect) -> Callable[[Request], Awaitable[Response]]:
    async def generate(request: Request) -> Response:
        record: RequestRecord = request.scope["record"]
        try:
            body = await dialect.request.read(request, gateway.settings.max_body_bytes) | request.path_params
            record.note_asked(body.get("model"), end_user_of(body, request.headers, gateway.settings.api_keys))
            context = gateway.context_of(api_key_of(request), share_of(request))
            parsed, body = await dialect.request.parse(body, context)
            if parsed.stream and not issubclass(dialect.reply, StreamedReply):
                raise refusal("stream", "This route's reply cannot be streamed")
            if (reply := parsed.reply_without_job()) is not None:
                return json_response(reply)
            # An exchange makes a digest of the body, which takes long for a large one.
            return await context.share.run(Exchange, gateway, dialect, request, parsed, body)
        except RequestError as error:
            record.failure = error.failure.code
            return dialect.refuse(error.failure, request.headers, error.headers)

    return generate


class Exchange(Response):
    def __init__(
        self, gateway: Gateway, dialect: Dialect, http: Request, request: GenerationRequest, body: dict[str, Any]
    ) -> None:
        super().__init__()
        self._gateway, self._dialect, self._request, self._request_headers = gateway, dialect, request, http.headers
        self._record: RequestRecord = http.scope["record"]
        api_key, caller = api_key_of(http), caller_of(http)
        self._delivery = delivery = Delivery.of(
            http.headers, caller, [dialect.name, body], is_streamed=request.stream, is_large=share_of(http).is_taken
        )
        self._record.id, self._record.api_key = delivery.job_id, api_key
        self._order = Order(
            api_key,
            delivery.job_id,
            delivery.retention(gateway.settings),
            user=_short_hash([caller, named_user(body, http.headers)])[:16],
            resume_at=delivery.resume_after.head if delivery.resume_after else None,
            headers=dict.fromkeys(ID_HEADERS, delivery.job_id),
            share=share_of(http),
            end_user=self._record.end_user,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def serve() -> None:
            try:
                async with self._gateway.submit(self._dialect, self._request, self._order) as submission:
                    response = await self._answer(submission, send)
            except Exception as error:
                failure = failure_of(error)
                self._record.failure = failure.code
                headers = self._order.headers | self._record.timing_headers() | headers_of(error)
                response = self._dialect.refuse(failure, self._request_headers, headers)
            if response:
                await response(scope, receive, send)

        tasks = [asyncio.create_task(serve()), asyncio.create_task(until_client_leaves())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*(task for task in tasks if not task.done()))

    async def _answer(self, submission: Submission, send: Send) -> Response | None:
        """The response to send, or None if it has been streamed."""
        reply, headers = submission.reply, self._order.headers
        if self._delivery.is_async:
            return await self._detach(submission)
        if isinstance(reply, StreamedFile) and reply.is_raw:
            await self._stream_file(submission, send)
            return None
        if self._request.stream:
            assert isinstance(reply, StreamedReply)
            await EventStream(send, headers, reply, self._delivery, self._record).run(submission)
            return None
        body = await submission.rendered()
        headers = headers | self._record.timing_headers()
        if isinstance(body, bytes):
            return Response(body, 200, headers, reply.file_type)
        return reply_response(body, 200, headers)

    async def _detach(self, submission: Submission) -> Response:
        submission.is_detached, job_id, reader = True, self._order.job_id, submission.reader
        described = describe_job(job_id, reader.job, "queued")
        if reader.is_attached:  # A repeated request's job may have started, or ended.
            with suppress(JobGoneError, RedisCallError):  # It has been accepted, so its client needs its address.
                described = await describe_stored(StoredJob(reader.queue, job_id), submission.context)
        headers = {"location": f"/v1/jobs/{job_id}", "preference-applied": "respond-async"}
        return reply_response(described, 202, self._order.headers | headers)

    async def _stream_file(self, submission: Submission, send: Send) -> None:
        """The status waits for the first bytes. After them, a failure leaves the body without its last HTTP chunk and
        the connection is closed, which is how a client can tell."""
        has_started = False
        while True:
            chunks = await submission.reader.read()
            data, last = b"".join(blob.data for chunk in chunks for blob in chunk.blobs), chunks[-1]
            if last.error and not has_started:
                raise RequestError.of(last.error)
            if not (data or last.done):
                continue
            if not has_started:
                has_started = True
                headers = self._order.headers | _UNBUFFERED | {"content-type": submission.reply.file_type}
                await send(_start_of_stream(headers, self._record))
            self._record.failure = last.error.code if last.error else None
            await send({"type": "http.response.body", "body": data, "more_body": bool(last.error) or not last.done})
            if last.done:
                return


def _start_of_stream(headers: dict[str, str], record: RequestRecord) -> Message:
    named = headers | record.timing_headers(is_whole=False)
    encoded = [(name.encode(), value.encode()) for name, value in named.items()]
    return {"type": "http.response.start", "status": 200, "headers": encoded}


def preferences(headers: Headers) -> set[str]:
    return {part.partition(";")[0].strip().lower() for part in ",".join(headers.getlist("prefer")).split(",")}


class EventId(NamedTuple):
    """Names an event by its chunk and its place among that chunk's events, which are the same on every gateway."""

    head: Head
    number: int

    @classmethod
    def parse(cls, text: str) -> "EventId":
        if not (parts := re.fullmatch(r"([1-9][0-9]{0,8})-([0-9a-f]{8})-([0-9]{1,6})", text.strip())):
            raise RequestError(Code.CANNOT_RESUME, "Last-Event-ID is not the id of an event that Baton sent.")
        return cls(Head(int(parts[1]), int(parts[2], 16)), int(parts[3]))

    def __str__(self) -> str:
        return f"{self.head.seq}-{self.head.checksum:08x}-{self.number}"


@dataclass(frozen=True)
class Delivery:
    """How a client wants its reply: now or later, and whether it may come back for it. Its headers say so."""

    job_id: str
    # Of the request, if it has an Idempotency-Key.
    digest: str | None
    resume_after: EventId | None
    is_async: bool
    marks_workers: bool
    ends_with_timings: bool = False

    @classmethod
    def of(
        cls, headers: Headers, caller: object, request: Any, *, is_streamed: bool, is_large: bool = False
    ) -> "Delivery":
        asked = preferences(headers)
        key, last_event_id = headers.get("idempotency-key", ""), headers.get("last-event-id") if is_streamed else None
        if "respond-async" in asked and is_streamed:
            raise RequestError(Code.INVALID_REQUEST, "stream: Prefer: respond-async cannot be streamed.", "stream")
        if len(key) > _MAX_IDEMPOTENCY_KEY:
            raise RequestError(Code.INVALID_REQUEST, f"Idempotency-Key is over {_MAX_IDEMPOTENCY_KEY} characters long.")
        if last_event_id and not key:
            raise RequestError(Code.INVALID_REQUEST, "Last-Event-ID needs the Idempotency-Key of the first request.")
        return cls(
            job_id=job_id_of(caller, key) if key else new_job_id(),
            digest=(_large_hash if is_large else _short_hash)(request) if key else None,
            resume_after=EventId.parse(last_event_id) if last_event_id else None,
            is_async="respond-async" in asked,
            marks_workers="mark-workers" in asked,
            ends_with_timings="timings" in asked,
        )

    def retention(self, settings: GatewaySettings) -> Retention | None:
        keep_ms = max(int(settings.result_ttl * 1000), 1)
        if self.is_async:
            return Retention(max(keep_ms, int(settings.job_ttl * 1000)), keep_ms, self.digest)
        if self.digest:  # The grace counts from the client's leaving, which may be a renewal's interval after the last.
            return Retention(int((settings.resume_grace + settings.job_ttl / 3) * 1000), keep_ms, self.digest)
        return None


class EventStream:
    def __init__(
        self, send: Send, headers: dict[str, str], reply: StreamedReply, delivery: Delivery, record: RequestRecord
    ) -> None:
        self._send, self._reply, self._record = send, reply, record
        self._headers = headers | {"content-type": reply.media_type} | _UNBUFFERED
        self._is_resumable = bool(delivery.digest) and reply.media_type == SSE
        self._resume_after, self._marks_workers = delivery.resume_after, delivery.marks_workers
        self._ends_with_timings = delivery.ends_with_timings
        self._has_started = self._has_written = self._is_ending = False
        # Events reach the client in the order in which they were numbered.
        self._writing = asyncio.Lock()

    async def run(self, submission: Submission) -> None:
        """The status is held back until a worker has answered, so that a refusal is a real HTTP error."""
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            while True:
                chunks = await submission.reader.read()
                last = chunks[-1]
                if last.error and not self._has_started and not any(chunk.choices for chunk in chunks):
                    raise RequestError.of(last.error)
                events = self._numbered(chunks) if self._is_resumable else self._merged(chunks)
                if last.done:
                    self._is_ending = True
                    await self._reply.keep(submission.context)  # First, as the client may go on from it at once.
                    await self._write(events + self._end(last.error), is_last=True)
                    return
                await self._write(events)
        except Exception as error:
            if not self._has_started:
                raise
            self._is_ending = True
            await self._write(self._end(failure_of(error)), is_last=True)
        finally:
            keeping_alive.cancel()

    def _end(self, error: Failure | None) -> bytes:
        self._record.failure = error.code if error else None
        if self._ends_with_timings:
            return self._reply.end_with_timings(error, self._record.timings_for_client())
        return self._reply.end(error)

    def _merged(self, chunks: list[Chunk]) -> bytes:
        """A client that lags gets fewer, larger events."""
        chunk = chunks[-1]
        if len(chunks) > 1:
            accepted = next((chunk.accepted for chunk in chunks if chunk.accepted), None)
            choices = merge(delta for chunk in chunks for delta in chunk.choices)
            chunk = msgspec.structs.replace(chunk, accepted=accepted, choices=choices)
        return b"".join(self._reply.events(chunk))

    def _numbered(self, chunks: list[Chunk]) -> bytes:
        """The reply is rendered from its start, and the events that the client already has are left out."""
        events, seen = [], self._resume_after
        for chunk in chunks:
            # Redis may lose the log after it has confirmed the event. Made again, the reply may differ, or be shorter.
            ends_short = seen and chunk.done and not chunk.error and chunk.seq < seen.head.seq
            if ends_short or (seen and chunk.seq == seen.head.seq and chunk.head != seen.head):
                raise cannot_resume()
            if chunk.accepted and self._marks_workers and (seen is None or chunk.seq > seen.head.seq):
                events.append(f": worker {self._record.worker_for_client(chunk.accepted.worker)}\n".encode())
            for number, event in enumerate(self._reply.events(chunk)):
                if seen is None or (chunk.seq, number) > (seen.head.seq, seen.number):
                    events.append(f"id: {EventId(chunk.head, number)}\n".encode() + event)
        return b"".join(events)

    async def _keep_alive(self) -> None:
        while True:
            self._has_written = False
            await asyncio.sleep(KEEP_ALIVE)
            if self._has_written or self._is_ending:
                continue
            # Every gateway must give the same events of a resumable stream, so a wait may add none to them.
            if sign := self._reply.keep_alive if self._is_resumable else self._reply.idle():
                await self._write(sign)

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        async with self._writing:
            if not self._has_started:
                self._has_started = True
                await self._send(_start_of_stream(self._headers, self._record))
            if data or is_last:
                self._has_written = True
                await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})


def caller_of(request: Request) -> object:
    """Even where no API key is checked, the one that is sent tells clients apart."""
    return api_key_of(request).id or secrets_of(request.headers)


def job_id_of(caller: object, idempotency_key: str) -> str:
    """With the caller in it, one client cannot reach another's job by choosing the same key."""
    return _short_hash([caller, idempotency_key])


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=encode_blob).encode()).hexdigest()[:32]


def _large_hash(value: object) -> str:
    """The same as `_short_hash`, by the slower encoder that lets other threads run."""
    digest = hashlib.sha256()
    for part in json.JSONEncoder(sort_keys=True, default=encode_blob).iterencode(value):
        digest.update(part.encode())
    return digest.hexdigest()[:32]
