"""Who is calling, and whether they may."""

import asyncio
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from api.http.errors import failure_of
from shared.api_keys import ANYONE, ApiKey, hashed, id_of, read_keys
from shared.errors import Code, Failure, RequestError
from shared.jobs import Job
from shared.redis.link import Link, RedisUnavailableError
from shared.redis.names import OPEN_GATEWAYS
from shared.settings import GatewaySettings

# The health checks, and the page's static files.
OPEN_PATHS = re.compile(r"/|/(health|ready)z?|/page/[a-z]+\.[a-z]+")
_NO_KEY = Failure(Code.INVALID_API_KEY, "This server needs one of its API keys, as a Bearer token or in x-api-key.")
_REFRESH_EVERY = 1.0


class Keyring:
    """Every key is held in memory, so that a request costs no look-up, and an outage of Redis locks nobody out."""

    def __init__(self, link: Link, settings: GatewaySettings) -> None:
        self._link, self._settings = link, settings
        self._given = {hashed(secret): ApiKey(id_of(secret)) for secret in settings.api_keys}
        self._stored: dict[str, ApiKey] | None = None

    async def find(self, secrets: list[str]) -> ApiKey | None:
        # Looking up hashes gives nothing of a key away by its timing.
        for digest in map(hashed, secrets):
            if digest not in self._given and self._stored is None:
                self._stored = await read_keys(self._link)
            if (key := self._given.get(digest) or (self._stored or {}).get(digest)) and not key.is_revoked:
                return key
        return None

    async def keep_fresh(self) -> None:
        while True:
            with suppress(RedisUnavailableError):
                if self._settings.checks_keys:
                    self._stored = await read_keys(self._link)
                else:  # So that whoever adds a key can be told that it guards nothing.
                    place = f"{socket.gethostname()}:{self._settings.port}"
                    await self._link.call("ZADD", OPEN_GATEWAYS, time.time() + 5 * _REFRESH_EVERY, place)
                    await self._link.call("ZREMRANGEBYSCORE", OPEN_GATEWAYS, 0, time.time())
            await asyncio.sleep(_REFRESH_EVERY)


class KeyCheck:
    def __init__(self, app: ASGIApp, keyring: Keyring, refuse: Callable[[str, Failure, Headers], Response]) -> None:
        """`refuse` words an error as the route at a path does."""
        self._app, self._keyring, self._refuse = app, keyring, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and not OPEN_PATHS.fullmatch(scope["path"]):
            headers = Headers(scope=scope)
            try:
                if key := await self._keyring.find(secrets_of(headers)):
                    scope["api_key"] = key
                else:
                    app = self._refuse(scope["path"], _NO_KEY, headers)
            except RedisUnavailableError as error:
                app = self._refuse(scope["path"], failure_of(error), headers)
        await app(scope, receive, send)


def secrets_of(headers: Headers) -> list[str]:
    """Anthropic's clients may send both headers, each from a variable of its own."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return list(filter(None, [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]))


def key_of(request: Request) -> ApiKey:
    key: ApiKey = request.scope.get("api_key", ANYONE)
    return key


def may_use(key: ApiKey, name: str, alias_of: str | None) -> bool:
    return key.models is None or name in key.models or alias_of in key.models


def check_model(key: ApiKey, job: Job) -> None:
    """A key that may use a model may use its aliases, but its adapters only by their own names."""
    if not may_use(key, job.name, None if job.adapter else job.model):
        message = f"This key may not use {job.name}; it may use {', '.join(key.models or ()) or 'no model'}."
        raise RequestError(Code.FORBIDDEN, message, "model")
