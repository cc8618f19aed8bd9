"""The worker's key in Redis, and what it learns each time it renews it."""

import asyncio
import logging
import math
import os
import re
import secrets
import socket
import time
from contextlib import suppress

from shared.errors import RedisCallError
from shared.queue.fleet import WorkerState
from shared.queue.job_queue import Claimant, JobQueue
from shared.redis.link import TIMEOUT, Link, RedisUnsuitableError
from shared.settings import WorkerSettings
from shared.system.tasks import back_off, wait_for_event
from worker.model import Model
from worker.queue.doorbell import Doorbell
from worker.queue.holdings import Holdings
from worker.queue.names import Names

logger = logging.getLogger(__name__)

FAILURE_SHOWN_FOR = 600
_REWRITE_CARDS_EVERY = 10
# A watcher sweeps this often: while jobs run, while none does, and over the workers that hold no job.
_SWEEP_BUSY, _SWEEP_IDLE, _SWEEP_THOROUGHLY = 0.12, 0.3, 2
_WHILE_DRAINING = 0.2
# Among more workers than this, some heartbeat always comes soon to replace a watcher, so idle ones can send fewer.
_LARGE_FLEET = 16


def new_worker_id() -> str:
    return f"{re.sub(r'[^A-Za-z0-9.-]', '-', socket.gethostname())[:40]}-{secrets.token_hex(4)}"


class Heartbeat:
    def __init__(
        self, link: Link, model_name: str, holdings: Holdings, settings: WorkerSettings, worker_id: str | None = None
    ) -> None:
        host = socket.gethostname()
        self.id = worker_id or new_worker_id()
        self.queue = JobQueue(link, model_name)
        self.state: WorkerState = "loading"
        self.asked_to_drain = asyncio.Event()
        # It is to finish its replies itself, since no worker like it will follow.
        self.is_last_of_its_kind = False
        self.is_removed = self.has_successor = False
        # Which of the model's two watchers this worker is, or 0.
        self.watcher, self._is_elected = 0, asyncio.Event()
        self.names = Names(link, model_name)
        self._changed = holdings.has_changed
        self.doorbell = Doorbell(link, self.queue.keys.doorbell(self.id), holdings.wake, self._changed.set)
        # Set after each heartbeat that has arrived.
        self.has_arrived = asyncio.Event()
        self._holdings = holdings
        self._ttl = settings.worker_ttl
        self._num_ready = self._served_context = 0
        self._fields: dict[str, str | int] = {"host": host, "pid": os.getpid(), "capacity": settings.max_batch}
        self._progress = "starting"
        self._model: Model | None = None
        self._cards_written_at = -math.inf

    def report_progress(self, progress: str) -> None:
        """Safe to call from any thread."""
        if progress != self._progress:
            self._progress = str(progress)  # The encoder refuses a subclass.
            logger.info("Loading %s: %s.", self.queue.model, progress)

    def describe(self, **fields: str) -> None:
        self._fields |= fields

    def finish(self) -> None:
        self.is_last_of_its_kind = True
        self.asked_to_drain.set()

    async def become_ready(self, model: Model, claimant: Claimant) -> None:
        # Whoever sees it ready may ask for any of its names. If Redis is away, a later heartbeat writes them.
        await self._publish_names(model, TIMEOUT)
        info = model.engine.info
        self._model, self._progress = model, ""
        self._fields |= {"engine": info.kind, "path": info.name, "device": info.device, "dtype": info.dtype}
        self._fields |= {"capacity": self._holdings.capacity, "kv_pages": info.kv_pages, "fallback": info.fallback}
        self._fields |= claimant.fields | {"aliases": " ".join(model.aliases)}
        self._become("ready")
        details = f"{info.dtype} on {info.device}, {info.kind} engine, {info.name} path"
        details += f", context {info.context_length}" if info.context_length else ""
        logger.info("Serving %s as %s: %s.", self.queue.model, self.id, details)

    def become_draining(self) -> None:
        self._become("draining")
        logger.info("Draining %d jobs.", len(self._holdings))

    async def fail(self, cause: str) -> None:
        """Hand back every job, with a strike, and leave the cause on show."""
        self.state, self._progress, self._ttl = "failed", "", FAILURE_SHOWN_FOR
        self._fields["error"] = cause
        await self._send()

    async def leave(self) -> None:
        """Hand back every job, without a strike, and remove the key."""
        await self._send(leaving=True)

    async def keep_sending(self) -> None:
        pauses, has_ever_arrived = back_off(), False
        while True:
            try:
                await self._send()
            except RedisCallError as error:
                if isinstance(error, RedisUnsuitableError) and not has_ever_arrived:
                    raise
                await asyncio.sleep(next(pauses))
            else:
                pauses, has_ever_arrived = back_off(), True
                await wait_for_event(self._changed, self._interval)

    @property
    def _interval(self) -> float:
        if self._num_ready > _LARGE_FLEET and not self._holdings:
            return self._ttl / 3
        return min(self._ttl / 5, _WHILE_DRAINING if self.state == "draining" else 1)

    async def keep_sweeping(self) -> None:
        """Only two of a model's workers look for dead peers, so Redis's work for that does not multiply."""
        thorough_at = 0.0
        while True:
            pause = _SWEEP_IDLE
            if self.watcher:
                if is_thorough := time.monotonic() > thorough_at:
                    thorough_at = time.monotonic() + _SWEEP_THOROUGHLY
                with suppress(RedisCallError):
                    found = await self.queue.sweep(
                        self.id,
                        self._ttl,
                        self.watcher,
                        is_thorough=is_thorough,
                        trusts_doorbells=self.doorbell.has_settled,
                    )
                    if not found.is_watcher:
                        self._changed.set()
                    if found.should_claim:
                        self._holdings.wake()
                    pause = _SWEEP_BUSY if found.has_running_jobs else _SWEEP_IDLE
            await wait_for_event(self._is_elected, pause)

    def _become(self, state: WorkerState) -> None:
        self.state, self._cards_written_at = state, -math.inf
        self._changed.set()

    async def _send(self, *, leaving: bool = False) -> None:
        holdings, model = self._holdings, self._model
        async with holdings.lock:
            is_ending, writes_cards = leaving or self.state == "failed", self._are_cards_due
            fields = self._fields | {"state": self.state, "progress": self._progress}
            fields["subscribed"] = int(self.doorbell.is_subscribed and not is_ending)
            if model:
                fields["kv_pages_used"] = model.engine.pages_used
            if is_ending:  # Under the lock, so that a claim in flight is handed back too.
                for claim in holdings:
                    holdings.drop(claim)
            claims = {claim.job_id: claim for claim in holdings}
            leases = {job_id: claim.lease for job_id, claim in claims.items()}
            card = model.card if model and writes_cards and not self.is_last_of_its_kind else None
            reply = await self.queue.heartbeat(
                self.id, self._ttl, fields, leases, holdings.room, served=holdings.served, card=card, is_leaving=leaving
            )
        for job_id in reply.lost:
            holdings.drop(claims[job_id])
        if reply.should_claim:
            holdings.wake()
        if reply.is_removed and not self.is_removed:
            logger.info("%s has been removed.", self.queue.model)
            self.is_removed = True
            self.finish()
        if reply.is_asked_to_drain:
            self.asked_to_drain.set()
        if reply.watcher and not self.watcher:
            self._is_elected.set()
        self.has_successor, self.watcher = reply.has_successor, reply.watcher
        self._num_ready, self._served_context = reply.num_ready, reply.served_context
        self.has_arrived.set()
        if writes_cards and fields["state"] == self.state:
            # In a Cluster these keys live on other nodes, whose trouble must not hold up the next heartbeat.
            is_written = await self._publish_names(model if self.state == "ready" else None, self._ttl / 4)
            if is_written and fields["state"] == self.state:  # A new state has its own cards to write.
                self._cards_written_at = time.monotonic()
        elif reply.needs_card:
            self._cards_written_at = -math.inf
            self._changed.set()

    async def _publish_names(self, model: Model | None, seconds: float) -> bool:
        with suppress(RedisCallError, TimeoutError):
            async with asyncio.timeout(seconds):
                await self.names.publish(model, self._served_context, self.queue.contexts.longest)
            return True
        return False

    @property
    def _are_cards_due(self) -> bool:
        return time.monotonic() - self._cards_written_at > _REWRITE_CARDS_EVERY
