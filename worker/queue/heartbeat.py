"""The worker's key in Redis, and what it learns each time it renews it."""

import asyncio
import logging
import os
import re
import secrets
import socket
from contextlib import suppress

from shared.errors import RedisCallError
from shared.queue.fleet import WorkerState
from shared.queue.job_queue import JobQueue
from shared.redis.link import Link, RedisUnsuitableError
from shared.redis.names import MODELS
from shared.settings import WorkerSettings
from shared.system.tasks import back_off, wait_for_event
from worker.model import Model
from worker.queue.holdings import Holdings

logger = logging.getLogger(__name__)

_FAILURE_SHOWN_FOR = 600


class Heartbeat:
    def __init__(self, link: Link, model_name: str, holdings: Holdings, settings: WorkerSettings) -> None:
        host = socket.gethostname()
        self.id = f"{re.sub(r'[^A-Za-z0-9.-]', '-', host)[:40]}-{secrets.token_hex(4)}"
        self._link = link
        self.queue = JobQueue(link, model_name)
        self.state: WorkerState = "loading"
        self.asked_to_drain = asyncio.Event()
        self.has_successor = False
        self._holdings = holdings
        self._ttl = settings.worker_ttl
        self._interval = min(settings.worker_ttl / 5, 0.5)
        self._fields: dict[str, str | int] = {"host": host, "pid": os.getpid(), "capacity": settings.max_batch}
        self._progress = "starting"
        self._model: Model | None = None
        self._changed = asyncio.Event()

    def report_progress(self, progress: str) -> None:
        """Safe to call from any thread."""
        if progress != self._progress:
            self._progress = progress
            logger.info("Loading %s: %s.", self.queue.model, progress)

    def become_ready(self, model: Model, capacity: int) -> None:
        info = model.engine.info
        self._model, self._progress = model, ""
        self._fields |= {"engine": info.kind, "path": info.name, "device": info.device, "dtype": info.dtype}
        self._fields |= {"capacity": capacity, "kv_pages": info.kv_pages, "fingerprint": model.fingerprint}
        self._fields |= {"adapters": " ".join(model.adapters), "fallback": info.fallback}
        self._become("ready")
        details = f"{info.dtype} on {info.device}, {info.kind} engine, {info.name} path, context {info.context_length}"
        logger.info("Serving %s as %s: %s.", self.queue.model, self.id, details)

    def become_draining(self) -> None:
        self._become("draining")
        logger.info("Draining %d jobs.", len(self._holdings))

    async def fail(self, cause: str) -> None:
        """Hand back every job, with a strike, and leave the cause on show."""
        self.state, self._progress, self._ttl = "failed", "", _FAILURE_SHOWN_FOR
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

    def _become(self, state: WorkerState) -> None:
        self.state = state
        self._changed.set()

    async def _send(self, *, leaving: bool = False) -> None:
        fields = self._fields | {"state": self.state, "progress": self._progress}
        card = None
        if model := self._model:
            fields["kv_pages_used"], card = model.engine.pages_used, model.card
        async with self._holdings.lock:
            if leaving or self.state == "failed":  # Under the lock, so that a claim in flight is handed back too.
                for claim in self._holdings:
                    self._holdings.drop(claim)
            claims = {claim.job_id: claim for claim in self._holdings}
            leases = {job_id: claim.lease for job_id, claim in claims.items()}
            reply = await self.queue.heartbeat(
                self.id, self._ttl, fields, leases, served=self._holdings.served, card=card, is_leaving=leaving
            )
        for job_id in reply.lost:
            self._holdings.drop(claims[job_id])
        if reply.num_waiting:
            self._holdings.wake.set()
        if reply.is_asked_to_drain:
            self.asked_to_drain.set()
        self.has_successor = reply.has_successor
        # In a Cluster these keys live on other nodes, whose trouble must not hold up the next heartbeat.
        with suppress(RedisCallError, TimeoutError):
            async with asyncio.timeout(self._ttl / 4):
                await self._list_names()

    async def _list_names(self) -> None:
        """An adapter or an alias has a card of its own, which sends gateways to this model's queue."""
        model = self._model
        adapters = dict.fromkeys(model.aliases, "") | {name: name for name in model.adapters} if model else {}
        cards = {name: model.card | {"adapter": adapter} for name, adapter in adapters.items() if model}
        for name, card in cards.items():
            await JobQueue(self._link, name).write_card(card | {"base": self.queue.model})
        await self._link.call("SADD", MODELS, self.queue.model, *cards)
