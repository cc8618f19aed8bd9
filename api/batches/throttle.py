"""Holds the lines of a batch to the limits that its API key has now."""

import asyncio
import math
import time

from api.dialects.base import GenerationRequest
from api.gateway import Gateway
from api.http.access import REFRESH_EVERY, Estimate, Limiter
from shared.api_keys import ANYONE, ApiKey, current_of, read_stored
from shared.chunks import encode
from shared.jobs import GenerateJob, PoolJob, PromptJob
from shared.system.tasks import back_off, wait_for_event

_LONG_REPLY = 1024
# For a model that no worker has loaded yet.
_UNKNOWN_CONTEXT = 2**20
# If a run dies between charging a line and recording it, the next run has this long not to charge it again.
_CHARGED_MS = 600_000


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


class Throttle:
    def __init__(self, gateway: Gateway) -> None:
        """`follow` must be called first."""
        self.api_key = ANYONE
        self._link, self._limiter = gateway.link, Limiter(gateway.link, gateway.settings.job_ttl)
        self._read_at = -math.inf
        self._admitted: set[str] = set()
        # Lines start in their order, and only the first that waits asks Redis.
        self._first_in_line = asyncio.Lock()
        self._has_settled = asyncio.Event()
        gateway.duties.repeat(self._limiter.renew, gateway.settings.job_ttl / 3)

    @property
    def is_idle(self) -> bool:
        """Lines are waiting, and none is running."""
        return self._first_in_line.locked() and not self._admitted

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

    async def admit(self, job_id: str, tokens: Estimate, *, is_begun: bool) -> None:
        """Waits until the line may start. Raises RequestError if a budget is spent."""
        if is_begun:  # It does not queue, since the first in line may be waiting for it to end.
            await self._limiter.admit_line(self.api_key, job_id, tokens, is_resumed=True)
        else:
            async with self._first_in_line:
                pauses = back_off(longest=0.5)
                while not await self._limiter.admit_line(self.api_key, job_id, tokens, is_resumed=False):
                    await wait_for_event(self._has_settled, next(pauses))
        self._admitted.add(job_id)

    async def settle(self, job_id: str, tokens: int) -> None:
        """Also for a line that began before the key had limits."""
        if self.api_key.is_limited or job_id in self._admitted:
            await self._limiter.settle(self.api_key, job_id, tokens, _CHARGED_MS if tokens else None, has_ended=True)
            self._admitted.discard(job_id)
            self._has_settled.set()

    async def release(self, job_id: str) -> None:
        """For a line that never had a job."""
        if job_id in self._admitted:
            await self.settle(job_id, 0)
