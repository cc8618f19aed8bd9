"""The bytes of requests that a gateway holds at once. Past its budget, a request waits its turn."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from shared.errors import Code, RequestError
from shared.settings import GatewaySettings

# A body up to this size costs no more than its connection does, and is not counted.
SMALL_BYTES = 64 * 1024
LARGE_BYTES = 2**20
_DISK_BYTES = 4 * 2**30
_LARGEST_RECORDINGS = 4


class _Waiter(NamedTuple):
    size: int
    owner: str
    turn: asyncio.Future[None]


class Budget:
    """The owner who holds the least goes first, and then the earliest. What is larger than the budget runs alone."""

    def __init__(self, capacity: int, timeout: float) -> None:
        self.used = 0
        self._capacity, self._timeout = capacity, timeout
        self._held: Counter[str] = Counter()
        self._waiting: list[_Waiter] = []

    @property
    def is_waited_for(self) -> bool:
        return bool(self._waiting)

    async def take(self, size: int, owner: str = "") -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiter(size, owner, turn))
        self._admit()
        try:
            async with asyncio.timeout(self._timeout):
                await turn
        except (TimeoutError, asyncio.CancelledError) as error:
            self.give_back(0 if turn.cancelled() else size, owner)  # Its turn may have come at the same moment.
            if isinstance(error, TimeoutError):
                message = f"The gateway was busy with other large requests for {self._timeout:g} s."
                raise RequestError(Code.QUEUE_TIMEOUT, message) from None
            raise

    def take_if_free(self, size: int, owner: str = "") -> bool:
        if is_free := self.used + size <= self._capacity:
            self._count(size, owner)
        return is_free

    def give_back(self, size: int, owner: str = "") -> None:
        self._count(-size, owner)
        self._admit()

    def _count(self, size: int, owner: str) -> None:
        self.used += size
        self._held[owner] += size

    def _admit(self) -> None:
        self._waiting = [waiter for waiter in self._waiting if not waiter.turn.cancelled()]
        while self._waiting:
            size, owner, turn = first = min(self._waiting, key=lambda waiter: self._held[waiter.owner])
            if self.used and self.used + size > self._capacity:
                return
            self._waiting.remove(first)
            self._count(size, owner)
            turn.set_result(None)


class Lane:
    """The requests of one range of sizes, which wait only for each other."""

    def __init__(self, capacity: int, timeout: float) -> None:
        self.memory = Budget(capacity, timeout)
        self.reserved_disk = Budget(_DISK_BYTES // 4, timeout)
        # Just one: a parse briefly takes several times its body, and each busy thread slows the event loop.
        self.thread = ThreadPoolExecutor(1, "bodies")


class Lanes:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self._medium, self._large = (Lane(settings.max_inflight_bytes // 2, settings.queue_timeout) for _ in range(2))
        # A recording's job lasts for minutes, and must not keep a long prompt out meanwhile.
        self._files = Lane(_LARGEST_RECORDINGS * settings.max_audio_bytes, settings.queue_timeout)
        self.disk = Budget(_DISK_BYTES // 2, settings.queue_timeout)

    def of(self, size: int, *, is_form: bool = False) -> Lane:
        if size <= LARGE_BYTES:
            return self._medium
        return self._files if is_form else self._large


class DiskRoom:
    """One body's room in the temporary folder, where it arrives so that a slow sender holds no memory.

    It takes only what has come, while that is free. Waiting for each part could leave every body half read, so
    otherwise it waits once, for all that it may come to, in its lane's reserve."""

    def __init__(self, lanes: Lanes, owner: str, largest: int) -> None:
        self._shared, self._reserve = lanes.disk, lanes.of(largest).reserved_disk
        self._owner, self._largest = owner, largest
        self._taken = self._reserved = 0

    async def grow_to(self, size: int) -> None:
        if self._reserved:
            return
        if self._shared.take_if_free(size - self._taken, self._owner):
            self._taken = size
        else:
            await self._reserve.take(self._largest, self._owner)
            self._reserved = self._largest

    def release(self) -> None:
        self._shared.give_back(self._taken, self._owner)
        self._reserve.give_back(self._reserved, self._owner)
