"""A reply as server-sent events."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.types import Send

from api.dialects.base import StreamedReply
from api.http.errors import failure_of
from api.jobs.follow import Reader
from shared.chunks import Chunk, Head, merge
from shared.errors import Code, RequestError

# Proxies give up on a silent connection, so after this long a stream starts, or says that it is alive.
KEEP_ALIVE = 15.0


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


def cannot_resume() -> RequestError:
    message = "The job's log does not confirm this Last-Event-ID: the job has expired, or Redis has lost part of it."
    return RequestError(Code.CANNOT_RESUME, message)


class EventStream:
    def __init__(
        self,
        send: Send,
        headers: dict[str, str],
        reply: StreamedReply,
        is_resumable: bool,
        resume_after: EventId | None,
        marks_workers: bool = False,
    ) -> None:
        self._send = send
        self._headers = headers | {
            "content-type": reply.media_type,
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        self._reply = reply
        self._is_resumable = is_resumable
        self._resume_after = resume_after
        self._marks_workers = marks_workers and is_resumable
        self._has_started = False
        self._has_written = False

    async def run(self, reader: Reader, before_end: Callable[[], Awaitable[None]]) -> None:
        """The status is held back until a worker has answered, so that a refusal is a real HTTP error."""
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            while True:
                chunks = await reader.read()
                last = chunks[-1]
                if last.error and not self._has_started and not any(chunk.choices for chunk in chunks):
                    raise RequestError.of(last.error)
                events = self._numbered(chunks) if self._is_resumable else self._merged(chunks)
                if last.done:
                    await before_end()
                    await self._write(events + self._reply.end(last.error), is_last=True)
                    return
                await self._write(events)
        except Exception as error:
            if not self._has_started:
                raise
            await self._write(self._reply.end(failure_of(error)), is_last=True)
        finally:
            keeping_alive.cancel()

    def _merged(self, chunks: list[Chunk]) -> bytes:
        """A client that lags gets fewer, larger events."""
        chunk = chunks[-1]
        if len(chunks) > 1:
            accepted = next((chunk.accepted for chunk in chunks if chunk.accepted), None)
            choices = merge(delta for chunk in chunks for delta in chunk.choices)
            chunk = Chunk(chunk.seq, chunk.checksum, accepted, choices, chunk.error, chunk.done)
        return b"".join(self._reply.events(chunk))

    def _numbered(self, chunks: list[Chunk]) -> bytes:
        """The reply is rendered from its start, and the events that the client already has are left out."""
        events, seen = [], self._resume_after
        for chunk in chunks:
            if seen and chunk.seq == seen.head.seq and chunk.head != seen.head:
                raise cannot_resume()
            if chunk.accepted and self._marks_workers and (seen is None or chunk.seq > seen.head.seq):
                events.append(f": worker {chunk.accepted.worker}\n".encode())
            for number, event in enumerate(self._reply.events(chunk)):
                if seen is None or (chunk.seq, number) > (seen.head.seq, seen.number):
                    events.append(f"id: {EventId(chunk.head, number)}\n".encode() + event)
        return b"".join(events)

    async def _keep_alive(self) -> None:
        while True:
            self._has_written = False
            await asyncio.sleep(KEEP_ALIVE)
            if not self._has_written:
                await self._write(self._reply.keep_alive)

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        if not self._has_started:
            self._has_started = True
            headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if data:
            self._has_written = True
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
