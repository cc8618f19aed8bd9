"""Follows one job to its end, whatever happens to workers or to Redis on the way."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import msgspec

from api.http.errors import failure_of
from api.results import Result
from shared.blobs import Blob
from shared.chunks import Chunk, Head, Tally, decode_chunk
from shared.errors import Code, Failure, RedisCallError, RequestError
from shared.jobs import Job, decode_job
from shared.logs import JobLog
from shared.queue.fleet import explain_wait
from shared.queue.job_queue import JobQueue, Progress, Retention
from shared.redis.link import TIMEOUT, RedisFullError, RedisUnavailableError
from shared.redis.subscriber import Subscriber
from shared.settings import GatewaySettings
from shared.system.spool import Spool
from shared.system.tasks import back_off, cancel, wait_for_event
from shared.timeline import Timeline, now_ms

logger = logging.getLogger(__name__)

_MAX_UNREAD_BYTES = 64 * 1024
_POLL_WITHOUT_PUBSUB = 0.2
# A worker that is loading extends the queue timeout, but one that never finishes must not do so for ever.
_LONGEST_LOAD = 3600


def new_job_id() -> str:
    return secrets.token_hex(16)


class ForkError(Exception):
    """A chunk belongs to another chain: Redis lost writes, and a worker went on from an earlier point."""


class Transcript:
    """The chunks that a reader has received. If Redis loses them, they are restored from here."""

    def __init__(self, choices_per_prompt: int = 1) -> None:
        self.head = Head()
        self.tally = Tally(choices_per_prompt)
        self.timeline = Timeline()
        self.outcome: str | None = None
        self.finish_reasons: list[str] = []
        # Of the model that must continue this reply, once there is something to continue.
        self.fingerprint: str | None = None
        self.blobs: list[Blob] = []
        self.unread: list[Chunk] = []
        self._unread_bytes = 0
        # Each chunk's JSON and a newline, which takes far less memory than the decoded chunks.
        self._history = Spool()
        self._last_fingerprint: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.outcome is not None

    @property
    def is_full(self) -> bool:
        """The client is not keeping up. What it has yet to read stays in the log."""
        return self._unread_bytes > _MAX_UNREAD_BYTES

    def history(self) -> list[bytes]:
        return self._history.read().split(b"\n")[:-1]

    def add(self, chunk: Chunk, text: bytes) -> bool:
        """Take the next chunk, or ignore one that is already here. False if some before it are missing."""
        if chunk.seq != self.head.seq + 1 or self.outcome:
            return chunk.seq <= self.head.seq
        head = self.head.after(chunk.choices)
        is_by_another_model = chunk.fingerprint and self.fingerprint not in (None, chunk.fingerprint)
        if head.checksum != chunk.checksum or is_by_another_model:
            raise ForkError
        self.head, self.outcome = head, chunk.outcome
        if chunk.accepted or chunk.done or self.timeline.awaits_output:
            self.timeline.note(chunk, self.tally.completion_tokens)
        self.tally.count(chunk)
        self._history.append(text + b"\n")
        self.unread.append(chunk)
        self._unread_bytes += len(text)
        if chunk.accepted:
            self._last_fingerprint = chunk.accepted.fingerprint
        for delta in chunk.choices:
            self.fingerprint = chunk.fingerprint or self._last_fingerprint  # Older workers send only the second.
            if delta.finish_reason:
                self.finish_reasons.append(delta.finish_reason)
            for blob in delta.blobs:
                self.blobs.append(blob)
                self._unread_bytes += blob.size
        return True

    def take_unread(self) -> list[Chunk]:
        chunks, self.unread, self._unread_bytes = self.unread, [], 0
        return chunks


class Reader:
    """The gateway's side of one job: submits it, keeps it alive, and receives its chunks in order."""

    def __init__(
        self,
        queue: JobQueue,
        subscriber: Subscriber,
        settings: GatewaySettings,
        job_id: str,
        job: Job,
        retention: Retention,
    ) -> None:
        self.job, self.retention, self.queue = job, retention, queue
        self._subscriber, self._settings = subscriber, settings
        self.id = self.first_id = job_id
        # Whether Redis had the job already, under its Idempotency-Key.
        self.is_attached = False
        self._renewed_at = time.monotonic()
        self.transcript = Transcript(job.choices_per_prompt)
        self._failure: Failure | None = None
        self._loop = asyncio.get_running_loop()
        # A bare future, because an Event would cost a good part of the work of relaying a chunk.
        self._readable: asyncio.Future[None] = self._loop.create_future()
        self._needs_sync = asyncio.Event()
        self._is_subscribed = False
        self._alive_at = time.monotonic()
        self._waited_for_loading = 0.0
        self._keeper: asyncio.Task[None] | None = None

    @property
    def outcome(self) -> str | None:
        """`completed` or an error's code, once it has ended."""
        return self.transcript.outcome or (self._failure.code if self._failure else None)

    async def open(self, admit: Callable[[], Awaitable[None]] | None = None) -> None:
        """Submit the job, or attach to it if it is there already. If it is not, `admit` may first refuse it."""
        self._is_subscribed = await self._subscriber.subscribe(self._channel, self)
        try:
            state, stored, _ = await self._submit(only_attaches=admit is not None)
            if admit and state == "behind":
                await admit()
                state, stored, _ = await self._submit(only_attaches=False)
        except RedisFullError:
            # A full Redis refuses new work, but a client may still come back for a job that it has accepted.
            state, stored, _ = await self.queue.read_request(self.id, Head(), self.retention.digest)
            if state == "behind":
                raise
        if state == "full":
            message = f"The queue of {self.job.model} is full: {self._settings.max_queue} requests are waiting."
            raise RequestError(Code.QUEUE_FULL, message)
        if state == "removed":
            raise RequestError(Code.MODEL_NOT_FOUND, f"The model {self.job.name!r} has been removed.", "model")
        if state == "mismatch":
            raise idempotency_key_reused()
        if stored:  # The first request's seed and date are the ones that count.
            self.is_attached, self.transcript.timeline.stored_at = True, None
            contents, self.job = {blob.sha256: blob.data for blob in self.job.blobs}, decode_job(stored)
            for blob in self.job.blobs:
                blob.data = contents.get(blob.sha256, b"")
        if stored or state == "attached":
            self._needs_sync.set()
        self._renewed_at = time.monotonic()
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
            self._keeper = None  # A cancelled task keeps its frames, and so this reader.
        self._subscriber.unsubscribe(self._channel, self)
        if not self.retention.keep_ms:
            with suppress(RedisCallError):
                await self.queue.discard(self.id)

    def on_message(self, message: bytes) -> None:
        if self.transcript.is_full:
            return
        try:
            chunk = decode_chunk(message)
            is_in_step = not chunk.blobs and self._add(chunk, message)  # Only a sync can wait for blobs.
        except (ForkError, msgspec.DecodeError):  # A large chunk is announced by its number alone.
            is_in_step = False
        if not is_in_step:
            self._needs_sync.set()

    def on_unsubscribed(self) -> None:
        self._is_subscribed = False
        self._needs_sync.set()

    @property
    def _channel(self) -> str:
        return self.queue.keys.chunks(self.id)

    def _add(self, chunk: Chunk, text: bytes) -> bool:
        self._alive_at = time.monotonic()
        self._wake_client()
        return self.transcript.add(chunk, text)

    def _wake_client(self) -> None:
        if not self._readable.done():
            self._readable.set_result(None)

    async def _submit(self, *, only_attaches: bool) -> Progress:
        arguments = (self.id, self.job, self.retention, self._settings.max_queue)
        submit = partial(self.queue.submit, *arguments, only_attaches=only_attaches)
        # Submitting twice is safe, and a failure may mean only a lost reply or a pause in this process.
        # A third try is made only if the first two failed quickly.
        for pause, deadline in ((0.02, math.inf), (0.2, time.monotonic() + TIMEOUT)):
            try:
                return await submit()
            except RedisUnavailableError as error:
                if isinstance(error, RedisFullError) or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(pause)
        return await submit()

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
        state, _, texts = await self.queue.sync(self.id, transcript.head, self.retention)
        if state == "behind" and not transcript.has_ended:
            state, _, texts = await self._restore()
        if transcript.has_ended:
            return
        self._renewed_at = time.monotonic()
        try:
            if state in ("conflict", "mismatch"):
                raise ForkError
            for text in texts:
                if transcript.is_full:
                    break
                if not await self.queue.load_blobs(self.id, (chunk := decode_chunk(text)).blobs):
                    raise ForkError
                self._add(chunk, text)
        except ForkError:
            await self._move_to_new_job()
            return
        if texts and not transcript.is_full:
            self._needs_sync.set()
        if state in ("running", "ended"):
            self._alive_at = time.monotonic()
        elif self._is_overdue:
            await self._time_out()

    async def _restore(self) -> Progress:
        transcript, retention = self.transcript, self.retention
        # Redis still has its usage if the job has only moved, or if only its record has expired during an outage.
        has_lapsed = transcript.head.seq > 0 and time.monotonic() - self._renewed_at > retention.ttl_ms / 1000
        if transcript.timeline.stored_at:
            transcript.timeline.stored_at = now_ms()
        restored = await self.queue.restore(
            self.id,
            self.job,
            retention,
            transcript.head,
            transcript.history(),
            blobs=transcript.blobs,
            fingerprint=transcript.fingerprint,
            is_counted=has_lapsed or self.id != self.first_id,
        )
        return await self.queue.sync(self.id, transcript.head, retention) if restored.state == "restored" else restored

    async def _move_to_new_job(self) -> None:
        """Redis's log has diverged from what the client received, so the reply goes on under a new id."""
        self._subscriber.unsubscribe(self._channel, self)
        old_id, self.id = self.id, new_job_id()
        self.on_unsubscribed()
        JobLog(logger, old_id).info("Redis lost part of its log, so it goes on as %s.", self.id)
        if not self.retention.keep_ms:
            await self.queue.discard(old_id)

    async def _time_out(self) -> None:
        failure, is_loading = await explain_wait(self.queue, self.id, self._settings.queue_timeout)
        if is_loading and self._waited_for_loading < _LONGEST_LOAD:
            self._waited_for_loading += time.monotonic() - self._alive_at
            self._alive_at = time.monotonic()
            return
        await self.queue.fail(self.id, failure.code, failure.message)
        self._needs_sync.set()


def idempotency_key_reused() -> RequestError:
    return RequestError(Code.IDEMPOTENCY_KEY_REUSED, "This Idempotency-Key was already used with another request.")
