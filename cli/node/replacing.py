"""Replaces a node's workers after their model's definition has changed, with no reply lost."""

import logging

from cli.leases import take_lease
from cli.node.deployment import Deployment
from cli.node.launcher import Launcher
from cli.node.room import Room
from shared.queue.fleet import waiting_jobs
from shared.redis.link import Link
from shared.redis.names import ModelKeys

logger = logging.getLogger(__name__)


async def replace_next(link: Link, deployment: Deployment, room: Room, launcher: Launcher) -> None:
    """Beside the old worker where both fit, so that the model is never out of service."""
    if not (old := deployment.next_to_replace()) or (need := launcher.need_of(deployment)) is None:
        return
    # A worker that was squeezed in beside another would keep its small cache for good.
    has_room = room.used + room.size(need, freed=old.grant).grant <= room.memory.total
    if has_room and not (old.is_too_large or deployment.cannot_overlap):
        launcher.start(deployment, old.role, old)
        return
    is_anothers_turn = deployment.status.count("loading") or deployment.status.count("draining")
    if not is_anothers_turn and await take_lease(link, ModelKeys(deployment.name).starting, deployment.node_id):
        logger.info("There is no room for two workers for %s, so the old one stops first.", deployment.name)
        deployment.cannot_overlap, old.is_too_large = not old.is_too_large, False
        launcher.start(deployment, old.role, old, waits=True)
        old.stop()


async def finish_stranded_replies(link: Link, deployment: Deployment) -> None:
    """If an old worker died while it was finishing, only a worker like it can go on with its replies."""
    replaced = [slot.replaces for slot in deployment.slots]
    gone = [slot for slot in deployment.slots if not slot.is_wanted and slot.fingerprint and slot not in replaced]
    stranded: set[str] = set()
    if gone and deployment.status.waiting:
        stranded = {job.fingerprint async for job in waiting_jobs(link, deployment.name)}
    served = {worker.fingerprint for worker in deployment.status.workers if worker.state == "ready"}
    coming = {slot.fingerprint for slot in gone if slot.child.is_wanted}
    for slot in gone:
        if slot.is_ready and slot.child.is_wanted and slot.fingerprint not in stranded:
            slot.child.want(False)
        elif slot.fingerprint in stranded - served - coming and not slot.is_loaded:
            logger.warning("An old worker for %s starts again, to finish its replies.", deployment.name)
            slot.child.want(True)
            coming.add(slot.fingerprint)
