"""Commits what the engine makes: one call to Redis for all of the worker's jobs."""

import asyncio
import logging
from collections import deque
from contextlib import suppress

from shared.errors import RedisCallError
from shared.logs import JobLog
from shared.queue.job_queue import Claimant, Commit
from shared.system.tasks import back_off, wait_for_event
from worker.queue.heartbeat import Heartbeat
from worker.queue.holdings import Claim, Holdings
from worker.runner import Update

logger = logging.getLogger(__name__)


class Committer:
    def __init__(self, heartbeat: Heartbeat, holdings: Holdings, claimant: Claimant, interval: float) -> None:
        self._heartbeat = heartbeat
        self._holdings = holdings
        self._claimant = claimant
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
            for claim in self._collect():
                await self.pass_on(claim, self._claimant.context_length + 1)
            sent = [(claim, claim.next_chunk()) for claim in self._holdings if claim.has_news]
            if not sent:
                return
            commits = [Commit(claim.job_id, claim.lease, chunk, claim.usage_of(chunk)) for claim, chunk in sent]
            forget, should_claim = await self._heartbeat.queue.commit(self._claimant, commits, self._holdings.room)
            if should_claim:
                self._holdings.wake()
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

    async def pass_on(self, claim: Claim, min_context: int) -> None:
        """Hand a job to a worker with a longer context. What has not been committed, that worker makes again."""
        JobLog(logger, claim.job_id).info("it needs a context of %d tokens, so it moves on.", min_context)
        async with self._holdings.lock:
            self._holdings.drop(claim)
            with suppress(RedisCallError):  # The next heartbeat will give it back.
                await self._heartbeat.queue.pass_on(claim.job_id, claim.lease, min_context)

    def _collect(self) -> list[Claim]:
        """Gives the claims that have filled this worker's context, if a peer has a longer one."""
        claims, outgrown = {claim.task: claim for claim in self._holdings}, []
        longest = self._heartbeat.queue.contexts.longest(None, self._claimant.fingerprint)
        has_longer_peer = longest > self._claimant.context_length
        while self._updates:
            update = self._updates.popleft()
            if claim := claims.get(update.task):
                if update.delta and has_longer_peer and update.task.has_filled_context(update.delta):
                    outgrown.append(claims.pop(update.task))
                    continue
                if update.delta:
                    claim.deltas.append(update.delta)
                if update.error:
                    JobLog(logger, claim.job_id).warning("%s", update.error.message)
                claim.error, claim.is_done = update.error, update.is_last
        return outgrown
