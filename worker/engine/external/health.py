"""Judges whether a server works, so that a job is never blamed for the server's failure."""

import asyncio
import time

import httpx

from shared.errors import brief
from worker.engine.external.server import LONGEST_SILENCE, Server, StatusError, checked
from worker.engine.protocol import Request

_TICK = 0.25
# One lost connection should not end a worker, and no server restarts within this many ticks.
_CANARY_TRIES = 3


class Health:
    """It runs on the engine's event loop. Other threads may read `fault` and `ticks`, and set `has_work`."""

    def __init__(self, server: Server, http: httpx.AsyncClient, patience: float, check_seconds: float) -> None:
        """`check_seconds` is how long the health check of a sound server takes."""
        self.ticks = 0
        self.has_work = False
        self._server, self._http = server, http
        self._tick = min(_TICK, patience / 4)
        self._check_timeout = patience / 2 + check_seconds
        # Seconds since a token or a passed check, and seconds with work but no token.
        self._silent_for = self._stalled_for = 0.0
        self._check_error: str | None = None
        self._canary_error: str | None = None
        self._canary_lock = asyncio.Lock()
        # When the last canary that passed was sent, and when one last failed.
        self._passed_at = self._failed_at = float("-inf")

    @property
    def fault(self) -> str | None:
        """Why the server cannot serve now, if it cannot. It clears on recovery."""
        label = self._server.label
        if error := self._canary_error:
            return f"{label} failed: {error}"
        if (error := self._check_error) and self._silent_for >= 2 * self._check_timeout:
            return f"{label} has stopped answering ({error})"
        if self._stalled_for >= LONGEST_SILENCE:
            return f"{label} has made no token for {LONGEST_SILENCE} s"
        return None

    def note_token(self) -> None:
        self._silent_for = self._stalled_for = 0.0

    async def watch(self) -> None:
        await asyncio.gather(self._keep_time(), self._keep_checking())

    async def is_outage(self) -> bool:
        """Whether a request has just failed because the server fails them all, going by a canary: a plain request
        for one token. Returns only once the server generates; until then, `fault` says why it does not."""
        asked_at = time.monotonic()
        async with self._canary_lock:  # Streams that fail together share a canary.
            if self._passed_at < asked_at:
                await self._wait_for_canary()
        return self._failed_at >= asked_at

    async def _wait_for_canary(self) -> None:
        failures = 0
        try:
            while True:
                sent_at = time.monotonic()
                try:
                    await self._send_canary()
                except Exception as error:
                    if not (isinstance(error, StatusError) and error.is_overload):
                        self._failed_at, failures = time.monotonic(), failures + 1
                        self._canary_error = brief(error) if failures >= _CANARY_TRIES else None
                    await asyncio.sleep(_TICK)
                else:
                    self._passed_at = sent_at
                    return
        finally:
            self._canary_error = None

    async def _send_canary(self) -> None:
        async for _ in self._server.generate(self._http, Request("canary", [0], max_tokens=1)):
            self.note_token()
            return
        raise RuntimeError("it ended a reply without a token")

    async def _keep_time(self) -> None:
        """Ticks are counted, not the clock, so a worker that was paused does not blame the server."""
        while True:
            await asyncio.sleep(self._tick)
            self.ticks += 1
            self._silent_for += self._tick
            self._stalled_for = self._stalled_for + self._tick if self.has_work else 0.0

    async def _keep_checking(self) -> None:
        while True:
            try:
                checked(await self._http.get("/health", timeout=self._check_timeout))
            except (httpx.HTTPError, StatusError) as error:
                self._check_error = brief(error)
            else:
                self._check_error, self._silent_for = None, 0.0
            await asyncio.sleep(self._tick)
