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
_DISK_BYTES = 2 * 2**30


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

    def give_back(self, size: int, owner: str = "") -> None:
        self.used -= size
        self._held[owner] -= size
        self._admit()

    def _admit(self) -> None:
        self._waiting = [waiter for waiter in self._waiting if not waiter.turn.cancelled()]
        while self._waiting:
            size, owner, turn = first = min(self._waiting, key=lambda waiter: self._held[waiter.owner])
            if self.used and self.used + size > self._capacity:
                return
            self._waiting.remove(first)
            self.used += size
            self._held[owner] += size
            turn.set_result(None)


class Lane:
    """The requests of one range of sizes, which wait only for each other."""

    def __init__(self, capacity: int, timeout: float) -> None:
        self.memory = Budget(capacity, timeout)
        # A body arrives on disk, so that a slow sender holds no memory.
        self.disk = Budget(_DISK_BYTES, timeout)
        # Just one: a parse briefly takes several times its body, and each busy thread slows the event loop.
        self.thread = ThreadPoolExecutor(1, "bodies")


class Lanes:
    def __init__(self, settings: GatewaySettings) -> None:
        self._medium, self._large = (Lane(settings.max_inflight_bytes // 2, settings.queue_timeout) for _ in range(2))

    def of(self, size: int) -> Lane:
        return self._large if size > LARGE_BYTES else self._medium
