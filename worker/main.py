"""A worker's life: it announces itself, loads, serves, and then drains or fails."""

import asyncio
import gc
import logging
import signal
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from shared.errors import FatalError, RedisCallError, brief
from shared.queue.job_queue import Claimant
from shared.redis.link import Link, RedisUnsuitableError
from shared.settings import WorkerSettings
from shared.system.tasks import cancel
from worker import watchdog
from worker.engine.protocol import Engine
from worker.model import Loader, Model
from worker.queue.claim import Claimer
from worker.queue.commit import Committer
from worker.queue.heartbeat import Heartbeat
from worker.queue.holdings import Holdings
from worker.runner import Runner, prove
from worker.tasks import tasks_for

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Seconds that a worker whose model has been changed or removed may spend on the replies that it has begun.
LONGEST_FINISH = 3600


class Worker:
    def __init__(
        self,
        name: str,
        load: Loader,
        settings: WorkerSettings,
        *,
        is_by_hand: bool = True,
        worker_id: str | None = None,
    ) -> None:
        self._load, self._is_by_hand = load, is_by_hand
        self._settings = settings
        self.link = Link(settings.redis_url)
        self._holdings = Holdings()
        self.heartbeat = Heartbeat(self.link, name, self._holdings, settings, worker_id)
        self._engine_thread = _EngineThread()
        self._tasks: list[asyncio.Future[Any]] = []
        self._is_interrupted = False
        self._terminated_at: float | None = None
        self._engine: Engine | None = None
        self.has_served = False

    @property
    def was_told_to_stop(self) -> bool:
        return self._is_interrupted or self._terminated_at is not None

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    async def run(self) -> None:
        """Returns once drained; raises FatalError otherwise. The engine's thread cannot be joined, so exit after."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._terminate)
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        if self._is_by_hand:
            with suppress(RedisCallError):
                await self.heartbeat.names.reclaim([*self._settings.aliases, *self._settings.adapters])
        await self._check_names(self._settings.aliases, self._settings.adapters)
        heartbeats = self._spawn(self.heartbeat.keep_sending())
        self._spawn(self.heartbeat.doorbell.keep_listening())
        self._spawn(self.heartbeat.keep_sweeping())
        asked_to_drain = asyncio.ensure_future(self.heartbeat.asked_to_drain.wait())
        try:
            loading = self._engine_thread.run(self._load_and_prove)
            await self._until(loading, asked_to_drain)
            if loading.done():
                await self._serve(loading.result(), asked_to_drain)
        except (watchdog.HangError, RedisUnsuitableError):
            raise  # The key is left to lapse, as if the process had been killed.
        except Exception as error:
            logger.debug("The worker failed.", exc_info=True)
            fatal = error if isinstance(error, FatalError) else FatalError(f"The worker failed: {brief(error)}.")
            await cancel(heartbeats)
            with suppress(RedisCallError):
                await self.heartbeat.fail(str(fatal))
            raise fatal from None
        await cancel(heartbeats)
        with suppress(RedisCallError):
            await self.heartbeat.leave()
        logger.info("Stopped.")

    async def _check_names(self, aliases: Collection[str], adapters: Collection[str], task: str | None = None) -> None:
        with suppress(RedisCallError):  # Redis may start later. A clash is then logged, and the name left to its owner.
            await self.heartbeat.names.check(aliases, adapters, task)

    def _load_and_prove(self) -> Model:
        try:
            model = self._load(self.heartbeat.report_progress)
        except FatalError:
            raise
        except Exception as error:
            raise FatalError(f"The model cannot be loaded: {brief(error)}.") from error
        self._engine = model.engine
        for task in tasks_for(model).values():
            for request in task.proofs(model):
                prove(model.engine, request)
        # A full collection over all that torch imported would pause every stream for a tenth of a second.
        gc.freeze()
        return model

    async def _serve(self, model: Model, asked_to_drain: asyncio.Future[Any]) -> None:
        info = model.engine.info
        await self._check_names(model.aliases, model.adapters, info.task)
        if asked_to_drain.done():  # Its model may have been removed, so it must not write its names.
            return
        claimant = Claimant(self.heartbeat.id, model.fingerprint, model.adapters, model.tasks, info.context_length)
        committer = Committer(self.heartbeat, self._holdings, claimant, self._settings.flush_interval)
        self._holdings.capacity = min(self._settings.max_batch, info.capacity or self._settings.max_batch)
        runner = Runner(model.engine, committer.post, self._holdings.capacity)
        self._holdings.on_drop = runner.stop
        self._tasks.append(self._engine_thread.run(runner.run))
        self._spawn(committer.keep_flushing())
        self._spawn(watchdog.watch(runner, model.engine, self._settings.hang_timeout, self._settings.threads))
        self._holdings.is_starved = lambda: model.engine.is_starved
        await self.heartbeat.become_ready(model, claimant)
        self.has_served = True
        claimer = Claimer(self.heartbeat, self._holdings, committer, runner, model, claimant)
        self._spawn(claimer.keep_claiming())
        self._spawn(claimer.keep_watching())
        await self._until(asked_to_drain)

        self.heartbeat.become_draining()
        await self._until(asyncio.ensure_future(self._drain(committer)))

    async def _drain(self, committer: Committer) -> None:
        """Work on until a peer can take over, or the jobs are done, or time is up. Leaving hands over the rest."""
        started = time.monotonic()
        while self._holdings and not self._may_leave(started):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        with suppress(RedisCallError):
            await committer.flush()

    def _may_leave(self, started: float) -> bool:
        now, timeout = time.monotonic(), self._settings.drain_timeout
        if self._is_interrupted:
            return True
        # Peers like it are about to stop too, so a reply that it handed over could be left with no worker.
        if self.heartbeat.is_last_of_its_kind and self._terminated_at is None:
            return now > started + LONGEST_FINISH
        return self.heartbeat.has_successor or now > max(started, self._terminated_at or 0) + timeout

    def _terminate(self) -> None:
        self._terminated_at = self._terminated_at or time.monotonic()
        self.heartbeat.asked_to_drain.set()

    def _interrupt(self) -> None:
        self._is_interrupted = True
        self.heartbeat.asked_to_drain.set()

    def _spawn(self, coroutine: Any) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.append(task)
        return task

    async def _until(self, *events: asyncio.Future[Any]) -> None:
        """Wait for one of `events`. A background task that dies first takes the worker with it."""
        while not any(event.done() for event in events):
            running = [task for task in self._tasks if not task.done()]
            await asyncio.wait([*events, *running], return_when=asyncio.FIRST_COMPLETED)
            for task in self._tasks:
                if task.done():
                    task.result()


class _EngineThread:
    """One daemon thread for loading and stepping alike, as torch keeps its device and its threads per thread."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        threading.Thread(target=self._work, name="engine", daemon=True).start()

    def run(self, function: Callable[[], T]) -> asyncio.Future[T]:
        result: Future[T] = Future()
        self._calls.put((function, result))
        return asyncio.wrap_future(result)

    def _work(self) -> None:
        while True:
            function, result = self._calls.get()
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))
