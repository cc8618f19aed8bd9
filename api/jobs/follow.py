"""Follows one job to its end, whatever happens to workers or to Redis on the way."""

import asyncio
import logging
import math
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from api.http.errors import failure_of
from api.jobs.transcript import ForkError, Transcript
from api.results import Result
from shared.chunks import Chunk, encode
from shared.errors import Code, Failure, RequestError
from shared.jobs import Job
from shared.logs import JobLog
from shared.queue import scripts
from shared.queue.fleet import survey_model
from shared.redis.link import TIMEOUT, Link, RedisFullError, RedisUnavailableError
from shared.redis.names import ModelKeys
from shared.redis.subscriber import Subscriber
from shared.settings import GatewaySettings
from shared.system.tasks import back_off, cancel, wait_for_event

logger = logging.getLogger(__name__)

_POLL_WITHOUT_PUBSUB = 0.2
# A worker that is loading extends the queue timeout, but one that never finishes must not do so for ever.
_LONGEST_LOAD = 3600


@dataclass(frozen=True)
class Terms:
    """How long Redis keeps a job: `ttl_ms` after its reader's last word, and `keep_ms` after its end, if at all."""

    ttl_ms: int
    keep_ms: int | None = None
    # Of the request's body. A job that has one can be attached to by the same request.
    digest: str | None = None


def new_job_id() -> str:
    return secrets.token_hex(16)


class Reader:
    def __init__(
        self, link: Link, subscriber: Subscriber, settings: GatewaySettings, job_id: str, job: Job, terms: Terms
    ) -> None:
        self.job = job
        self._link, self._subscriber, self._settings, self.terms = link, subscriber, settings, terms
        self.id = self.first_id = job_id
        self._opened_at = self._renewed_at = time.monotonic()
        self.transcript = Transcript()
        self._failure: Failure | None = None
        self._loop = asyncio.get_running_loop()
        # A bare future, because an Event would cost a good part of the work of relaying a chunk.
        self._readable: asyncio.Future[None] = self._loop.create_future()
        self._needs_sync = asyncio.Event()
        self._is_subscribed = False
        self._alive_at = time.monotonic()
        self._waited_for_loading = 0.0
        self._keeper: asyncio.Task[None] | None = None

    async def open(self, **hints: object) -> None:
        """Submit the job, or attach to it if it is there already."""
        self._is_subscribed = await self._subscriber.subscribe(self._channel, self)
        try:
            status, stored, chunks = await self._submit(hints)
        except RedisFullError:
            # A full Redis refuses new work, but a client may still come back for a job that it has accepted.
            status, stored, chunks = await self._ensure(scripts.ensure, want_request=True)
            if status == "behind":
                raise
        if status == "full":
            message = f"The queue of {self.job.model} is full: {self._settings.max_queue} requests are waiting."
            raise RequestError(Code.QUEUE_FULL, message)
        if status == "mismatch":
            raise key_reused()
        if stored:  # Its seed and date are the ones that count.
            self.job = msgspec.json.decode(stored, type=Job)
        if chunks:
            self._needs_sync.set()
        self._keeper = asyncio.create_task(self._keep())

    async def read(self) -> list[Chunk]:
        """The next chunks. If the job cannot be followed any further, the last one carries the error."""
        transcript = self.transcript
        while not transcript.unread:
            if self._failure:
                return [Chunk(0, 0, error=self._failure, done=True)]
            self._readable = self._loop.create_future()
            await self._readable
        if transcript.is_full:
            self._needs_sync.set()
        return transcript.take_unread()

    async def read_whole(self) -> Result:
        result = Result(self.job)
        while not result.is_done:
            result.extend(await self.read())
        if result.error:
            raise RequestError.of(result.error)
        return result

    def give_up(self, failure: Failure) -> None:
        self._failure = failure
        self._wake_client()

    async def close(self) -> None:
        """Stop following. A job that nobody can come back for is cancelled; if that fails, it lapses."""
        if self._keeper:
            await cancel(self._keeper)
            self._log_end()
        self._subscriber.unsubscribe(self._channel, self)
        if not self.terms.keep_ms:
            with suppress(RedisUnavailableError):
                await scripts.cancel(self._link, self.job.model, job=self.id)

    def on_message(self, message: bytes) -> None:
        if self.transcript.is_full:
            return
        try:
            is_in_step = self._add(message)
        except (ForkError, msgspec.DecodeError):  # A large chunk is announced by its number alone.
            is_in_step = False
        if not is_in_step:
            self._needs_sync.set()

    def on_unsubscribed(self) -> None:
        self._is_subscribed = False
        self._needs_sync.set()

    @property
    def _channel(self) -> str:
        return ModelKeys(self.job.model).chunks(self.id)

    def _log_end(self) -> None:
        job, transcript = self.job, self.transcript
        JobLog(logger, self.first_id).log(
            logging.DEBUG if job.is_background else logging.INFO,
            "%s after %.2f s on %s, with %d + %d tokens%s.",
            self._failure.code if self._failure else transcript.outcome,
            time.monotonic() - self._opened_at,
            job.name,
            transcript.prompt_tokens,
            transcript.completion_tokens,
            f", for key {job.key}" if job.key else "",
        )

    def _add(self, text: bytes) -> bool:
        self._alive_at = time.monotonic()
        self._wake_client()
        return self.transcript.add(text)

    def _wake_client(self) -> None:
        if not self._readable.done():
            self._readable.set_result(None)

    async def _submit(self, hints: dict[str, object]) -> tuple[str, bytes, list[bytes]]:
        options = {"max_queue": self._settings.max_queue, "want_request": bool(self.terms.digest), **hints}
        # It may be only the reply that was lost, or this process that was held up, and submitting twice is safe.
        # A third try is made only if the first two failed quickly.
        for pause, deadline in ((0.02, math.inf), (0.2, time.monotonic() + TIMEOUT)):
            try:
                return await self._ensure(scripts.submit, encode(self.job), **options)
            except RedisUnavailableError as error:
                if isinstance(error, RedisFullError) or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(pause)
        return await self._ensure(scripts.submit, encode(self.job), **options)

    async def _ensure(
        self, script: scripts.ModelScript, *texts: bytes, **options: Any
    ) -> tuple[str, bytes, list[bytes]]:
        terms, (seq, checksum) = self.terms, self.transcript.head
        options |= {"job": self.id, "seq": seq, "checksum": checksum, "adapter": self.job.adapter, **vars(terms)}
        if texts:  # Only a call that brings the request can make a record.
            # Its usage is still there if the job has only moved, or if its record has only lapsed in an outage.
            has_lapsed = seq > 0 and time.monotonic() - self._renewed_at > terms.ttl_ms / 1000
            job, is_counted = self.job, has_lapsed or self.id != self.first_id
            options |= {name: getattr(job, name) for name in ("key", "user", "priority", "is_background")}
            options["counted"] = 1 if is_counted else None
        status, *rest = await script(self._link, self.job.model, *texts, **options)
        if rest or status == b"waiting":
            self._renewed_at = time.monotonic()
        stored, chunks = rest or (b"", [])
        return status.decode(), stored, chunks

    async def _keep(self) -> None:
        """Renews the job, and reads the log whenever pub/sub may have missed something, whatever the client does."""
        settings, pauses = self._settings, back_off()
        interval = min(settings.job_ttl / 3, settings.queue_timeout / 4)
        try:
            while True:
                await wait_for_event(self._needs_sync, interval if self._is_subscribed else _POLL_WITHOUT_PUBSUB)
                if self.transcript.has_ended:
                    return
                try:
                    await self._sync()
                    pauses = back_off()
                except RedisUnavailableError:
                    if self._is_overdue:
                        raise
                    await asyncio.sleep(next(pauses))
                    self._needs_sync.set()
        except Exception as error:
            self.give_up(failure_of(error))

    @property
    def _is_overdue(self) -> bool:
        return time.monotonic() - self._alive_at > self._settings.queue_timeout

    async def _sync(self) -> None:
        transcript = self.transcript
        if not self._is_subscribed:
            self._is_subscribed = await self._subscriber.subscribe(self._channel, self)
        status, _, chunks = await self._ensure(scripts.ensure)
        if status == "behind" and not transcript.has_ended:
            restored = (encode(self.job), *transcript.history())
            status, _, chunks = await self._ensure(scripts.ensure, *restored, fingerprint=transcript.fingerprint)
        if transcript.has_ended:
            return
        try:
            if status in ("conflict", "mismatch"):
                raise ForkError
            for chunk in chunks:
                if not transcript.is_full:
                    self._add(chunk)
        except ForkError:
            await self._move_to_new_job()
            return
        if chunks and not transcript.is_full:
            self._needs_sync.set()
        if status != "waiting":
            self._alive_at = time.monotonic()
        elif self._is_overdue:
            await self._time_out()

    async def _move_to_new_job(self) -> None:
        """The log tells another story than the client heard, so the client's goes on under a new id."""
        self._subscriber.unsubscribe(self._channel, self)
        old_id, self.id = self.id, new_job_id()
        self.on_unsubscribed()
        JobLog(logger, old_id).info("Redis lost part of its log, so it goes on as %s.", self.id)
        if not self.terms.keep_ms:
            await scripts.cancel(self._link, self.job.model, job=old_id)

    async def _time_out(self) -> None:
        model, waited = self.job.model, f"{self._settings.queue_timeout:g} s"
        status = await survey_model(self._link, model)
        if status and status.count("loading") and self._waited_for_loading < _LONGEST_LOAD:
            self._waited_for_loading += time.monotonic() - self._alive_at
            self._alive_at = time.monotonic()
            return
        if status and status.count("ready"):
            code, message = Code.QUEUE_TIMEOUT, f"Every worker for {model} was busy for {waited}."
        else:
            code, message = Code.NO_WORKER, f"No worker for {model} was running for {waited}."
            if causes := [worker.error for worker in (status.workers if status else ()) if worker.error]:
                message += f" One failed: {causes[-1]}"
        await scripts.cancel(self._link, model, job=self.id, code=code, message=message)
        self._needs_sync.set()


def key_reused() -> RequestError:
    return RequestError(Code.IDEMPOTENCY_KEY_REUSED, "This Idempotency-Key was already used with another request.")
