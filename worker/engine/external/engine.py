"""Streams each sequence from a server. A takeover is a new request there, with the reply so far in its prompt."""

import asyncio
import dataclasses
import logging
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import httpx

from shared.errors import Code, Failure, brief
from shared.system.tasks import back_off
from worker.engine.external.health import Health
from worker.engine.external.server import LONGEST_SILENCE, Server, StatusError, events, seed_of
from worker.engine.protocol import Engine, EngineInfo, Output, Request, generation_failed

__all__ = ["ExternalEngine", "Server", "events", "seed_of"]

logger = logging.getLogger(__name__)

# A request that fails this often with no token between, on a server that works, is itself the cause.
_ATTEMPTS = 3
_STEP_SECONDS = 0.005


class _Sent(NamedTuple):
    """How a request was last put to the server."""

    # How long its output was.
    start: int
    is_pick: bool


class ExternalEngine(Engine):
    """A request's own error ends it alone, as an Output. The server's failure ends none: it becomes `fault`."""

    def __init__(self, info: EngineInfo, server: Server, patience: float, check_seconds: float = 0) -> None:
        """A server is given up on after `patience` seconds with neither a token nor a passed health check.
        `check_seconds` is how long that check takes when all is well."""
        self.info = info
        self._server = server
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        timeout = httpx.Timeout(LONGEST_SILENCE, connect=patience)
        self._http = httpx.AsyncClient(**server.address, transport=server.transport(), limits=limits, timeout=timeout)
        self._health = Health(server, self._http, patience, check_seconds)
        # Requests that are due to be sent to the server, each with whether its last token broke its constraint.
        self._unsent: dict[Hashable, bool] = {}
        self._streams: dict[Hashable, Future[None]] = {}
        # Each with the request that it is for, since one that was aborted may have been added again.
        self._arrivals: SimpleQueue[tuple[Request, Output | None]] = SimpleQueue()
        self._requests: dict[Hashable, Request] = {}
        self._sent: dict[Hashable, _Sent] = {}
        # Paused requests that must be put to the server in the same way again, or their text would change.
        self._paused: dict[Hashable, _Sent] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="external", daemon=True).start()
        self._watching = asyncio.run_coroutine_threadsafe(self._health.watch(), self._loop)

    @property
    def progress(self) -> int:
        """Shows only that the event loop runs. A server that hangs is reported as a `fault`."""
        return self._health.ticks

    @property
    def fault(self) -> str | None:
        return self._server.death or self._health.fault

    def add(self, request: Request) -> None:
        self._requests[request.id], self._unsent[request.id] = request, False
        self._health.has_work = True

    def abort(self, request_id: Hashable) -> None:
        self._requests.pop(request_id, None)
        self._unsent.pop(request_id, None)
        self._sent.pop(request_id, None)
        self._paused.pop(request_id, None)
        self._health.has_work = bool(self._requests)
        if stream := self._streams.pop(request_id, None):
            stream.cancel()  # Closing the connection is what stops the server.

    def pause(self, request_id: Hashable) -> None:
        request, sent = self._requests[request_id], self._sent.get(request_id)
        if request_id in self._unsent:
            sent = self._paused.get(request_id) or _Sent(len(request.output), self._unsent[request_id])
        elif sent and sent.is_pick and sent.start < len(request.output):
            sent = None  # It has its token.
        self.abort(request_id)
        if sent and _depends_on_start(request):
            self._paused[request_id] = sent

    def step(self) -> list[Output]:
        for request_id, was_forbidden in self._unsent.items():
            self._send(self._requests[request_id], was_forbidden)
        self._unsent.clear()
        return [output for output in map(self._admit, self._gather()) if output.tokens or output.error]

    def close(self) -> None:
        for task in (self._watching, *self._streams.copy().values()):
            task.cancel()
        self._server.close()

    def _send(self, request: Request, was_forbidden: bool) -> None:
        start, is_pick = self._paused.pop(request.id, (len(request.output), was_forbidden))
        try:
            constraint = (
                request.constraint if is_pick or not self._server.can_continue(request.output[:start]) else None
            )
            allowed = constraint.allowed([]) if constraint else None
        except Exception as error:
            self._arrivals.put((request, Output(request.id, [], error=generation_failed(brief(error)))))
        else:
            self._sent[request.id] = _Sent(start, allowed is not None)
            stream = self._stream(request, allowed, start)
            self._streams[request.id] = asyncio.run_coroutine_threadsafe(stream, self._loop)

    def _gather(self) -> list[Output]:
        outputs: dict[Hashable, Output] = {}
        with suppress(Empty):
            while True:
                request, arrival = self._arrivals.get(block=not outputs, timeout=_STEP_SECONDS)
                if self._requests.get(request.id) is not request:
                    continue
                if arrival is None:  # By the next step, the caller will have aborted it if that was its end.
                    self._unsent[request.id] = False
                elif (output := outputs.setdefault(request.id, arrival)) is not arrival:
                    output.tokens += arrival.tokens
                    output.scores += arrival.scores
        return list(outputs.values())

    def _admit(self, output: Output) -> Output:
        """The server generates unconstrained. At a token that the grammar forbids, stop it and redraw that token."""
        if output.error:
            return output
        request = self._requests[output.id]
        try:
            count = request.constraint.count_allowed(output.tokens) if request.constraint else len(output.tokens)
        except Exception as error:
            return Output(request.id, [], error=generation_failed(brief(error)))
        request.output.extend(output.tokens[:count])
        if count < len(output.tokens):
            self.abort(request.id)
            self.add(dataclasses.replace(request))
            self._unsent[request.id] = True
            del output.tokens[count:]
        return output

    async def _stream(self, request: Request, allowed: bytes | None, start: int) -> None:
        """Ask until the server gives tokens, or it is clear that this request never gets any."""
        failures, waited, pauses = 0, 0.0, back_off()
        while error := await self._attempt(request, allowed, start):
            if isinstance(error, StatusError) and error.is_overload and waited < LONGEST_SILENCE:
                waited += (pause := next(pauses))
                await asyncio.sleep(pause)
            elif not await self._health.is_outage():
                failures += 1
                if isinstance(error, StatusError) and error.is_refusal:
                    failure = Failure(
                        Code.INVALID_REQUEST, f"{self._server.label} refused this request: {brief(error)}."
                    )
                elif failures == _ATTEMPTS:
                    failure = generation_failed(f"{self._server.label} failed: {brief(error)}")
                else:
                    continue
                self._arrivals.put((request, Output(request.id, [], error=failure)))
                return
        self._arrivals.put((request, None))

    async def _attempt(self, request: Request, allowed: bytes | None, start: int) -> Exception | None:
        """Gives the error only if it came before any token. After one, the next step asks for the rest anyway."""
        has_tokens = False
        try:
            if allowed:
                picked = await self._server.pick(self._http, request, allowed)
                if not (picked.tokens and allowed[picked.tokens[0]]):
                    raise RuntimeError("it drew a token that the constraint forbids")
                self._arrive(request, picked)
                return None
            # After a pause, the server draws again the tokens from `start` that the caller already has.
            known = request.output[start:]
            asked = dataclasses.replace(request, output=request.output[:start]) if known else request
            async for output in self._server.generate(self._http, asked):
                has_tokens = True
                if count := min(len(known), len(output.tokens)):
                    if output.tokens[:count] != known[:count]:
                        break  # The server does not repeat itself, so the next step asks it to continue instead.
                    del known[:count], output.tokens[:count], output.scores[:count]
                self._arrive(request, output)
        except Exception as error:
            if not has_tokens:
                return error
            logger.warning("%s broke off a reply (%s), so it is asked for the rest.", self._server.label, brief(error))
        return None if has_tokens else RuntimeError("it ended a reply without a token")

    def _arrive(self, request: Request, output: Output) -> None:
        self._health.note_token()
        self._arrivals.put((request, output))


def _depends_on_start(request: Request) -> bool:
    """Whether a reply that should be repeatable would differ as a continuation, which gets another seed, and whose
    penalties do not count the tokens before it."""
    sampling = request.sampling
    return bool(sampling.frequency_penalty or sampling.presence_penalty) if sampling.is_greedy else request.is_seeded
