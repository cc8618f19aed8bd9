"""Commits what the engine makes: one call to Redis for all of the worker's jobs."""

import asyncio
import logging
from collections import deque

from shared.errors import RedisCallError
from shared.logs import JobLog
from shared.queue.job_queue import Commit
from shared.system.tasks import back_off, wait_for_event
from worker.queue.heartbeat import Heartbeat
from worker.queue.holdings import Holdings
from worker.runner import Update

logger = logging.getLogger(__name__)


class Committer:
    def __init__(self, heartbeat: Heartbeat, holdings: Holdings, fingerprint: str, interval: float) -> None:
        self._heartbeat = heartbeat
        self._holdings = holdings
        self._fingerprint = fingerprint
        self._interval = interval
        self._loop = asyncio.get_running_loop()
        self._updates: deque[Update] = deque()
        self._has_news = asyncio.Event()
        self._is_urgent = asyncio.Event()
        self._flushing = asyncio.Lock()

    def post(self, updates: list[Update]) -> None:
        """Called on the engine's thread. It wakes the other thread only if it must, as that costs a core's time."""
        self._updates.extend(updates)
        if any(update.is_first or update.is_last for update in updates):
            self._loop.call_soon_threadsafe(self.hurry)
        elif updates and len(self._updates) <= len(updates):
            self._loop.call_soon_threadsafe(self._has_news.set)

    def hurry(self) -> None:
        self._has_news.set()
        self._is_urgent.set()

    async def keep_flushing(self) -> None:
        pauses = back_off()
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            self._is_urgent.clear()
            try:
                await self.flush()
            except RedisCallError:
                self._has_news.set()
                await asyncio.sleep(next(pauses))
            else:
                pauses = back_off()
                if self._interval:
                    await wait_for_event(self._is_urgent, self._interval)

    async def flush(self) -> None:
        async with self._flushing:
            self._collect()
            sent = [(claim, claim.next_chunk()) for claim in self._holdings if claim.has_news]
            if not sent:
                return
            commits = [Commit(claim.job_id, claim.lease, chunk, claim.usage_of(chunk)) for claim, chunk in sent]
            forget = await self._heartbeat.queue.commit(self._heartbeat.id, self._fingerprint, commits)
            for claim, chunk in sent:
                claim.unconfirmed = None
                self._holdings.served += chunk.done
                if chunk.choices:
                    claim.settled.set()
                if chunk.done and not claim.is_background:
                    JobLog(logger, claim.job_id).info("%s.", chunk.outcome)
                if chunk.done or claim.job_id in forget:
                    self._holdings.drop(claim)
                elif claim.has_news:
                    self._has_news.set()

    def _collect(self) -> None:
        claims = {claim.task: claim for claim in self._holdings}
        while self._updates:
            update = self._updates.popleft()
            if claim := claims.get(update.task):
                if update.delta:
                    claim.deltas.append(update.delta)
                    if update.delta.finish_reason and not update.is_last:
                        self._holdings.wake.set()  # One choice's slot is free.
                if update.error:
                    JobLog(logger, claim.job_id).warning("%s", update.error.message)
                claim.error, claim.is_done = update.error, update.is_last
