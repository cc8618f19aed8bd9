"""Follows the master that a group of Sentinels names.

In a planned failover the old master goes on accepting writes for some ten seconds, all of which it then discards.
No connection breaks, so the only way to learn of it is to keep asking.
"""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any, NamedTuple

from redis.asyncio import Redis, Sentinel
from redis.asyncio.sentinel import MasterNotFoundError
from redis.exceptions import ResponseError

from shared.errors import brief
from shared.redis.failures import FAILURES
from shared.redis.url import RedisUrl
from shared.system.tasks import Background, cancel

Address = tuple[str, int]

_ASK_EVERY = 0.2
# How long the other Sentinels may take once one has answered.
_GRACE = 0.25
# A promotion takes about a second. One that is stuck must not stop the old master from serving.
_LONGEST_HOLD = 2.0


class _View(NamedTuple):
    """What one Sentinel says. The greatest is the best informed."""

    epoch: int
    has_promoted: bool
    is_up: bool
    address: Address
    is_promoting: bool


class Sentinels(Sentinel):
    def __init__(self, url: RedisUrl, transport: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(url.nodes, sentinel_kwargs=transport | url.sentinel_options, **options)
        self.master: Redis = self.master_for(url.service)
        self.address: Address | None = None
        # Set, and replaced, when the address changes.
        self.switched = asyncio.Event()
        self._service = url.service
        self._questions: dict[Redis, asyncio.Task[_View]] = {}
        self._views: list[_View] = []
        self._error: BaseException | None = None
        self._asking, self._asked_at = asyncio.Lock(), -math.inf
        self._settled, self._hold_until = asyncio.Event(), 0.0
        self._settled.set()
        self._background = Background()

    def start_following(self) -> None:
        self._background.repeat(self._follow, _ASK_EVERY)

    async def hold(self) -> None:
        """Waits while a replica is being promoted, since what the old master is told meanwhile will be lost."""
        if not self._settled.is_set() and (left := self._hold_until - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._settled.wait()

    async def is_still_master(self, address: Address | None) -> bool:
        """As of now, and with no successor on the way. While no Sentinel answers, it is taken to be."""
        if self._views:
            await self._follow()
        return self.address == address and self._settled.is_set()

    async def discover_master(self, service_name: str) -> Address:
        """redis-py's asks one Sentinel, and takes the address that it gives until the whole failover has ended."""
        called_at = time.monotonic()
        async with self._asking:
            if self._asked_at <= called_at:  # Callers that overlap share a round.
                self._asked_at = time.monotonic()
                try:
                    self._views = await self._ask_all()
                except asyncio.CancelledError:
                    self._asked_at = -math.inf
                    raise
        if not self._views:
            why = brief(self._error) if self._error else "none answers"
            raise MasterNotFoundError(f"no Sentinel names a master for {service_name}: {why}") from self._error
        if not (best := max(self._views)).is_up:
            raise MasterNotFoundError(f"the Sentinels say that {service_name} is down")
        if self.address not in (None, best.address):
            self.switched.set()
            self.switched = asyncio.Event()
        self.address = best.address
        return best.address

    async def close(self) -> None:
        await self._background.close()
        await cancel(*self._questions.values())
        for sentinel in self.sentinels:
            await sentinel.aclose()

    async def _follow(self) -> None:
        with suppress(*FAILURES):  # Commands will meet the same failure, and log it.
            # On a change this closes the pool's idle connections, and the others as they come back.
            await self.master.connection_pool.get_master_address()  # type: ignore[attr-defined]
        newest = max(self._views, default=None)
        if not any(view.is_promoting and newest and view.epoch == newest.epoch for view in self._views):
            self._settled.set()
        elif self._settled.is_set():
            self._settled.clear()
            self._hold_until = time.monotonic() + _LONGEST_HOLD

    async def _ask_all(self) -> list[_View]:
        """Only the Sentinel that leads a failover knows of it. One that still owes an answer delays nobody again."""
        fresh = set()
        for sentinel in self.sentinels:
            if (question := self._questions.get(sentinel)) is None or question.done():
                question = self._questions[sentinel] = asyncio.create_task(self._ask(sentinel))
                question.add_done_callback(self._note_error)
                fresh.add(question)
        pending = set(self._questions.values())
        while pending and not self._answers():
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if pending & fresh:
            await asyncio.wait(pending & fresh, timeout=_GRACE)
        return self._answers()

    def _answers(self) -> list[_View]:
        ended = (question for question in self._questions.values() if question.done() and not question.cancelled())
        return [question.result() for question in ended if not question.exception()]

    def _note_error(self, question: asyncio.Task[_View]) -> None:
        if not question.cancelled():
            self._error = question.exception()

    async def _ask(self, sentinel: Redis) -> _View:
        masters: Any = await sentinel.sentinel_masters()
        if not (state := masters.get(self._service)):
            raise MasterNotFoundError("that name is not monitored")
        listed = address = (state["ip"], int(state["port"]))
        if in_failover := "failover_in_progress" in state["flags"]:
            with suppress(ResponseError):  # This one changes as soon as the replica has been promoted.
                found: Any = await sentinel.sentinel_get_master_addr_by_name(self._service, return_responses=True)
                address = (found[0].decode() if isinstance(found[0], bytes) else found[0], int(found[1]))
        has_promoted = address != listed
        is_up = has_promoted or not (state["is_sdown"] or state["is_odown"])
        return _View(int(state["config-epoch"]), has_promoted, is_up, address, in_failover and not has_promoted)
