"""API keys: who is calling, which models they may use, and how much."""

import asyncio
import logging
import math
import re
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from api.http.errors import failure_of
from shared.api_keys import ANYONE, ApiKey, StoredKeys, current_of, drop_old_secrets, hashed, id_of, read_stored
from shared.budgets import periods
from shared.errors import Code, Failure, RedisCallError, RequestError
from shared.jobs import Job
from shared.queue.job_queue import Bill, JobQueue
from shared.redis.link import Link, RedisUnavailableError, ScriptError
from shared.redis.names import OPEN_GATEWAYS, limit_keys, spent_key
from shared.redis.scripts import Script, read_lua
from shared.settings import GatewaySettings
from shared.times import show_moment

logger = logging.getLogger(__name__)

# The health checks, the static files of the page and the reference, and links to pictures, which have their own tokens.
OPEN_PATHS = re.compile(
    r"/|/docs/?|/(health|ready)z?|/(page|docs)/[a-z]+\.[a-z]+|/generated-images/[0-9a-f]{32}\.(png|jpeg|webp)"
)
_NO_KEY = Failure(Code.INVALID_API_KEY, "This server needs one of its API keys, as a Bearer token or in x-api-key.")
REFRESH_EVERY = 1.0
_LIMITS = Script(read_lua("api.http", "limits"))
# A period's count outlives it by this much, for a gateway whose clock is behind.
_SPENT_GRACE = 3600
# Ended requests wait for the next `collect` until their tokens add up to this share of what their key has left.
_DEFERRED_SHARE = 0.01
_WAIT_FOR_CHARGE = 0.25


class Keyring:
    """Every key is held in memory, so that a request costs no look-up, and an outage of Redis locks nobody out."""

    def __init__(self, link: Link, settings: GatewaySettings) -> None:
        self._link, self._settings = link, settings
        self._given = {hashed(secret): ApiKey(id_of(secret)) for secret in settings.api_keys}
        self._stored: dict[str, ApiKey] | None = None
        self._damaged: set[bytes] = set()
        self._asked_at = 0.0

    async def find(self, secrets: list[str]) -> ApiKey | None:
        """Raises RequestError for a key whose time is up, so that its holder learns why."""
        reason = ""
        # Looking up hashes gives nothing of a key away by its timing.
        for digest in map(hashed, secrets):
            if digest not in self._given and self._stored is None:
                await self.read()
            if (api_key := self._given.get(digest) or (self._stored or {}).get(digest)) and not api_key.is_revoked:
                if api_key.has_old_secret:
                    continue
                if not api_key.has_expired:
                    return api_key
                reason = f"This key expired at {show_moment(api_key.expires_at or 0)}."
        if reason:
            raise RequestError(Code.INVALID_API_KEY, reason)
        return None

    async def refresh(self) -> None:
        if self._settings.checks_keys:
            await drop_old_secrets(self._link, await self.read())
        else:  # So that `baton keys add` can warn that this gateway checks no keys.
            place = f"{socket.gethostname()}:{self._settings.port}"
            await self._link.call("ZADD", OPEN_GATEWAYS, time.time() + 5 * REFRESH_EVERY, place)
            await self._link.call("ZREMRANGEBYSCORE", OPEN_GATEWAYS, 0, time.time())

    async def read(self) -> StoredKeys:
        asked_at = time.monotonic()
        try:
            stored = await read_stored(self._link)
        except ScriptError as error:
            reason = "holds the wrong type of value in place of the API keys (WRONGTYPE)"
            raise RedisUnavailableError(str(error), reason) from error
        if asked_at >= self._asked_at:  # A slow reading must not undo a later one.
            for digest in stored.damaged.keys() - self._damaged:
                logger.error("%s", stored.damaged[digest])
            self._stored, self._damaged, self._asked_at = stored.keys, set(stored.damaged), asked_at
        return stored


class KeyCheck:
    def __init__(self, app: ASGIApp, keyring: Keyring, refuse: Callable[[str, Failure, Headers], Response]) -> None:
        """`refuse` words an error as the route at a path does."""
        self._app, self._keyring, self._refuse = app, keyring, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and not OPEN_PATHS.fullmatch(scope["path"]):
            headers = Headers(scope=scope)
            try:
                if api_key := await self._keyring.find(secrets_of(headers)):
                    scope["api_key"], scope["keyring"] = api_key, self._keyring
                else:
                    app = self._refuse(scope["path"], _NO_KEY, headers)
            except (RedisUnavailableError, RequestError) as error:
                app = self._refuse(scope["path"], failure_of(error), headers)
        await app(scope, receive, send)


def secrets_of(headers: Headers) -> list[str]:
    """Anthropic's clients may send both headers, each from a variable of its own."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return list(filter(None, [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]))


def api_key_of(request: Request) -> ApiKey:
    api_key: ApiKey = request.scope.get("api_key", ANYONE)
    return api_key


async def refresh_keys(request: Request) -> None:
    """So that a change which this request has made holds at once on this gateway."""
    if keyring := request.scope.get("keyring"):
        with suppress(RedisCallError):
            await keyring.read()


def may_use(api_key: ApiKey, name: str, alias_of: str | None) -> bool:
    return api_key.models is None or name in api_key.models or alias_of in api_key.models


def check_model(api_key: ApiKey, job: Job) -> None:
    """A key that may use a model may use its aliases, but its adapters only by their own names."""
    if not may_use(api_key, job.name, None if job.adapter else job.model):
        message = f"This key may not use {job.name}; it may use {', '.join(api_key.models or ()) or 'no model'}."
        raise RequestError(Code.FORBIDDEN, message, "model")


class Estimate(NamedTuple):
    """A job's tokens, before it has run."""

    likely: int
    most: int


@dataclass
class _Account:
    """What this process knows of one API key."""

    # As it was at its latest request.
    api_key: ApiKey
    open_jobs: Counter[str] = field(default_factory=Counter)
    # Of its tightest limit on tokens.
    tokens_left: float = 0
    deferred_tokens: int = 0
    charging: asyncio.Event | None = None


class Limiter:
    """Requests and tokens a minute, concurrency and budgets, counted in Redis across all gateways.

    Tokens are charged from what a model's queue has counted as it stored them, and not from what a reader has seen.
    """

    def __init__(self, link: Link, job_ttl: float) -> None:
        """The open requests of a gateway that has died stop counting after `job_ttl`, as its jobs do."""
        self._link, self._ttl = link, job_ttl
        self._accounts: dict[str, _Account] = {}
        self._has_lines = False

    async def admit(self, api_key: ApiKey, job_id: str, *, is_resumed: bool = False) -> dict[str, str]:
        """Gives OpenAI's rate-limit headers. Unless this raises, the caller must `close` the job."""
        # A client's next request can arrive before its last has been charged.
        if (account := self._accounts.get(api_key.id)) and account.charging and not account.charging.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(account.charging.wait(), _WAIT_FOR_CHARGE)
        kind, amounts = await self._admit(api_key, job_id, {"is_resumed": is_resumed})
        headers, waits = {}, {"concurrency": 1.0}
        limits = {"requests": api_key.requests_per_minute, "tokens": api_key.tokens_per_minute}
        for (name, limit), left in zip(limits.items(), map(float, amounts), strict=True):
            if limit:
                waits[name] = (1 - left) * 60 / limit
                headers[f"x-ratelimit-limit-{name}"] = str(limit)
                headers[f"x-ratelimit-remaining-{name}"] = str(max(int(left), 0))
                headers[f"x-ratelimit-reset-{name}"] = f"{math.ceil((limit - left) * 60 / limit)}s"
        if kind:
            what = f"{limits[kind]} {kind} a minute" if kind in limits else f"{api_key.concurrency} requests at once"
            wait = max(math.ceil(waits[kind]), 1)
            message = f"This key has reached its limit of {what}. Try again in {wait} s."
            raise RequestError(Code.RATE_LIMIT_EXCEEDED, message, headers=headers | {"retry-after": str(wait)})
        return headers

    async def admit_line(
        self,
        api_key: ApiKey,
        job_id: str,
        estimate: Estimate,
        model: str = "",
        *,
        is_resumed: bool,
        is_waiting: bool = False,
    ) -> bool:
        """Whether a batch's line may start now, and must then be closed. Only a spent budget raises."""
        self._has_lines = True
        line = estimate._asdict() | {"model": model, "is_waiting": is_waiting}
        kind, _ = await self._admit(api_key, job_id, {"is_resumed": is_resumed, "line": line})
        return not kind

    async def mark_waiting(self, api_key: ApiKey, lines: Mapping[str, bool]) -> None:
        """Whether each line is only waiting, by its job's id. One that is holds back only lines for its own model."""
        await self._run(api_key, {"waiting": lines})

    async def renew(self) -> None:
        for account in list(self._accounts.values()):
            with suppress(RedisCallError):
                if account.open_jobs and (account.api_key.concurrency or self._has_lines):
                    await self._run(account.api_key, {"renew": list(account.open_jobs)})

    async def close(self, api_key: ApiKey, job_id: str, *, has_ended: bool = True) -> None:
        """Frees a job's place. That of a job which runs on is left to its other readers, or else to lapse."""
        if account := self._accounts.get(api_key.id):
            account.open_jobs -= Counter([job_id])
        if has_ended:
            await self._run(api_key, {"close": job_id})

    async def charge_soon(self, api_key: ApiKey, queue: JobQueue, tokens: int) -> None:
        """After a request of about this many tokens. Far from its limits, a key can wait for `collect`."""
        account = self._accounts[api_key.id]
        account.deferred_tokens += tokens
        if account.deferred_tokens > account.tokens_left * _DEFERRED_SHARE:
            account.deferred_tokens = 0
            account.charging = charging = asyncio.Event()
            try:
                await self.charge(account.api_key, queue)
            finally:
                charging.set()

    async def charge(self, api_key: ApiKey, queue: JobQueue) -> None:
        """All that the key owes for one model. If this fails, `collect` makes up for it."""
        if bills := await queue.bills(api_key.id):
            await self.pay(api_key, bills)
            await queue.drop_bills(bills)

    async def collect(self, models: Iterable[str]) -> None:
        """Charges all that any key owes, whichever gateway took its requests, and whatever became of that."""
        keys = None
        for queue in [JobQueue(self._link, model) for model in models]:
            with suppress(RedisCallError):  # On a Cluster, the other models' nodes may be well.
                if not (bills := await queue.bills()):
                    continue
                keys = keys or (await read_stored(self._link)).by_id()
                for key_id in {bill.api_key_id for bill in bills}:
                    with suppress(RedisCallError):
                        own = [bill for bill in bills if bill.api_key_id == key_id]
                        if key_id in keys:
                            await self.pay(current_of(keys[key_id]), own)
                        await queue.drop_bills(own)

    async def pay(self, api_key: ApiKey, bills: Iterable[Bill]) -> None:
        await self._run(api_key, {"bills": {bill.id: bill.tokens for bill in bills}})

    async def _admit(self, api_key: ApiKey, job_id: str, call: dict[str, object]) -> tuple[str, list[bytes]]:
        """The limit that refuses it, if any, and what is left in the buckets."""
        refusal, requests, tokens, budget = await self._run(api_key, call | {"admit": job_id})
        if kind := refusal.decode():
            _raise_if_budget(api_key, kind)
        else:
            account = self._accounts[api_key.id] = self._accounts.get(api_key.id) or _Account(api_key)
            account.api_key = api_key
            account.open_jobs[job_id] += 1
            in_bucket = float(tokens) if api_key.tokens_per_minute else math.inf
            account.tokens_left = min(in_bucket, budget if budget >= 0 else math.inf)
        return kind, [requests, tokens]

    async def _run(self, api_key: ApiKey, call: dict[str, object]) -> Any:
        keys = limit_keys(api_key.id)
        call |= {"requests": api_key.requests_per_minute, "tokens": api_key.tokens_per_minute}
        call |= {"concurrency": api_key.concurrency, "ttl_ms": int(self._ttl * 1000)}
        if any(api_key.budgets):
            running = periods()
            keys += [spent_key(api_key.id, period.name) for period in running]
            call["budgets"] = [
                {"unit": period.unit, "limit": limit or 0, "kept_until": period.ends_at + _SPENT_GRACE}
                for period, limit in zip(running, api_key.budgets, strict=True)
            ]
        return await _LIMITS.run(self._link, keys, call)


def _raise_if_budget(api_key: ApiKey, refusal: str) -> None:
    for period, limit in zip(periods(), api_key.budgets, strict=True):
        if refusal == period.unit:
            again = show_moment(period.ends_at)
            message = f"This key has spent its budget of {limit} tokens a {period.unit}. It starts again at {again}."
            wait = max(math.ceil(period.ends_at - time.time()), 1)
            raise RequestError(Code.INSUFFICIENT_QUOTA, message, headers={"retry-after": str(wait)})
