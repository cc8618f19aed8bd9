"""A batch worker. Each open batch is one rq job, which rq queues again when its run yields or fails.

The batch's own lease says whether a run is alive: rq needs over a minute to find some of the jobs that a worker drops.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvloop
from redis import Redis, RedisError, Sentinel
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, NoPermissionError, OutOfMemoryError
from redis.retry import Retry as RedisRetry
from rq import Queue, Retry, SimpleWorker
from rq.exceptions import DuplicateJobError, InvalidJobOperation
from rq.job import Job
from rq.serializers import JSONSerializer

from api.batches.runner import BatchRun
from api.batches.store import Batches
from api.gateway import Gateway
from shared.errors import FatalError, RedisCallError, brief
from shared.redis.link import Link, RedisUnavailableError, RedisUnsuitableError
from shared.redis.url import RedisUrl
from shared.settings import BatchSettings, GatewaySettings
from shared.system.tasks import back_off

logger = logging.getLogger(__name__)

# Not `baton-batches`: batch workers of format 1 read that, and would delete these jobs after one run.
QUEUE = "baton-batch-runs"
_SWEEP_EVERY = 0.5
_AGAIN = Retry(max=10**9)
_JOB_OPTIONS: dict[str, Any] = {"job_timeout": -1, "result_ttl": 0, "failure_ttl": 60, "retry": _AGAIN}
# A batch's lines wait for as long as the batch does, and their number is bounded by --batch-concurrency.
_PATIENT: dict[str, Any] = {"queue_timeout": 10**6, "max_queue": 10**9}


class _Worker(SimpleWorker):
    max_connection_wait_time = 1.0  # rq's pause between tries would grow to a minute.

    def _install_signal_handlers(self) -> None:
        """A run is safe to end at any point, so a signal ends the process, where rq would wait for the run."""

    def subscribe(self) -> None:
        """rq's remote commands include running code and sending signals, and we need none of them."""


def serve(settings: BatchSettings) -> None:
    uvloop.run(_check_topology(settings))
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

    connection = _connect(settings.rq_url or settings.redis_url)
    queue = Queue(QUEUE, connection, serializer=JSONSerializer, job_class=BatchJob)
    threading.Thread(target=lambda: uvloop.run(_keep_sweeping(settings, queue)), name="sweep", daemon=True).start()
    logging.getLogger("rq").setLevel(logging.CRITICAL)
    logger.info("Running batches.")
    # rq takes its socket's timeout from worker_ttl, and by default would wait on a frozen server for seven minutes.
    options: dict[str, Any] = {"serializer": JSONSerializer, "job_class": BatchJob, "worker_ttl": 20}
    has_said_full = False
    for pause in back_off(0.2):
        try:
            worker = _Worker([queue], connection=connection, exception_handlers=[_log_failure], **options)
            worker.work(logging_level="CRITICAL")
        except (AuthenticationError, NoPermissionError) as error:
            raise FatalError(f"Redis refused rq: {brief(error)}. An ACL user needs ~rq:* too.") from None
        except OutOfMemoryError:
            if not has_said_full:
                logger.warning("Redis is out of memory, so batches wait until it has room.")
            has_said_full = True
        except RedisError:
            pass  # The sweep's link logs an outage.
        time.sleep(pause)


async def _check_topology(settings: BatchSettings) -> None:
    link = Link(settings.rq_url or settings.redis_url, quiet=True)
    try:
        await link.connect()
    except RedisUnsuitableError:
        raise
    except RedisUnavailableError:
        pass  # It may start after we do.
    await link.close()
    if link.is_cluster:
        raise FatalError("rq cannot use a Redis Cluster; give it a server of its own with --rq-url.")


def _connect(given: str) -> Redis:
    url = RedisUrl.parse(given)
    options: dict[str, Any] = {"socket_connect_timeout": 3, "socket_keepalive": True, "protocol": 2}
    options |= {"retry": RedisRetry(NoBackoff(), 0)} | url.options
    if url.topology == "sentinel":
        master: Redis = Sentinel(
            url.nodes, sentinel_kwargs=url.sentinel_options | {"socket_timeout": 3}, **options
        ).master_for(url.service)
        return master
    return Redis(host=url.nodes[0][0], port=url.nodes[0][1], **options)


async def _keep_sweeping(settings: BatchSettings, queue: Queue) -> None:
    """Queues each open batch that is neither running nor queued. So rq's data need not last."""
    batches, suspected = Batches(Link(settings.redis_url)), set[str]()
    while True:
        with suppress(RedisCallError, RedisError):
            unattended = await batches.unattended()
            queued = set(queue.get_job_ids()) if unattended else set()
            missing = [batch_id for batch_id in unattended if batch_id not in queued]
            for batch_id in missing:
                if batch_id in suspected:  # On first sight, it may only be between the queue and its run.
                    queue.connection.delete(Job.key_for(batch_id))
                with suppress(DuplicateJobError):
                    queue.enqueue("run_batch", batch_id, job_id=batch_id, unique=True, **_JOB_OPTIONS)
            suspected = set(missing) - suspected
        await asyncio.sleep(_SWEEP_EVERY)


def _log_failure(job: Job, *exc_info: Any) -> None:
    # The link has logged an outage, and a job that rq has lost is queued again by the sweep.
    if not isinstance(exc_info[1], RedisCallError | InvalidJobOperation):
        logger.error("Batch %s: a run failed, and will be tried again.", job.args[0], exc_info=exc_info)
    time.sleep(1)  # rq retries at once.
