"""Waiting and background tasks, for gateway and worker alike."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any

from shared.errors import RedisCallError

logger = logging.getLogger(__name__)


class Background:
    """Tasks that nobody waits for. None of them can die unseen."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))
        self._tasks.add(task)
        task.add_done_callback(self._on_end)

    def repeat(self, work: Callable[[], Awaitable[None]], pause: float) -> None:
        self.start(keep_running(work, pause))

    async def close(self, grace: float = 0) -> None:
        if self._tasks and grace:
            await asyncio.wait(self._tasks, timeout=grace)
        await cancel(*self._tasks)

    def _on_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _log_failure(task.get_name(), error)


class FailureLog:
    """For work that is tried again and again: a failure is logged when it differs from the last."""

    def __init__(self, name: str) -> None:
        self._name, self._last = name, ""

    def note(self, error: BaseException | None) -> None:
        if error and repr(error) != self._last:
            _log_failure(self._name, error)
        self._last = repr(error)


async def keep_running(work: Callable[[], Awaitable[None]], pause: float) -> None:
    """Run `work` now and after every pause, whatever became of its last run."""
    failures, task = FailureLog(getattr(work, "__qualname__", "")), asyncio.current_task()
    while True:
        try:
            await work()
            failures.note(None)
        except asyncio.CancelledError as error:
            if task is None or task.cancelling():
                raise
            failures.note(error)  # Only something that it was waiting for has been cancelled.
        except Exception as error:
            failures.note(error)
        await asyncio.sleep(pause)


def _log_failure(name: str, error: BaseException) -> None:
    if not isinstance(error, RedisCallError):
        logger.error("The background task %s failed.", name, exc_info=error)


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


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Cancel tasks and wait until they have ended, even if the caller is cancelled meanwhile. It is not among them."""
    running, interruption = set(tasks), None
    # A cancellation that lands together with a library's own timeout can be swallowed, so it is repeated.
    while running:
        for task in running:
            task.cancel()
        try:
            _, running = await asyncio.wait(running, timeout=0.1)
        except asyncio.CancelledError as error:
            interruption = error
    for task in tasks:
        if not task.cancelled():
            task.exception()  # Whatever it died of no longer matters, and asyncio would log it.
    if interruption:
        raise interruption
