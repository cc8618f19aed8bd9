"""A key's requests and tokens a minute, and its concurrency, counted in Redis across all gateways."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from api.jobs.follow import Reader
from api.jobs.stored import JobGoneError, StoredJob
from api.jobs.submit import OnRelease
from api.results import Tally
from shared.api_keys import ApiKey
from shared.errors import Code, RequestError
from shared.queue import scripts
from shared.redis.link import Link, RedisUnavailableError
from shared.redis.names import limit_keys

_WATCH_EVERY = 0.5


class Admission(NamedTuple):
    # OpenAI's rate-limit headers.
    headers: dict[str, str]
    # To be called once the request is over.
    settle: OnRelease | None


class Limiter:
    def __init__(self, link: Link, job_ttl: float, is_ending: Callable[[], bool]) -> None:
        """The open requests of a gateway that has died stop counting after `job_ttl`, as its jobs do."""
        self._link, self._ttl, self._is_ending = link, job_ttl, is_ending
        self._open: dict[str, tuple[ApiKey, Counter[str]]] = {}

    async def admit(self, key: ApiKey, job_id: str, *, is_resumed: bool = False) -> Admission:
        if not key.is_limited:
            return Admission({}, None)
        refusal, *amounts = await self._run(key, admit=True, is_resumed=is_resumed, open=[job_id])
        headers, waits = {}, {"concurrency": 1.0}
        limits = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute}
        for (kind, limit), left in zip(limits.items(), map(float, amounts), strict=True):
            if limit:
                waits[kind] = (1 - left) * 60 / limit
                headers[f"x-ratelimit-limit-{kind}"] = str(limit)
                headers[f"x-ratelimit-remaining-{kind}"] = str(max(int(left), 0))
                headers[f"x-ratelimit-reset-{kind}"] = f"{math.ceil((limit - left) * 60 / limit)}s"
        if kind := refusal.decode():
            what = f"{key.concurrency} requests at once" if kind == "concurrency" else f"{limits[kind]} {kind} a minute"
            wait = max(math.ceil(waits[kind]), 1)
            message = f"This key has reached its limit of {what}. Try again in {wait} s."
            raise RequestError(Code.RATE_LIMIT_EXCEEDED, message, headers=headers | {"retry-after": str(wait)})
        self._open.setdefault(key.id, (key, Counter()))[1][job_id] += 1
        return Admission(headers, partial(self._settle, key))

    async def keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(self._ttl / 3)
            for key, jobs in list(self._open.values()):
                with suppress(RedisUnavailableError):
                    if jobs and key.concurrency:
                        await self._run(key, open=list(jobs))

    async def _settle(self, key: ApiKey, reader: Reader) -> None:
        """Charge a job's tokens. One that runs on without its client counts all the same, and holds its place."""
        job_id, keep_ms, transcript = reader.first_id, reader.terms.keep_ms, reader.transcript
        tally, has_ended = Tally(reader.job), transcript.has_ended or not keep_ms
        tally.prompt_tokens, tally.completion_tokens = transcript.prompt_tokens, transcript.completion_tokens
        has_ended = has_ended or await self._count_the_rest(reader, tally)
        tokens = 0 if reader.job.task == "tokenize" else tally.total_tokens
        self._open[key.id] = (key, self._open[key.id][1] - Counter([job_id]))
        with suppress(RedisUnavailableError):
            close = job_id if has_ended else None
            await self._run(key, job_id, close=close, charge=tokens if key.tokens_per_minute else None, keep_ms=keep_ms)

    async def _count_the_rest(self, reader: Reader, tally: Tally) -> bool:
        """Whether the job has ended, as it will have unless this gateway stops first."""
        stored, head = StoredJob(self._link, reader.job.model, reader.id), reader.transcript.head
        while not self._is_ending():
            try:
                async for chunks in stored.chunks_after(head):
                    for chunk in chunks:
                        tally.count(chunk)
                    head = chunks[-1].head
                    if chunks[-1].done:
                        return True
            except JobGoneError:
                return True
            except RedisUnavailableError:
                pass
            await asyncio.sleep(_WATCH_EVERY)
        return False

    async def _run(self, key: ApiKey, job_id: str = "", **options: Any) -> list[bytes]:
        limits = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute, "concurrency": key.concurrency}
        options |= limits | {"ttl_ms": int(self._ttl * 1000)}
        reply: list[bytes] = await scripts.limits.run(self._link, limit_keys(key.id, job_id), **options)
        return reply
