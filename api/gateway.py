"""The parts that every route shares, and the one way to submit a job."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from copy import copy
from dataclasses import dataclass, field

import msgspec

from api.dialects.base import Context, Dialect, GenerationRequest, Reply
from api.http.access import Limiter, check_model
from api.http.body import Share
from api.http.large_replies import encodable
from api.jobs.follow import Reader, idempotency_key_reused, new_job_id
from api.jobs.stored import JobGoneError, StoredJob
from shared.api_keys import ApiKey
from shared.chunks import Head
from shared.errors import Code, Failure, RedisCallError, RequestError
from shared.jobs import Job
from shared.models.registry import Registry
from shared.queue.job_queue import Retention
from shared.redis.link import Link, RedisUnavailableError, ScriptError
from shared.redis.subscriber import Subscriber
from shared.request_record import RequestRecord, current_record
from shared.settings import GatewaySettings
from shared.system.tasks import Background

_SHUTTING_DOWN = Failure(Code.SHUTTING_DOWN, "The gateway is shutting down.")
_REFRESH_MODELS_EVERY = 1.0
_WATCH_EVERY = 0.5
_COLLECT_EVERY = 1.0


@dataclass(frozen=True)
class Order:
    """All that a job needs beside its request: whose it is, and how it is to be delivered."""

    api_key: ApiKey
    job_id: str = field(default_factory=new_job_id)
    # None keeps the job only while it is being read.
    retention: Retention | None = None
    user: str = ""
    is_background: bool = False
    # The last chunk that a resuming client has received.
    resume_at: Head | None = None
    # For the reply, even if that is an error. `submit` adds the API key's rate limits.
    headers: dict[str, str] = field(default_factory=dict)
    # It is held for as long as the job is in the gateway's memory.
    share: Share = field(default_factory=Share)
    # The person behind the API key, as `end_user_of` gives them.
    end_user: str = ""

    @property
    def is_limited(self) -> bool:
        """A batch's throttle stands in for the gateway's check, which would refuse a line and not keep it waiting."""
        return self.api_key.is_limited and not self.is_background


@dataclass
class Submission:
    reader: Reader
    reply: Reply
    context: Context
    # Set this to have the job seen through after the `async with` has ended, for a client that will ask later.
    is_detached: bool = False

    async def whole(self) -> object:
        """The reply, ready for `encode`."""
        return await encodable(await self.rendered())

    async def rendered(self) -> object:
        """The reply, in which a large one's lists are lazy."""
        rendered = self.reply.whole(await self.reader.read_whole())
        await self.reply.keep(self.context)
        return rendered


class Gateway:
    def __init__(self, settings: GatewaySettings, link: Link | None = None) -> None:
        self.settings, self.link = settings, link or Link(settings.redis_url)
        self.registry = Registry(self.link, settings)
        # `duties` are cancelled at shutdown. `_cleanups` get a moment to finish first.
        self.duties, self._cleanups = Background(), Background()
        self._limiter = Limiter(self.link, settings.job_ttl)
        self._subscriber = Subscriber(self.link)
        self._readers: set[Reader] = set()
        self._is_ending = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Jobs may be submitted inside this."""
        self.duties.repeat(self.registry.refresh, _REFRESH_MODELS_EVERY)
        self.duties.repeat(self.registry.sync_contexts, _REFRESH_MODELS_EVERY)
        self.duties.repeat(self._limiter.renew, self.settings.job_ttl / 3)
        if self.settings.checks_keys:
            self.duties.repeat(lambda: self._limiter.collect(self.registry.queues), _COLLECT_EVERY)
        try:
            yield
        finally:
            self.end_replies()
            await self.duties.close()
            await self._cleanups.close(grace=1)
            await self._subscriber.close()
            await self.link.close()

    def context_of(self, api_key: ApiKey, share: Share | None = None) -> Context:
        return Context(self.link, self.settings, api_key, share or Share(), self.registry)

    @asynccontextmanager
    async def submit(self, dialect: Dialect, request: GenerationRequest, order: Order) -> AsyncIterator[Submission]:
        """Queue a request's job. On leaving, the job is cancelled, unless its retention lets a client come back."""
        api_key, context = order.api_key, self.context_of(order.api_key, order.share)
        retention = order.retention or Retention(int(self.settings.job_ttl * 1000))
        # A batch's lines come in no HTTP request, and there are too many of them for the usual level.
        record = current_record.get() or RequestRecord("POST", dialect.path, order.job_id, api_key, logging.DEBUG)
        record.job = job = await order.share.run(request.to_job, dialect.name)
        record.job = job = await self._prepare(job, request, order, context, record)
        # A batch line's id is not its client's choice, so it cannot clash with another job's.
        is_repeated = bool(retention.digest) and not order.is_background and await self._confirm(order, job, retention)
        is_admitted = False

        async def admit(*, is_resumed: bool = False) -> None:
            nonlocal is_admitted
            if order.is_limited and not is_admitted:
                order.headers.update(await self._limiter.admit(api_key, order.job_id, is_resumed=is_resumed))
                is_admitted = True

        if not is_repeated:
            await admit()
        queue = self.registry.queue_of(job.model)
        reader, submission = Reader(queue, self._subscriber, self.settings, order.job_id, job, retention), None
        self._readers.add(reader)
        order.share.hold()
        record.hold()
        try:
            self._refuse_if_ending()
            # Only attaching is free of limits. The earlier job may have just expired, or be due another try.
            await reader.open(admit if is_repeated and order.is_limited else None)
            await admit(is_resumed=True)
            reply = dialect.reply(order.job_id, reader.job, request if request.stream else None)
            record.follow(reader.job, reader.transcript, reply.id)
            submission = Submission(reader, reply, context)
            yield submission
        finally:
            self._cleanups.start(self._release(reader, order, record, submission, is_admitted=is_admitted))

    def end_replies(self) -> None:
        self._is_ending = True
        for reader in self._readers:
            reader.give_up(_SHUTTING_DOWN)

    def _refuse_if_ending(self) -> None:
        if self._is_ending:
            raise RequestError.of(_SHUTTING_DOWN)

    async def _prepare(
        self, job: Job, request: GenerationRequest, order: Order, context: Context, record: RequestRecord
    ) -> Job:
        """The job with all that its request refers to, addressed to its queue."""

        def while_waiting() -> None:
            record.note_wait_for_model()
            self._refuse_if_ending()

        api_key = order.api_key
        job = msgspec.structs.replace(
            job,
            api_key_id=api_key.id,
            priority=api_key.priority,
            user=order.user,
            end_user=order.end_user,
            is_background=order.is_background,
            is_metered=api_key.is_metered and job.uses_engine,
        )
        record.note_routing()
        job = await self.registry.route(job, api_key, while_waiting=while_waiting)
        check_model(api_key, job)
        job = await request.complete(job, context)
        await self.registry.check(job, context.share.run)
        return job

    async def _confirm(self, order: Order, job: Job, retention: Retention) -> bool:
        """Whether a job has this id already. Raises unless it is this request's, and has what the client has seen."""
        earlier = await StoredJob.find(self.link, self.registry, order.job_id)
        if earlier and earlier.queue.model != job.model:
            raise idempotency_key_reused()
        if order.resume_at or order.is_limited:  # Or another request could store its blobs here, free of limits.
            found = earlier and await earlier.queue.read_request(
                earlier.id, order.resume_at or Head(), retention.digest
            )
            if found and found.state == "mismatch":
                raise idempotency_key_reused()
            if order.resume_at and not (found and found.request):
                raise cannot_resume()
        return earlier is not None

    async def _release(
        self, reader: Reader, order: Order, record: RequestRecord, submission: Submission | None, *, is_admitted: bool
    ) -> None:
        """There is no `submission` if the reader could not be opened."""
        try:
            while submission and submission.is_detached and not (await reader.read())[-1].done:
                pass
            if reader.job.is_metered:  # Before the job's record is deleted.
                await reader.queue.meter(reader.id, reader.transcript.tally)
        finally:
            self._readers.remove(reader)
            order.share.release()
            if is_admitted and submission:
                self._cleanups.start(self._settle(reader, order.api_key))
            elif is_admitted:
                self._cleanups.start(self._limiter.close(order.api_key, order.job_id, has_ended=not reader.is_attached))
            try:
                record.job_outcome = reader.outcome
                record.release()
            finally:
                await reader.close()

    async def _settle(self, reader: Reader, api_key: ApiKey) -> None:
        """A job that runs on without its client keeps its place among the API key's requests until it ends."""
        transcript = reader.transcript
        tally, head = copy(transcript.tally), transcript.head
        has_ended = transcript.has_ended or not reader.retention.keep_ms
        while not (has_ended or self._is_ending):
            try:
                async for chunk in StoredJob(reader.queue, reader.id).chunks_after(head):
                    tally.count(chunk)
                    head, has_ended = chunk.head, chunk.done
            except RedisUnavailableError:
                pass
            except (JobGoneError, ScriptError):
                has_ended = True
            if not has_ended:
                await asyncio.sleep(_WATCH_EVERY)
        if reader.job.is_metered:
            if head != transcript.head:
                with suppress(RedisCallError):
                    await reader.queue.meter(reader.id, tally)
            self._cleanups.start(self._limiter.charge_soon(api_key, reader.queue, tally.total_tokens))
        await self._limiter.close(api_key, reader.first_id, has_ended=has_ended)


def cannot_resume() -> RequestError:
    message = "The job's log does not confirm this Last-Event-ID: the job has expired, or Redis has lost part of it."
    return RequestError(Code.CANNOT_RESUME, message)
