"""`baton drain`"""

import argparse
import asyncio
from functools import partial

from cli.connection import with_link
from shared import audit
from shared.errors import FatalError
from shared.queue.fleet import survey_models
from shared.queue.job_queue import JobQueue
from shared.redis.link import Link
from shared.settings import RedisSettings


def run(settings: RedisSettings, arguments: argparse.Namespace) -> None:
    with_link(settings.redis_url, partial(_drain, worker_id=arguments.worker))


async def _drain(link: Link, worker_id: str) -> None:
    found = await survey_models(link)
    models = {worker.id: model.id for model in found for worker in model.workers if worker.state != "failed"}
    if worker_id not in models:
        raise FatalError(f"There is no worker {worker_id!r}. Those there are: {', '.join(models) or 'none'}.")
    print(f"Draining {worker_id}.", flush=True)
    queue = JobQueue(link, models[worker_id])
    await queue.drain(worker_id)
    await audit.record(link, audit.operator(), "worker.drain", worker_id, is_quiet=True)
    while await link.call("EXISTS", queue.keys.worker(worker_id)):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    print("It has stopped.")
