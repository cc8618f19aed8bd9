"""What a node does about a model that will not start."""

import math

from cli.node.deployment import Deployment, Slot
from cli.supervisor import EXIT_NO_ROOM
from shared.errors import Code
from shared.queue.fleet import failed_to_load, survey_model, waiting_jobs
from shared.queue.job_queue import JobQueue
from shared.redis.link import Link
from shared.redis.names import ModelKeys

_SHOWN_MS = 10_000


async def handle_failures(link: Link, deployment: Deployment) -> None:
    for slot in deployment.slots:
        if slot.child.failed_with is not None:
            await _on_failed_worker(link, deployment, slot)
    if deployment.fetch and deployment.fetch.error:
        deployment.fail(deployment.fetch.error)
    if deployment.has_failed_everywhere:
        await _tell_users(link, deployment)


async def _on_failed_worker(link: Link, deployment: Deployment, slot: Slot) -> None:
    """If it did not fit, it is tried with less beside it."""
    workers = status.workers if (status := await survey_model(link, deployment.name)) else []
    failed = [one for one in workers if one.state == "failed" and one.node == deployment.node_id]
    is_beside_old = bool(slot.replaces and slot.replaces.is_loaded)
    will_retry = slot.child.failed_with == EXIT_NO_ROOM and (is_beside_old or slot.num_beside > 0)
    slot.child.failed_with, slot.fingerprint, was_wanted = None, "", slot.is_wanted
    deployment.abandon(slot)
    if will_retry and is_beside_old:
        deployment.cannot_overlap = True
    elif will_retry and not deployment.wanted and slot.role != "given":
        deployment.too_many = slot.num_beside
    elif was_wanted:
        deployment.too_many = math.inf
        own = next((one.error for one in failed if one.pid == slot.child.last_pid), None)
        deployment.fail(own or "Its worker could not start, or kept dying; its node's log has the cause.")
    for worker in failed:  # While it is on show, gateways refuse the requests that would start it again.
        await link.call("PEXPIRE", ModelKeys(deployment.name).worker(worker.id), 1 if will_retry else _SHOWN_MS, "LT")


async def _tell_users(link: Link, deployment: Deployment) -> None:
    """The model leaves their lists, and its requests are told why."""
    failure, queue = deployment.failure, JobQueue(link, deployment.name)
    assert failure
    if not failure.is_on_card:
        await link.call("HDEL", queue.keys.card, "context_length", "vocab_size", "task")
        await queue.write_card({"failed": "1"})
        failure.is_on_card = True
    if deployment.status.waiting and not deployment.may_answer_demand:
        async for job in waiting_jobs(link, deployment.name):
            await queue.fail(job.id, Code.NO_WORKER, failed_to_load(deployment.name, failure.error, job.api_key_id))
