"""Submits, follows and cancels jobs, for every dialect alike."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from api.access import Keyring, check_model
from api.catalog import Catalog
from api.conversations import Conversations
from api.dialects.base import GenerationRequest, Result
from api.images import read_images
from api.limits import Limiter
from api.reader import Reader, Terms, key_reused, new_job_id
from api.subscriber import Subscriber
from shared import scripts
from shared.api_keys import ANYONE, ApiKey
from shared.chunks import Head, encode
from shared.errors import Code, Failure, RequestError
from shared.jobs import Job
from shared.keys import ModelKeys
from shared.link import Link, RedisUnavailableError
from shared.models_dir import read_models_dir
from shared.settings import GatewaySettings
from shared.waiting import cancel

_WATCH_EVERY = 0.5
_SHUTTING_DOWN = Failure(Code.SHUTTING_DOWN, "The gateway is shutting down.")


class Relay:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.link = Link(settings.redis_url)
        self.catalog = Catalog(
            self.link, settings.queue_timeout, read_models_dir(settings.models_dir) if settings.models_dir else []
        )
        self.conversations = Conversations(self.link, settings.response_ttl)
        self._subscriber = Subscriber(self.link)
        self.keyring = Keyring(self.link, settings)
        self._limiter = Limiter(self.link, settings.job_ttl)
        self._readers: dict[Reader, ApiKey] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._is_ending = False

    def terms(self, *, digest: str | None, is_async: bool) -> Terms:
        settings = self.settings
        keep_ms = max(int(settings.result_ttl * 1000), 1)
        if is_async:
            return Terms(max(keep_ms, int(settings.job_ttl * 1000)), keep_ms, digest)
        if digest:  # The grace counts from the client's leaving, which may be a renewal's interval after the last.
            return Terms(int((settings.resume_grace + settings.job_ttl / 3) * 1000), keep_ms, digest)
        return Terms(int(settings.job_ttl * 1000))

    async def prepare(self, job: Job, request: GenerationRequest, key: ApiKey) -> Job:
        """The job with all that its request refers to, addressed to its queue."""
        job = await self.catalog.route(
            msgspec.structs.replace(job, key=key.id, priority=key.priority), self._refuse_if_ending
        )
        check_model(key, job)
        if urls := request.image_urls():
            job = msgspec.structs.replace(job, images=await read_images(urls, self.settings))
        if earlier := request.continues:
            job = await self.conversations.continued(job, earlier, key.id)
        await self.catalog.check(job)
        return job

    async def open(
        self, job_id: str, job: Job, terms: Terms, key: ApiKey = ANYONE, headers: dict[str, str] | None = None
    ) -> Reader:
        """Submit a job that has been prepared, within the key's limits, which are added to `headers`. The caller must
        `release` the reader."""
        found = await self.find(job_id) if terms.digest and not terms.is_unique else None
        if found not in (None, job.model):
            raise key_reused()
        self._refuse_if_ending()
        limits = await self._limiter.admit(key, job_id, is_resumed=bool(found))
        reader = Reader(self.link, self._subscriber, self.settings, job_id, job, terms)
        self._readers[reader] = key
        if headers is not None:
            headers |= limits
        try:
            await reader.open(is_light="1" if job.task == "tokenize" else None, **_conversation_hints(job))
        except BaseException:
            self.release(reader)
            raise
        return reader

    async def run(self, request: GenerationRequest, dialect: str, key: ApiKey) -> Result:
        """For a route that makes its reply out of several jobs."""
        job = await self.prepare(request.to_job(dialect), request, key)
        reader = await self.open(new_job_id(), job, self.terms(digest=None, is_async=False), key)
        try:
            return await read_whole(reader)
        finally:
            self.release(reader)

    def release(self, reader: Reader) -> None:
        key = self._readers.pop(reader)
        self._in_background(self._close_and_charge(reader, key) if key.is_limited else reader.close())

    async def _close_and_charge(self, reader: Reader, key: ApiKey) -> None:
        """A job that runs on without its client counts against the key's limits all the same."""
        transcript, keep_ms = reader.transcript, reader.terms.keep_ms
        is_running = bool(keep_ms) and not transcript.has_ended
        if is_running:
            await reader.close()
            while is_running and not self._is_ending:
                with suppress(RedisUnavailableError):
                    is_running = await reader.watch()
                await asyncio.sleep(_WATCH_EVERY * is_running)
        else:
            self._in_background(reader.close())
        tokens = 0 if reader.job.task == "tokenize" else transcript.prompt_tokens + transcript.completion_tokens
        await self._limiter.settle(key, reader.first_id, tokens, keep_ms=keep_ms, has_ended=not is_running)

    def follow_unread(self, reader: Reader) -> None:
        """See a job through for a client that will ask later, so that it too is restored and timed out."""

        async def follow() -> None:
            while not (await reader.read())[-1].done:
                pass
            self.release(reader)

        self._in_background(follow())

    async def confirm(self, job_id: str, model: str, terms: Terms, head: Head) -> None:
        """Raise unless the job's log holds what a returning client says that it has seen."""
        if (found := await self.find(job_id)) not in (None, model):
            raise key_reused()
        status = b"behind"
        if found:
            status, *_ = await scripts.ensure(self.link, model, job=job_id, probe=True, **head._asdict(), **vars(terms))
        if status == b"mismatch":
            raise key_reused()
        if status in (b"behind", b"conflict"):
            raise cannot_resume()

    async def find(self, job_id: str) -> str | None:
        """The model whose queue has this job."""
        await self.catalog.refresh()
        models = list(self.catalog.cards)
        found = await asyncio.gather(*(self.link.call("EXISTS", ModelKeys(model).job(job_id)) for model in models))
        return next((model for model, exists in zip(models, found, strict=True) if exists), None)

    def end_replies(self) -> None:
        self._is_ending = True
        for reader in self._readers:
            reader.give_up(_SHUTTING_DOWN)

    @asynccontextmanager
    async def following(self, *duties: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
        """Jobs may be opened inside this. `duties` run for as long."""
        tasks = [
            asyncio.create_task(duty) for duty in (self.catalog.keep_fresh(), self._limiter.keep_renewing(), *duties)
        ]
        try:
            yield
        finally:
            self.end_replies()
            await cancel(*tasks)
            if self._chores:
                await asyncio.wait(self._chores, timeout=1)
            await cancel(*self._chores)
            await self._subscriber.close()
            await self.link.close()

    def _refuse_if_ending(self) -> None:
        if self._is_ending:
            raise RequestError.of(_SHUTTING_DOWN)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)


async def read_whole(reader: Reader) -> Result:
    result = Result(reader.job)
    while not result.is_done:
        result.extend(await reader.read())
    if result.error:
        raise RequestError.of(result.error)
    return result


def cannot_resume() -> RequestError:
    message = "The job's log does not confirm this Last-Event-ID: the job has expired, or Redis has lost part of it."
    return RequestError(Code.CANNOT_RESUME, message)


def _conversation_hints(job: Job) -> dict[str, str | None]:
    """Names for this turn and the one before, by which a conversation finds the worker that holds its prefix."""

    def name(messages: list[dict[str, Any]]) -> str | None:
        # Two bytes bound the table in Redis. A collision costs only a cache miss.
        return hashlib.blake2b(encode(messages), digest_size=2).hexdigest() if messages else None

    replies = [index for index, message in enumerate(job.messages) if message["role"] == "assistant"]
    return {"conversation": name(job.messages), "previous_turn": name(job.messages[: max(replies, default=0)])}
