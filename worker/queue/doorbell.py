"""A worker's own channel. Jobs are offered on it, and peers take its closing for the worker's death."""

import asyncio
import math
import time
from collections.abc import Callable

from shared.redis.link import Link
from shared.redis.subscriber import Subscriber
from shared.system.tasks import back_off

# After Redis restarts, every worker has subscribed again within this long.
_SETTLING_SECONDS = 2


class Doorbell:
    def __init__(
        self, link: Link, channel: str, on_offer: Callable[[str | None], None], on_change: Callable[[], None]
    ) -> None:
        """`on_change` asks for a heartbeat. `on_offer` is given a job's entry, or None if any may be worth claiming."""
        self._subscriber, self._channel = Subscriber(link), channel
        self._on_offer, self._on_change = on_offer, on_change
        self._since = math.inf
        self._is_lost = asyncio.Event()

    @property
    def is_subscribed(self) -> bool:
        return self._since < math.inf

    @property
    def has_settled(self) -> bool:
        """If so, a peer whose subscription is missing did not lose it together with this worker."""
        return time.monotonic() - self._since > _SETTLING_SECONDS

    async def keep_listening(self) -> None:
        pauses = back_off(longest=2)
        while True:
            self._is_lost.clear()
            if await self._subscriber.subscribe(self._channel, self):
                self._since, pauses = time.monotonic(), back_off(longest=2)
                self._on_change()
                await self._is_lost.wait()
            await asyncio.sleep(next(pauses))

    def on_message(self, message: bytes) -> None:
        if message:
            self._on_offer(None if message == b"*" else message.decode(errors="replace"))
        else:
            self._on_change()

    def on_unsubscribed(self) -> None:
        self._since = math.inf
        self._is_lost.set()
        self._on_change()
