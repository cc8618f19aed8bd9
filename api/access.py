"""Who is calling, and whether they may."""

import hashlib
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from shared.errors import Code, Failure

OPEN_PATHS = frozenset({"/health", "/ready", "/healthz", "/readyz"})
_NO_KEY = Failure(Code.INVALID_API_KEY, "This server needs one of its API keys, as a Bearer token or in x-api-key.")


def caller_of(headers: Headers) -> str:
    """A hash of the API key that was given, whether or not the gateway checks it."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return _hashed(token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", token))


class KeyCheck:
    def __init__(self, app: ASGIApp, keys: list[str], refuse: Callable[[str, Failure, Headers], Response]) -> None:
        """`refuse` words an error as the route at a path does."""
        # Comparing hashes gives nothing of a key away by its timing.
        self._app, self._callers, self._refuse = app, frozenset(map(_hashed, keys)), refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            headers = Headers(scope=scope)
            # Anthropic's clients may send both headers, each from a variable of its own.
            if not self._callers & {caller_of(headers), _hashed(headers.get("x-api-key", ""))}:
                app = self._refuse(scope["path"], _NO_KEY, headers)
        await app(scope, receive, send)


def _hashed(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
