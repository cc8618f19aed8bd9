"""Looks at a job in Redis without following it: nothing here keeps one alive."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from shared.chunks import Chunk, Head, Tally, decode_chunk
from shared.errors import Code, RequestError
from shared.jobs import Job, decode_job
from shared.models.registry import Registry
from shared.queue.fleet import model_names
from shared.queue.job_queue import JobQueue, State
from shared.redis.link import Link


class JobGoneError(RequestError):
    def __init__(self) -> None:
        super().__init__(Code.NOT_FOUND, "There is no such job. It may have expired.")


@dataclass(frozen=True)
class StoredJob:
    queue: JobQueue
    id: str

    @classmethod
    async def find(cls, link: Link, registry: Registry, job_id: str) -> "StoredJob | None":
        if not re.fullmatch(r"[0-9a-f]{32}", job_id):
            return None
        # Another gateway may have queued it for a model that is new to this one.
        queues = [JobQueue(link, model) for model in sorted({*registry.queues, *await model_names(link)})]
        found = await asyncio.gather(*(queue.has(job_id) for queue in queues))
        return next((cls(queue, job_id) for queue, has in zip(queues, found, strict=True) if has), None)

    async def read(self) -> tuple[State, Job]:
        """Its state (waiting, running or ended), and the job itself."""
        state, request, _ = await self.queue.read_request(self.id, Head())
        if not request:
            raise JobGoneError
        return state, decode_job(request)

    async def cancel(self, message: str = "The job was cancelled.") -> None:
        """One that has already ended stays as it is."""
        await self.queue.fail(self.id, Code.CANCELLED, message)

    async def tally(self) -> Tally:
        """Of its prompt, and of its reply so far."""
        tally = Tally(choices_per_prompt=1)
        with suppress(JobGoneError):
            async for chunk in self.chunks_after(Head()):
                tally.count(chunk)
        return tally

    async def chunks_after(self, head: Head) -> AsyncIterator[Chunk]:
        """The log as far as it goes now. Their blobs are not loaded."""
        while True:
            state, _, texts = await self.queue.read_log(self.id, head)
            if state in ("behind", "conflict"):
                raise JobGoneError
            if not texts:
                return
            for chunk in map(decode_chunk, texts):
                yield chunk
                head = chunk.head
