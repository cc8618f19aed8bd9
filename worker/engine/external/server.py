"""What the external engine needs from a server, and the HTTP that all of them have in common."""

import hashlib
import json
from collections.abc import AsyncIterator
from typing import Any, Protocol

import httpx

from worker.engine.protocol import Output, Request, UnsupportedError

# A server may pass its health check and yet never generate. Only this much silence tells that from a long prefill.
LONGEST_SILENCE = 600


class Server(Protocol):
    """One program's way of generating from token ids."""

    label: str
    # Arguments for an httpx client.
    address: dict[str, Any]

    def generate(self, http: httpx.AsyncClient, request: Request) -> AsyncIterator[Output]:
        """Continue prompt and output. It may stop at any point, and is then asked again."""

    async def pick(self, http: httpx.AsyncClient, request: Request, allowed: bytes) -> Output:
        """Draw one of the allowed tokens. A server that cannot do this lists "constraint" in `lacks`."""
        raise UnsupportedError("it enforces no constraint")

    def can_continue(self, output: list[int]) -> bool:
        """Whether `generate` can resume from here. If not, a constrained reply goes on by `pick`."""
        return True

    @property
    def death(self) -> str | None:
        """If the server is our child process and has exited, the reason."""
        return None

    def transport(self) -> httpx.AsyncBaseTransport | None:
        return None

    def close(self) -> None:
        return


class StatusError(RuntimeError):
    """An error that the server reported, as its response's status or as an event of a stream."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"status {status}, {message}")
        self.status, self.message = status, message

    @classmethod
    def of(cls, body: Any, status: int = 500) -> "StatusError":
        """From a JSON body or event. An event's status is its `code`, since its response began with 200."""
        error = body.get("error", body) if isinstance(body, dict) else body
        if not isinstance(error, dict):
            return cls(status, str(error))
        code = error.get("code")
        is_status = isinstance(code, int) and 400 <= code < 600
        return cls(int(error["code"]) if is_status else status, str(error.get("message") or json.dumps(error)))

    @property
    def is_overload(self) -> bool:
        return self.status in (408, 429, 503)

    @property
    def is_refusal(self) -> bool:
        return 400 <= self.status < 500 and not self.is_overload


def checked(response: httpx.Response) -> httpx.Response:
    """Raises StatusError, which quotes the server's reason. httpx's own error would quote its address instead."""
    if response.is_success:
        return response
    try:
        body = response.json()
    except ValueError:
        body = response.text or response.reason_phrase
    raise StatusError.of(body, response.status_code)


async def events(http: httpx.AsyncClient, route: str, body: dict[str, Any]) -> AsyncIterator[Any]:
    """The JSON of each server-sent event."""
    async with http.stream("POST", route, json=body) as response:
        if not response.is_success:
            await response.aread()
            checked(response)
        pending = b""
        # Not `aiter_lines`, which also breaks at the separators that JSON leaves as they are.
        async for part in response.aiter_bytes():
            *lines, pending = (pending + part).split(b"\n")
            for line in lines:
                if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                    event = json.loads(data.decode(errors="replace"))
                    if "error" in event:
                        raise StatusError.of(event)
                    yield event


def seed_of(request: Request, *, is_positional: bool = False) -> int:
    """A continuation gets a seed of its own, or it would draw again the numbers of the reply's start. A server that
    mixes each token's position into the seed (`is_positional`) needs the same one throughout."""
    start = 0 if is_positional else len(request.output)
    digest = hashlib.blake2b(repr((request.seed, start)).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1
