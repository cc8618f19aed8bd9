"""A batch worker: rq gives each open batch its turns."""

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
from redis.retry import Retry
from rq import Queue, SimpleWorker
from rq.job import Job
from rq.serializers import JSONSerializer

from api.batches.runner import Turn
from api.batches.store import Batches
from api.gateway import Gateway
from shared.errors import FatalError, brief
from shared.redis.link import Link, RedisUnavailableError, RedisUnsuitableError
from shared.redis.url import RedisUrl
from shared.settings import BatchSettings, GatewaySettings
from shared.system.tasks import back_off

logger = logging.getLogger(__name__)

QUEUE = "baton-batches"
_SWEEP_EVERY = 0.5
# A batch's lines wait for as long as the batch does, and their number is bounded by --batch-concurrency.
_PATIENT: dict[str, Any] = {"queue_timeout": 10**6, "max_queue": 10**9}


class _Worker(SimpleWorker):
    max_connection_wait_time = 1.0  # rq's pause between tries would grow to a minute.

    def _install_signal_handlers(self) -> None:
        """A turn is safe to end at any point, so a signal ends the process, where rq would wait for the turn."""

    def subscribe(self) -> None:
        """rq's remote commands include running code and sending signals, and we need none of them."""


def serve(settings: BatchSettings) -> None:
    uvloop.run(_check_topology(settings))
    as_gateway = GatewaySettings(**settings.model_dump(include=set(GatewaySettings.model_fields)) | _PATIENT)

    class TurnJob(Job):
        @property
        def func(self) -> Callable[..., None]:
            """Whatever function the job in Redis names."""
            return take_turn

    def take_turn(batch_id: str) -> None:
        async def turn() -> None:
            gateway = Gateway(as_gateway)
            async with gateway.running():
                await Turn(gateway, batch_id, settings.batch_concurrency, others_wait).take()

        with suppress(RedisUnavailableError):  # The link has logged it, and the batch will get another turn.
            uvloop.run(turn())

    def others_wait() -> bool:
        with suppress(RedisError):
            return not queue.is_empty()
        return False

    connection = _connect(settings.rq_url or settings.redis_url)
    queue = Queue(QUEUE, connection, serializer=JSONSerializer, job_class=TurnJob)
    threading.Thread(target=lambda: uvloop.run(_keep_sweeping(settings, queue)), name="sweep", daemon=True).start()
    logging.getLogger("rq").setLevel(logging.CRITICAL)
    logger.info("Running batches.")
    # rq takes its socket's timeout from worker_ttl, and by default would wait on a frozen server for seven minutes.
    options: dict[str, Any] = {"serializer": JSONSerializer, "job_class": TurnJob, "worker_ttl": 20}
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
    options |= {"retry": Retry(NoBackoff(), 0)} | url.options
    if url.topology == "sentinel":
        master: Redis = Sentinel(
            url.nodes, sentinel_kwargs=url.sentinel_options | {"socket_timeout": 3}, **options
        ).master_for(url.service)
        return master
    return Redis(host=url.nodes[0][0], port=url.nodes[0][1], **options)


async def _keep_sweeping(settings: BatchSettings, queue: Queue) -> None:
    """Queues a turn for each batch that nobody is running: a new one, one whose turn is over, one whose worker died.
    So rq's own data need not be durable, and gateways need no rq."""
    batches = Batches(Link(settings.redis_url))
    while True:
        with suppress(RedisUnavailableError, RedisError):
            if unattended := await batches.unattended():
                queued = {job_id.partition("-")[0] for job_id in queue.get_job_ids()}
                for batch_id in (batch_id for batch_id in unattended if batch_id not in queued):
                    limits: dict[str, Any] = {"job_timeout": -1, "result_ttl": 0, "failure_ttl": 3600}
                    queue.enqueue("take_turn", batch_id, job_id=f"{batch_id}-{time.time_ns()}", **limits)
        await asyncio.sleep(_SWEEP_EVERY)


def _log_failure(job: Job, *exc_info: Any) -> None:
    logger.error("Batch %s: a turn failed, and will be tried again.", job.args[0], exc_info=exc_info)
