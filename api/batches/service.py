"""A batch worker. Each open batch is one rq job, which rq queues again when its run yields or fails.

The batch's own lease says whether a run is alive: rq needs over a minute to find some of the jobs that a worker drops.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvloop
from redis import RedisError
from redis.exceptions import AuthenticationError, NoPermissionError
from rq import Queue, Retry, SimpleWorker
from rq.exceptions import DuplicateJobError, InvalidJobOperation
from rq.job import Job
from rq.serializers import JSONSerializer

from api.batches.rq_connection import RqConnection
from api.batches.runner import BatchRun
from api.batches.store import Batches
from api.gateway import Gateway
from shared.errors import FatalError, RedisCallError, brief
from shared.redis.failures import UNREACHABLE, diagnose
from shared.redis.incidents import incidents_of
from shared.redis.link import Link, RedisFullError, RedisUnavailableError, RedisUnsuitableError
from shared.settings import BatchSettings, GatewaySettings
from shared.system.tasks import FailureLog, back_off, keep_running

logger = logging.getLogger(__name__)

# Not `baton-batches`: batch workers of format 1 read that, and would delete these jobs after one run.
QUEUE = "baton-batch-runs"
_SWEEP_EVERY = 0.5
_FOLLOW_EVERY = 0.2
_AGAIN = Retry(max=10**9)
_JOB_OPTIONS: dict[str, Any] = {"job_timeout": -1, "result_ttl": 0, "failure_ttl": 60, "retry": _AGAIN}
# A batch's lines wait for as long as the batch does, and their number is bounded by --batch-concurrency.
_PATIENT: dict[str, Any] = {"queue_timeout": 10**6, "max_queue": 10**9}


class _Worker(SimpleWorker):
    max_connection_wait_time = 1.0  # rq's pause between tries would grow to a minute.
    # What ended `work`, which rq itself only logs.
    failure: Exception | None = None

    def dequeue_job_and_maintain_ttl(self, timeout: int | None, max_idle_time: int | None = None) -> Any:
        with self._noting_failure():
            return super().dequeue_job_and_maintain_ttl(timeout, max_idle_time)

    def execute_job(self, job: Job, queue: Queue) -> None:
        with self._noting_failure():
            super().execute_job(job, queue)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = error
            raise

    def _install_signal_handlers(self) -> None:
        """A run is safe to end at any point, so a signal ends the process, where rq would wait for the run."""

    def subscribe(self) -> None:
        """rq's remote commands include running code and sending signals, and we need none of them."""


def serve(settings: BatchSettings) -> None:
    uvloop.run(_check_servers(settings))
    as_gateway = GatewaySettings(**settings.model_dump(include=set(GatewaySettings.model_fields)) | _PATIENT)

    class BatchJob(Job):
        @property
        def func(self) -> Callable[..., Retry | None]:
            """Fixed, so that whoever can write to Redis cannot choose the code that runs."""
            return lambda batch_id: _AGAIN if uvloop.run(run_batch(batch_id)) else None

    async def run_batch(batch_id: str) -> bool:
        gateway = Gateway(as_gateway)
        async with gateway.running():
            return await BatchRun(gateway, batch_id, settings.batch_concurrency, others_wait).run()

    def others_wait() -> bool:
        with suppress(RedisError):
            return not queue.is_empty()
        return False

    rq = RqConnection(settings)
    queue = Queue(QUEUE, rq.client, serializer=JSONSerializer, job_class=BatchJob)
    threading.Thread(target=lambda: uvloop.run(_keep_sweeping(settings, queue, rq)), name="sweep", daemon=True).start()
    logging.getLogger("rq").setLevel(logging.CRITICAL)
    logger.info("Running batches.")
    # rq takes its socket's timeout from worker_ttl, and by default would wait on a frozen server for seven minutes.
    options: dict[str, Any] = {"serializer": JSONSerializer, "job_class": BatchJob, "worker_ttl": 20}
    failures, has_started = FailureLog("rq"), False
    for pause in back_off(0.2):
        try:
            worker = _Worker([queue], connection=rq.client, exception_handlers=[_log_failure], **options)
            worker.work(logging_level="CRITICAL")
            has_started = True
            if worker.failure:
                raise worker.failure
        except RedisError as error:
            if isinstance(error, AuthenticationError | NoPermissionError) and not has_started:
                raise FatalError(f"Redis refused rq: {brief(error)}. An ACL user needs ~rq:* too.") from None
            _report(error, rq)
        except Exception as error:
            failures.note(error)
        time.sleep(pause)


async def _check_servers(settings: BatchSettings) -> None:
    for url in dict.fromkeys(filter(None, (settings.redis_url, settings.rq_url))):
        link = Link(url, quiet=True)
        try:
            await link.connect()
            if url == settings.redis_url:
                await link.check_scripts()
        except RedisUnsuitableError:
            raise
        except RedisUnavailableError:
            pass  # It may start after we do.
        finally:
            await link.close()
    if link.is_cluster:
        raise FatalError("rq cannot use a Redis Cluster; give it a server of its own with --rq-url.")


async def _keep_sweeping(settings: BatchSettings, queue: Queue, rq: RqConnection) -> None:
    """Queues each open batch that is neither running nor queued. So rq's data need not last."""
    link = Link(settings.redis_url)
    rq_link = Link(settings.rq_url, quiet=True) if settings.rq_url else link
    batches, suspected = Batches(link), set[str]()

    def enqueue(unattended: list[str]) -> set[str]:
        queued = set(queue.get_job_ids())
        missing = [batch_id for batch_id in unattended if batch_id not in queued]
        for batch_id in missing:
            if batch_id in suspected:  # On first sight, it may only be between the queue and its run.
                queue.connection.delete(Job.key_for(batch_id))
            with suppress(DuplicateJobError):
                queue.enqueue("run_batch", batch_id, job_id=batch_id, unique=True, **_JOB_OPTIONS)
                incidents_of(rq.url.label).succeeded("rq")
        return set(missing) - suspected

    async def sweep() -> None:
        nonlocal suspected
        unattended = await batches.unattended()
        try:  # On a thread, so that a master that hangs does not keep the Sentinels from being heard.
            suspected = await asyncio.to_thread(enqueue, unattended) if unattended else set()
        except RedisError as error:
            _report(error, rq)

    await asyncio.gather(keep_running(sweep, _SWEEP_EVERY), keep_running(partial(rq.follow, rq_link), _FOLLOW_EVERY))


def _report(error: RedisError, rq: RqConnection) -> None:
    failure = diagnose(error, rq.url, "rq:*")
    if isinstance(failure, RedisFullError):
        incidents_of(rq.url.label).warn("Redis is out of memory, so batches wait until it has room.")
    # The sweep's link logs the outages of its own server, and sees them end.
    elif failure.reason != UNREACHABLE or not rq.is_shared:
        incidents_of(rq.url.label).failed(failure, "rq")


def _log_failure(job: Job, *exc_info: Any) -> None:
    # The link has logged an outage, and a job that rq has lost is queued again by the sweep.
    if not isinstance(exc_info[1], RedisCallError | InvalidJobOperation):
        logger.error("Batch %s: a run failed, and will be tried again.", job.args[0], exc_info=exc_info)
    time.sleep(1)  # rq retries at once.
