"""What became of one request. Its line in the log, its client's timings and its trace all come from here."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Protocol

from shared.api_keys import ApiKey, redacted
from shared.chunks import Tally
from shared.errors import Code, Failure
from shared.jobs import Job
from shared.logs import as_word, log_fields
from shared.timeline import Timeline, now_ms

logger = logging.getLogger(__name__)

RawHeaders = Iterable[tuple[bytes, bytes]]

_DURATIONS = {f"{name}_ms": name for name in ("queue", "load", "first_token", "takeover", "total")}
_FACTS = {name: f"x-baton-{name.replace('_', '-')}" for name in ("worker", "cached_tokens", "takeovers")}
TIMING_HEADERS = ("server-timing", *_FACTS.values())
# The status that is logged for a client that left before it had one, as nginx does.
CLIENT_LEFT = 499
_LONGEST_TEXT = 200
_PROBED = re.compile(r"/|/(health|ready)z?|/metrics|/favicon\.ico|/page/[a-z]+\.[a-z]+")
_POLLED_BY_PAGE = ("/v1/fleet", "/v1/fleet/dead", "/v1/models", "/v1/admin/models")
_REPEAT_FAILED_POLL_AFTER = 60


class JobProgress(Protocol):
    """What a reader has learned of its job so far."""

    timeline: Timeline
    tally: Tally
    finish_reasons: list[str]


class RequestRecord:
    # These are known only of some requests, and only as they go on.
    status: int | None = None
    client: str | None = None
    # The code of the error that its client was given.
    failure: str | None = None
    asked_model: str | None = None
    end_user = ""
    job: Job | None = None
    progress: JobProgress | None = None
    reply_id: str | None = None
    job_outcome: str | None = None
    # When it began and ceased to wait for a fleet that had no model at all.
    routed_at = 0.0
    found_model_at: float | None = None
    # For its trace.
    trace: Callable[["RequestRecord"], None] | None = None
    trace_id: str | None = None
    route: str | None = None
    scheme: str | None = None
    headers: RawHeaders = ()

    def __init__(
        self, method: str, path: str, request_id: str = "", api_key: ApiKey | None = None, level: int = logging.INFO
    ) -> None:
        self.method, self.id, self.api_key, self.level = method, request_id, api_key, level
        self.path = _loggable(path)
        self.started_at = now_ms()
        self._holders = 0

    def hold(self) -> None:
        """Keep it open until one more `release`. An asynchronous job outlasts its response."""
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.finish()

    def note_asked(self, model: object, end_user: str) -> None:
        self.asked_model, self.end_user = model if isinstance(model, str) else None, end_user

    def note_routing(self) -> None:
        self.routed_at = now_ms()

    def note_wait_for_model(self) -> None:
        self.found_model_at = now_ms()

    def follow(self, job: Job, progress: JobProgress, reply_id: str) -> None:
        self.job, self.progress, self.reply_id = job, progress, reply_id

    @property
    def model(self) -> str | None:
        name = self.job.name if self.job else self.asked_model
        return _loggable(name) if name else None

    @property
    def outcome(self) -> str:
        if ended := self.failure or self.job_outcome:
            return ended
        return "client_left" if self.progress or self.status == CLIENT_LEFT else "completed"

    @property
    def has_attached(self) -> bool:
        """To a job that an earlier request made."""
        return self.progress is not None and self.progress.timeline.stored_at is None

    def timings(self) -> dict[str, Any]:
        """As far as they are known. But for `total_ms`, a request that attached to a job gets that job's."""
        now, timings = now_ms(), dict[str, Any]()
        load_ms = self.found_model_at - self.routed_at if self.found_model_at else 0
        if self.progress and (attempts := (timeline := self.progress.timeline).attempts):
            first = attempts[0]
            timings = {
                "worker": attempts[-1].worker,
                "queue_ms": round(first.claimed_at - first.queued_at - first.load_ms),
                "load_ms": round(load_ms + first.load_ms),
            }
            if timeline.first_output_at:
                # Stamps are whole milliseconds, which could put the first token after the end.
                since, latest = (timeline.queued_at, math.inf) if self.has_attached else (self.started_at, now)
                timings["first_token_ms"] = round(min(timeline.first_output_at, latest) - since)
                timings["cached_tokens"] = self.progress.tally.cached_tokens
            timings["takeovers"] = len(attempts) - 1
            if len(attempts) > 1:
                timings["takeover_ms"] = round(timeline.takeover_ms)
        elif self.progress or load_ms:
            wait_ms = max(now - self.progress.timeline.queued_at, 0) if self.progress else 0
            if self.outcome == Code.NO_WORKER:
                wait_ms, load_ms = 0, load_ms + wait_ms
            timings = {"queue_ms": round(wait_ms), "load_ms": round(load_ms)}
        timings["total_ms"] = round(now - self.started_at)
        return timings

    def worker_for_client(self, worker: str) -> str:
        assert self.api_key
        return self.api_key.worker_id(worker)

    def timings_for_client(self) -> dict[str, Any]:
        timings = self.timings()
        if "worker" in timings:
            timings["worker"] = self.worker_for_client(timings["worker"])
        return timings

    def timing_headers(self, *, is_whole: bool = True) -> dict[str, str]:
        """A stream's are sent before it has ended, so they leave out what may yet change."""
        timings = self.timings_for_client()
        if not is_whole:
            timings = {name: timings[name] for name in ("worker", "queue_ms", "load_ms") if "worker" in timings}
        headers = {header: str(timings[name]) for name, header in _FACTS.items() if name in timings}
        if durations := [f"{metric};dur={timings[name]}" for name, metric in _DURATIONS.items() if name in timings]:
            headers["server-timing"] = ", ".join(durations)
        return headers

    def finish(self) -> None:
        try:
            try:
                if self.trace:  # First, since it gives the line its trace_id.
                    self.trace(self)
            except Exception:
                logger.exception("A request could not be traced.")
            if logger.isEnabledFor(self.level):
                message = f"{as_word(self.method)} {as_word(self.path)} {self.status or '-'} {self.outcome}"
                fields = {"method": self.method, "path": self.path, "status": self.status, "outcome": self.outcome}
                log_fields(logger, self.level, message, fields, self._details())
        finally:
            # A task that the request started may keep this record long after, but must not keep a prompt.
            self.job = self.progress = self.asked_model = None
            self.headers = ()

    def _details(self) -> dict[str, Any]:
        api_key, progress = self.api_key, self.progress
        fields = {
            "request_id": self.id,
            "trace_id": self.trace_id,
            "client": self.client,
            "key_name": api_key and api_key.name,
            "key_id": api_key and api_key.id,
            "user": self.end_user,
            "model": self.model,
        }
        known: dict[str, Any] = {name: value for name, value in fields.items() if value}
        known |= self.timings()
        if progress and (attempts := progress.timeline.attempts):
            known["prompt_tokens"] = progress.tally.prompt_tokens
            known["completion_tokens"] = progress.tally.completion_tokens
            if len(attempts) > 1:
                known["taken_over_from"] = ",".join(attempt.worker for attempt in attempts[:-1])
        if self.has_attached:
            known["attached"] = True
        return known


current_record: ContextVar[RequestRecord | None] = ContextVar("current_record", default=None)


def note_failure(failure: Failure) -> None:
    """Only its code is kept: a message may quote the request."""
    if record := current_record.get():
        record.failure = failure.code


class Polls:
    """Tells the requests that are made every few seconds, which would bury all others in the log."""

    def __init__(self) -> None:
        self._failed_at: dict[tuple[str, int | None], float] = {}

    def is_routine(self, record: RequestRecord, headers: RawHeaders) -> bool:
        """One that fails is news, but only once a minute."""
        if record.method not in ("GET", "HEAD"):
            return False
        is_pages = record.path in _POLLED_BY_PAGE and any(name == b"x-baton-poll" for name, _ in headers)
        if not (is_pages or _PROBED.fullmatch(record.path)):
            return False
        if not record.failure:
            return True
        kind, now = (record.path.partition("/page/")[0], record.status), time.monotonic()
        if kind in self._failed_at and now - self._failed_at[kind] < _REPEAT_FAILED_POLL_AFTER:
            return True
        self._failed_at[kind] = now
        return False


def _loggable(text: str) -> str:
    return redacted(text[:_LONGEST_TEXT])
