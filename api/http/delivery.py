"""The headers with which a client asks for its reply later, or comes back for the rest of it."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request

from api.http.access import api_key_of, secrets_of
from api.jobs.follow import new_job_id
from shared.blobs import encode_blob
from shared.chunks import Head
from shared.errors import Code, RequestError
from shared.queue.job_queue import Retention
from shared.settings import GatewaySettings

HEADERS = {
    "Idempotency-Key": "The same request with the same key attaches to the same job, on any gateway.",
    "Last-Event-ID": "With Idempotency-Key: resume a stream after this event.",
    "Prefer": "`respond-async` returns 202 and the job's address at once. With Idempotency-Key, "
    "`mark-workers` adds a comment to a stream for each worker that has a part in it. "
    "`timings` ends a stream with where its time went.",
    "traceparent": "The W3C trace that this request's spans are part of, if the gateway sends traces.",
}
_MAX_IDEMPOTENCY_KEY = 255


def preferences(headers: Headers) -> set[str]:
    return {part.partition(";")[0].strip().lower() for part in ",".join(headers.getlist("prefer")).split(",")}


def caller_of(request: Request) -> object:
    """Even where no API key is checked, the one that is sent tells clients apart."""
    return api_key_of(request).id or secrets_of(request.headers)


def job_id_of(caller: object, idempotency_key: str) -> str:
    """With the caller in it, one client cannot reach another's job by choosing the same key."""
    return short_hash([caller, idempotency_key])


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
            digest=(_large_hash if is_large else short_hash)(request) if key else None,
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


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=encode_blob).encode()).hexdigest()[:32]


def _large_hash(value: object) -> str:
    """The same as `short_hash`, by the slower encoder that lets other threads run."""
    digest = hashlib.sha256()
    for part in json.JSONEncoder(sort_keys=True, default=encode_blob).iterencode(value):
        digest.update(part.encode())
    return digest.hexdigest()[:32]
