"""Opens and closes the readers of jobs, for every dialect alike."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine
from typing import Any

from api.jobs.follow import Reader, Terms
from shared.chunks import encode
from shared.errors import Code, Failure, RequestError
from shared.jobs import Job
from shared.redis.link import Link
from shared.redis.subscriber import Subscriber
from shared.settings import GatewaySettings
from shared.system.tasks import cancel

OnRelease = Callable[[Reader], Coroutine[Any, Any, None]]

_SHUTTING_DOWN = Failure(Code.SHUTTING_DOWN, "The gateway is shutting down.")


class Relay:
    def __init__(self, link: Link, settings: GatewaySettings) -> None:
        self.is_ending = False
        self._link, self._settings = link, settings
        self._subscriber = Subscriber(link)
        self._readers: dict[Reader, OnRelease | None] = {}
        self._chores: set[asyncio.Task[None]] = set()

    async def open(self, job_id: str, job: Job, terms: Terms, on_release: OnRelease | None = None) -> Reader:
        """Submit a job that has been prepared. Unless this raises, the caller must `release` the reader."""
        reader = Reader(self._link, self._subscriber, self._settings, job_id, job, terms)
        self._readers[reader] = on_release
        try:
            self.refuse_if_ending()
            await reader.open(is_light=job.task == "tokenize", **_conversation_hints(job))
        except BaseException:
            self.release(reader)
            raise
        return reader

    def release(self, reader: Reader) -> None:
        self._in_background(reader.close())
        if on_release := self._readers.pop(reader):
            self._in_background(on_release(reader))

    def follow_unread(self, reader: Reader) -> None:
        """See a job through for a client that will ask later, so that it too is restored and timed out."""

        async def follow() -> None:
            while not (await reader.read())[-1].done:
                pass
            self.release(reader)

        self._in_background(follow())

    def end_replies(self) -> None:
        self.is_ending = True
        for reader in self._readers:
            reader.give_up(_SHUTTING_DOWN)

    def refuse_if_ending(self) -> None:
        if self.is_ending:
            raise RequestError.of(_SHUTTING_DOWN)

    async def close(self) -> None:
        if self._chores:
            await asyncio.wait(self._chores, timeout=1)
        await cancel(*self._chores)
        await self._subscriber.close()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)


def _conversation_hints(job: Job) -> dict[str, str | None]:
    """Names for this turn and the one before, by which a conversation finds the worker that holds its prefix."""

    def name(messages: list[dict[str, Any]]) -> str | None:
        # Two bytes bound the table in Redis. A collision costs only a cache miss.
        return hashlib.blake2b(encode(messages), digest_size=2).hexdigest() if messages else None

    replies = [index for index, message in enumerate(job.messages) if message["role"] == "assistant"]
    return {"conversation": name(job.messages), "previous_turn": name(job.messages[: max(replies, default=0)])}
