"""Small pieces of asyncio that gateway and worker both wait with."""

import asyncio
import random
from collections.abc import Iterator
from contextlib import suppress


async def wait_for_event(event: asyncio.Event, seconds: float) -> bool:
    """Wait until the event is set or the time is up. Says whether it was set, and clears it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


def back_off(first: float = 0.05, longest: float = 1.0) -> Iterator[float]:
    """Pauses that double, with jitter so that a fleet does not retry in step."""
    pause = first
    while True:
        yield pause * random.uniform(0.7, 1.0)
        pause = min(pause * 2, longest)


async def cancel(*tasks: asyncio.Task[None]) -> None:
    """Cancel tasks and wait until they have ended."""
    running = set(tasks)
    # A cancellation that lands together with a library's own timeout can be swallowed, so it is repeated.
    while running:
        for task in running:
            task.cancel()
        _, running = await asyncio.wait(running, timeout=0.1)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # Whatever it died of no longer matters, and asyncio would log it.
