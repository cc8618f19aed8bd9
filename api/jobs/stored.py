"""Looks at a job in Redis without following it: nothing here keeps one alive."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec

from shared.chunks import Chunk, Head, decode_chunk
from shared.errors import Code, RequestError
from shared.jobs import Job
from shared.models.registry import Catalog
from shared.queue import scripts
from shared.redis.link import Link
from shared.redis.names import ModelKeys


class JobGoneError(RequestError):
    def __init__(self) -> None:
        super().__init__(Code.NOT_FOUND, "There is no such job. It may have expired.")


@dataclass(frozen=True)
class StoredJob:
    link: Link
    model: str
    id: str

    @classmethod
    async def find(cls, link: Link, catalog: Catalog, job_id: str) -> "StoredJob | None":
        await catalog.refresh()
        models = list(catalog.cards)
        found = await asyncio.gather(*(link.call("EXISTS", ModelKeys(model).job(job_id)) for model in models))
        return next((cls(link, model, job_id) for model, exists in zip(models, found, strict=True) if exists), None)

    async def read(self) -> tuple[str, Job]:
        """Its status (waiting, running or ended), and the job itself."""
        status, *rest = await scripts.ensure(
            self.link, self.model, job=self.id, probe=True, want_request=True, **Head()._asdict()
        )
        if not rest:
            raise JobGoneError
        return status.decode(), msgspec.json.decode(rest[0], type=Job)

    async def chunks_after(self, head: Head) -> AsyncIterator[list[Chunk]]:
        """The log as far as it goes now, a page at a time."""
        while True:
            _, *rest = await scripts.ensure(self.link, self.model, job=self.id, **head._asdict())
            if not rest:
                raise JobGoneError
            if chunks := [decode_chunk(text) for text in rest[1]]:
                yield chunks
            if not chunks or chunks[-1].done:
                return
            head = chunks[-1].head
