"""Holds the lines of a batch to the limits that its API key has now."""

import asyncio
import math
import time
from collections import defaultdict
from dataclasses import dataclass

from api.dialects.base import GenerationRequest
from api.gateway import Gateway
from api.http.access import REFRESH_EVERY, Estimate, Limiter
from shared.api_keys import ANYONE, ApiKey, current_of, read_stored
from shared.chunks import encode
from shared.jobs import GenerateJob, PoolJob, PromptJob
from shared.queue.job_queue import JobQueue
from shared.system.tasks import back_off, wait_for_event

_LONG_REPLY = 1024
# For a model that no worker has loaded yet.
_UNKNOWN_CONTEXT = 2**20


def estimate(request: GenerationRequest, dialect: str, context_length: int) -> Estimate:
    """Only a worker can count tokens, so each byte of the job is taken for one."""
    job, context = request.to_job(dialect), context_length or _UNKNOWN_CONTEXT
    read, inputs = len(encode(job)), max(len(job.prompts), 1) if isinstance(job, PromptJob | PoolJob) else 1
    if isinstance(job, PoolJob):
        read += inputs * len((job.query or "").encode())
    # Images and earlier responses are fetched later, and may fill the context.
    refers_to_more = request.image_urls() or getattr(request, "previous_response_id", None)
    likely = most = min(read, inputs * context)
    if refers_to_more:
        likely, most = likely + _LONG_REPLY, inputs * context
    if isinstance(job, GenerateJob):
        likely += job.num_choices * min(_LONG_REPLY if job.max_tokens is None else job.max_tokens, context)
        most += job.num_choices * min(context if job.max_tokens is None else job.max_tokens, context)
    return Estimate(likely, most)


@dataclass
class _Admitted:
    queue: JobQueue | None
    # It has given up its place, since no worker is running it.
    is_waiting: bool
    was_seen_waiting: bool


class Throttle:
    def __init__(self, gateway: Gateway) -> None:
        """`follow` must be called first."""
        self.api_key = ANYONE
        self._link, self._limiter = gateway.link, Limiter(gateway.link, gateway.settings.job_ttl)
        self._read_at = -math.inf
        self._admitted: dict[str, _Admitted] = {}
        # A model's lines start in their order, and only the first that waits asks Redis.
        self._first_in_line = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._in_order = asyncio.Lock()
        self._has_settled = asyncio.Event()
        gateway.duties.repeat(self._limiter.renew, gateway.settings.job_ttl / 3)

    @property
    def is_idle(self) -> bool:
        """Lines are waiting, and none is running."""
        has_lines = bool(self._admitted) or any(lock.locked() for lock in self._first_in_line.values())
        return has_lines and all(line.is_waiting for line in self._admitted.values())

    async def follow(self, original: ApiKey) -> str | None:
        """Reads the key again, if that is due. If it has ended, says how, as in `has expired`."""
        if not original.is_stored:
            self.api_key = original
        elif time.monotonic() - self._read_at >= REFRESH_EVERY:
            entries = (await read_stored(self._link)).by_id().get(original.id)
            self._read_at = time.monotonic()
            if not entries:
                self.api_key = original
                return "is no longer in Redis"
            self.api_key = current_of(entries)
        return "was revoked" if self.api_key.is_revoked else "has expired" if self.api_key.has_expired else None

    async def admit(self, job_id: str, tokens: Estimate, model: str, queue: JobQueue | None) -> None:
        """Waits until the line may start. Raises RequestError if a budget is spent."""
        async with self._in_order:  # Redis's answers could overtake each other.
            begun = await queue.standing(job_id) if queue else None
        is_waiting = bool(begun and begun.is_waiting)
        if begun:  # It does not queue, since the first in line may be waiting for it to end.
            await self._limiter.admit_line(self.api_key, job_id, tokens, model, is_resumed=True, is_waiting=is_waiting)
        else:
            async with self._first_in_line[model]:
                pauses = back_off(longest=0.5)
                while not await self._limiter.admit_line(self.api_key, job_id, tokens, model, is_resumed=False):
                    await wait_for_event(self._has_settled, next(pauses))
        self._admitted[job_id] = _Admitted(queue, is_waiting, is_waiting)

    async def watch(self) -> None:
        """A line that is found waiting twice in a row gives up its place, until a worker takes it."""
        changes = {}
        for job_id, line in list(self._admitted.items()):
            standing = await line.queue.standing(job_id) if line.queue else None
            is_seen_waiting = bool(standing and standing.is_waiting)
            if (is_waiting := is_seen_waiting and line.was_seen_waiting) != line.is_waiting:
                changes[job_id] = line.is_waiting = is_waiting
            line.was_seen_waiting = is_seen_waiting
        if changes:
            await self._limiter.mark_waiting(self.api_key, changes)

    async def settle(self, job_id: str, queue: JobQueue) -> None:
        """Charges a line's tokens before it frees those that were reserved for it."""
        if self.api_key.is_metered:
            await self._limiter.charge(self.api_key, queue)
        if self.api_key.is_limited or job_id in self._admitted:
            await self._close(job_id)

    async def release(self, job_id: str) -> None:
        """For a line that never had a job."""
        if job_id in self._admitted:
            await self._close(job_id)

    async def release_all(self) -> None:
        for job_id in list(self._admitted):
            await self._close(job_id)

    async def _close(self, job_id: str) -> None:
        await self._limiter.close(self.api_key, job_id)
        self._admitted.pop(job_id, None)
        self._has_settled.set()
