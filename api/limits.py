"""A key's requests and tokens a minute, and its concurrency, counted in Redis across all gateways."""

import asyncio
import math
from collections import Counter
from contextlib import suppress
from typing import Any

from shared import scripts
from shared.api_keys import ApiKey
from shared.errors import Code, RequestError
from shared.keys import limit_keys
from shared.link import Link, RedisUnavailableError


class RateLimitError(RequestError):
    def __init__(self, message: str, headers: dict[str, str]) -> None:
        super().__init__(Code.RATE_LIMIT_EXCEEDED, message)
        self.headers = headers


class Limiter:
    def __init__(self, link: Link, job_ttl: float) -> None:
        """The open requests of a gateway that has died stop counting after `job_ttl`, as its jobs do."""
        self._link, self._ttl = link, job_ttl
        self._open: dict[str, tuple[ApiKey, Counter[str]]] = {}

    async def admit(self, key: ApiKey, job_id: str, *, is_resumed: bool) -> dict[str, str]:
        """OpenAI's rate-limit headers. Unless this raises, the caller must `settle` for a limited key."""
        if not key.is_limited:
            return {}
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
            raise RateLimitError(message, headers | {"retry-after": str(wait)})
        self._open.setdefault(key.id, (key, Counter()))[1][job_id] += 1
        return headers

    async def settle(self, key: ApiKey, job_id: str, tokens: int, *, keep_ms: int | None, has_ended: bool) -> None:
        """Charge a job's tokens. One that runs on without its client holds its place until that lapses."""
        self._open[key.id][1].subtract([job_id])
        self._open[key.id] = (key, +self._open[key.id][1])
        with suppress(RedisUnavailableError):
            close = job_id if has_ended else None
            await self._run(key, job_id, close=close, charge=tokens if key.tokens_per_minute else None, keep_ms=keep_ms)

    async def keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(self._ttl / 3)
            for key, jobs in list(self._open.values()):
                with suppress(RedisUnavailableError):
                    if jobs and key.concurrency:
                        await self._run(key, open=list(jobs))

    async def _run(self, key: ApiKey, job_id: str = "", **options: Any) -> list[bytes]:
        limits = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute, "concurrency": key.concurrency}
        options |= limits | {"ttl_ms": int(self._ttl * 1000)}
        reply: list[bytes] = await scripts.limits.run(self._link, limit_keys(key.id, job_id), **options)
        return reply
