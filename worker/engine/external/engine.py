"""Streams each sequence from a server. A takeover is a new request there, with the reply so far in its prompt."""

import asyncio
import dataclasses
import hashlib
import json
import threading
import time
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import httpx

from shared.errors import brief
from worker.engine.protocol import Engine, EngineInfo, Output, Request, UnsupportedError

# A server may answer its health check and yet never generate. This much silence fails the sequence.
LONGEST_SILENCE = 600
_PROBE_EVERY = 0.25
_STEP_SECONDS = 0.005


class Server(Protocol):
    """One program's way of generating from token ids."""

    label: str
    # Arguments for an httpx client.
    address: dict[str, Any]

    def generate(self, http: httpx.AsyncClient, request: Request) -> AsyncIterator[Output]:
        """Continue prompt and output. It may stop at any point, and is then asked again."""

    async def pick(self, http: httpx.AsyncClient, request: Request, allowed: bytes) -> Output:
        """One token, of those allowed. A server that cannot has "constraint" among what it lacks."""
        raise UnsupportedError("it enforces no constraint")

    def can_continue(self, output: list[int]) -> bool:
        """If not, a constrained reply goes on by `pick`."""
        return True

    @property
    def death(self) -> str | None:
        """Why it has ended, if it is our child and has."""
        return None

    def transport(self) -> httpx.AsyncBaseTransport | None:
        return None

    def close(self) -> None:
        return


class ExternalEngine(Engine):
    def __init__(self, info: EngineInfo, server: Server, patience: float) -> None:
        """A server that fails its health check for `patience` seconds is given up on."""
        self.info = info
        self._server, self._patience = server, patience
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        timeout = httpx.Timeout(LONGEST_SILENCE, connect=patience)
        self._http = httpx.AsyncClient(**server.address, transport=server.transport(), limits=limits, timeout=timeout)
        # What has to be asked for, and whether the last answer broke its constraint.
        self._unsent: dict[Hashable, bool] = {}
        self._streams: dict[Hashable, Future[None]] = {}
        # Each with the request that it is for, since one that was aborted may have been added again.
        self._arrivals: SimpleQueue[tuple[Request, Output | Exception | None]] = SimpleQueue()
        self._requests: dict[Hashable, Request] = {}
        self._signs_of_life = 0
        self._silence: str | None = None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="external", daemon=True).start()
        self._probing = asyncio.run_coroutine_threadsafe(self._keep_probing(), self._loop)

    @property
    def progress(self) -> int:
        return self._signs_of_life

    @property
    def fault(self) -> str | None:
        return self._server.death or self._silence

    def add(self, request: Request) -> None:
        self._requests[request.id], self._unsent[request.id] = request, False

    def abort(self, request_id: Hashable) -> None:
        self._requests.pop(request_id, None)
        self._unsent.pop(request_id, None)
        if stream := self._streams.pop(request_id, None):
            stream.cancel()  # Closing the connection is what stops the server.

    def step(self) -> list[Output]:
        for request_id, was_forbidden in self._unsent.items():
            request = self._requests[request_id]
            constraint = request.constraint if was_forbidden or not self._server.can_continue(request.output) else None
            allowed = constraint.allowed([]) if constraint else None
            self._streams[request_id] = asyncio.run_coroutine_threadsafe(self._stream(request, allowed), self._loop)
        self._unsent.clear()
        return [output for output in map(self._admit, self._gather()) if output.tokens]

    def close(self) -> None:
        self._probing.cancel()
        self._server.close()

    def _gather(self) -> list[Output]:
        outputs: dict[Hashable, Output] = {}
        with suppress(Empty):
            while True:
                request, arrival = self._arrivals.get(block=not outputs, timeout=_STEP_SECONDS)
                if self._requests.get(request.id) is not request:
                    continue
                if isinstance(arrival, Exception):
                    raise self._explain(arrival)
                if arrival is None:  # By the next step, the caller will have aborted it if that was its end.
                    self._unsent[request.id] = False
                elif (output := outputs.setdefault(request.id, arrival)) is not arrival:
                    output.tokens += arrival.tokens
                    output.scores += arrival.scores
        return list(outputs.values())

    def _admit(self, output: Output) -> Output:
        """The server runs free. Where it breaks a constraint, it is stopped and that one token is drawn again."""
        request = self._requests[output.id]
        count = request.constraint.count_allowed(output.tokens) if request.constraint else len(output.tokens)
        request.output.extend(output.tokens[:count])
        if count < len(output.tokens):
            self.abort(request.id)
            self._requests[request.id], self._unsent[request.id] = dataclasses.replace(request), True
            del output.tokens[count:]
        return output

    async def _stream(self, request: Request, allowed: bytes | None) -> None:
        has_tokens = False
        try:
            if allowed:
                picked = await self._server.pick(self._http, request, allowed)
                if not (picked.tokens and allowed[picked.tokens[0]]):
                    raise RuntimeError("it drew a token that the constraint forbids")
                self._arrivals.put((request, picked))
            else:
                async for output in self._server.generate(self._http, request):
                    self._signs_of_life, has_tokens = self._signs_of_life + 1, True
                    self._arrivals.put((request, output))
                if not has_tokens:
                    raise RuntimeError("it ended a reply without a token")
        except Exception as error:
            self._arrivals.put((request, error))
        else:
            self._arrivals.put((request, None))

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, httpx.TransportError):
            time.sleep(0.1)  # A child's sockets close just before its death can be seen.
        return RuntimeError(self._server.death or f"{self._server.label} failed: {brief(error)}")

    async def _keep_probing(self) -> None:
        failing_for = 0.0
        while True:
            try:
                (await self._http.get("/health", timeout=self._patience / 2)).raise_for_status()
                self._signs_of_life, failing_for = self._signs_of_life + 1, 0.0
            except httpx.HTTPError as error:
                # Tries are counted, not the clock, so a worker that was paused does not blame the server.
                failing_for += self._patience / 2 if isinstance(error, httpx.TimeoutException) else _PROBE_EVERY
                if failing_for >= self._patience:
                    self._silence = f"{self._server.label} has stopped answering ({brief(error)})"
            await asyncio.sleep(_PROBE_EVERY)


async def events(http: httpx.AsyncClient, route: str, body: dict[str, Any]) -> AsyncIterator[Any]:
    """The JSON of each server-sent event."""
    async with http.stream("POST", route, json=body) as response:
        if response.is_error:
            raise RuntimeError(f"status {response.status_code}, {(await response.aread()).decode(errors='replace')}")
        pending = b""
        # Not `aiter_lines`, which also breaks at the separators that JSON leaves as they are.
        async for part in response.aiter_bytes():
            *lines, pending = (pending + part).split(b"\n")
            for line in lines:
                if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                    event = json.loads(data.decode(errors="replace"))
                    if "error" in event:
                        raise RuntimeError(json.dumps(event["error"]))
                    yield event


def seed_of(request: Request) -> int:
    """A continuation gets a seed of its own, or it would draw again the numbers of the reply's start."""
    digest = hashlib.blake2b(repr((request.seed, len(request.output))).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1
