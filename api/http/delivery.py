"""How a client wants its reply: now or later, and whether it may come back for it. Its headers say so."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers

from api.http.streaming import EventId, cannot_resume
from api.jobs.follow import Terms, key_reused, new_job_id
from api.jobs.stored import StoredJob
from shared.errors import Code, RequestError
from shared.queue import scripts
from shared.settings import GatewaySettings

HEADERS = {
    "Idempotency-Key": "The same request with the same key attaches to the same job, on any gateway.",
    "Last-Event-ID": "With Idempotency-Key: resume a stream after this event.",
    "Prefer": "`respond-async` returns 202 and the job's address at once. With Idempotency-Key, "
    "`mark-workers` adds a comment to a stream for each worker that has a part in it.",
}
_MAX_KEY_LENGTH = 255


@dataclass(frozen=True)
class Delivery:
    job_id: str
    # Of the request, if it has an Idempotency-Key.
    digest: str | None
    resume_after: EventId | None
    is_async: bool
    marks_workers: bool

    @classmethod
    def of(cls, headers: Headers, caller: object, request: Any, *, is_streamed: bool) -> "Delivery":
        asked = {part.partition(";")[0].strip().lower() for part in ",".join(headers.getlist("prefer")).split(",")}
        key, last_event_id = headers.get("idempotency-key", ""), headers.get("last-event-id") if is_streamed else None
        if "respond-async" in asked and is_streamed:
            raise RequestError(Code.INVALID_REQUEST, "stream: Prefer: respond-async cannot be streamed.", "stream")
        if len(key) > _MAX_KEY_LENGTH:
            raise RequestError(Code.INVALID_REQUEST, f"Idempotency-Key is over {_MAX_KEY_LENGTH} characters long.")
        if last_event_id and not key:
            raise RequestError(Code.INVALID_REQUEST, "Last-Event-ID needs the Idempotency-Key of the first request.")
        return cls(
            # With the caller in it, one client cannot reach another's job by choosing the same key.
            job_id=short_hash([caller, key]) if key else new_job_id(),
            digest=short_hash(request) if key else None,
            resume_after=EventId.parse(last_event_id) if last_event_id else None,
            is_async="respond-async" in asked,
            marks_workers="mark-workers" in asked,
        )

    def terms(self, settings: GatewaySettings) -> Terms:
        keep_ms = max(int(settings.result_ttl * 1000), 1)
        if self.is_async:
            return Terms(max(keep_ms, int(settings.job_ttl * 1000)), keep_ms, self.digest)
        if self.digest:  # The grace counts from the client's leaving, which may be a renewal's interval after the last.
            return Terms(int((settings.resume_grace + settings.job_ttl / 3) * 1000), keep_ms, self.digest)
        return Terms(int(settings.job_ttl * 1000))

    async def confirm(self, earlier: StoredJob | None, model: str, terms: Terms) -> None:
        """Raise unless the job that already has this id is this request's, and holds what the client has seen."""
        if earlier and earlier.model != model:
            raise key_reused()
        if not self.resume_after:
            return
        if not earlier:
            raise cannot_resume()
        seen = self.resume_after.head._asdict()
        status, *_ = await scripts.ensure(earlier.link, model, job=earlier.id, probe=True, **seen, **vars(terms))
        if status == b"mismatch":
            raise key_reused()
        if status in (b"behind", b"conflict"):
            raise cannot_resume()


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
