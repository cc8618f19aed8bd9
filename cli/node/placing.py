"""Starts the workers that the fleet lacks, and stops those that it has no use for."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable

from cli.node.deployment import Deployment, Role
from cli.node.launcher import Launcher
from cli.node.room import Room
from shared.redis.link import Link
from shared.redis.names import ModelKeys
from shared.settings import NodeSettings

logger = logging.getLogger(__name__)

# A node that would have to stop another model lets its peers answer first, for this long.
_DEFERENCE = 1.0
# A request sets its keep_alive just before its job is queued.
_SHORTEST_KEEP_ALIVE = 0.5

# Calls a function while no other node decides about that model, with fresh news of them all.
Exclusively = Callable[[Deployment, Callable[[], None]], Awaitable[None]]


class Placer:
    def __init__(self, settings: NodeSettings, room: Room, launcher: Launcher, exclusively: Exclusively) -> None:
        self._settings, self._room, self._launcher, self._exclusively = settings, room, launcher, exclusively

    async def start_what_is_missing(self, deployments: Iterable[Deployment]) -> None:
        """Replicas go first, and then the model that has waited longest."""
        roles = {one: one.next_role() for one in sorted(deployments, key=lambda one: -one.waited)}
        is_room_reserved = False
        for deployment, role in sorted(roles.items(), key=lambda pair: pair[1] != "replica"):
            if not role:
                deployment.lacks_room = False
            elif role == "replica" and deployment.having("demand"):
                await self._keep_as_replica(deployment)
            elif role == "replica" or not is_room_reserved:
                is_room_reserved |= await self._start_or_make_room(deployment, role)

    async def stop_what_is_spare(self, link: Link, deployment: Deployment) -> None:
        # After a change that cannot start, the old worker is all that the model has.
        if deployment.having("demand") and not deployment.failure:
            await _read_keep_alive(link, deployment)
            if not deployment.is_busy and deployment.idle_seconds_left(self._settings.idle_timeout) < 0:
                logger.info("%s has been idle for %.0f s, so it is stopped.", deployment.name, deployment.idle_seconds)
                deployment.stop_on_demand()
        if deployment.spare_replica():
            await self._exclusively(deployment, lambda: _give_up_replica(deployment))

    async def _keep_as_replica(self, deployment: Deployment) -> None:
        def keep() -> None:
            if deployment.next_role() == "replica":
                deployment.having("demand")[0].role = "replica"

        await self._exclusively(deployment, keep)

    async def _start_or_make_room(self, deployment: Deployment, role: Role) -> bool:
        """Says whether it is waiting for room, which no other model should take meanwhile."""
        is_on_a_peers_disk = any(peer.has_files and peer.is_able for peer in deployment.peers)
        if role == "demand" and is_on_a_peers_disk and not (deployment.is_served or deployment.fetch):
            return False
        if (need := self._launcher.need_of(deployment)) is None:
            return False
        deployment.lacks_room = not self._room.fits(deployment, role, need)
        if deployment.lacks_room:
            return self._make_room(deployment, role, need)

        def start() -> None:
            if deployment.next_role() != role:
                return
            why = "needs a replica here" if role == "replica" else "is asked for"
            logger.info(
                "%s %s, so it is started.", deployment.name, "is due another try" if deployment.failure else why
            )
            for _ in range(self._settings.workers if role == "demand" else 1):
                if self._room.fits(deployment, role, need):
                    self._launcher.start(deployment, role)

        await self._exclusively(deployment, start)
        return False

    def _make_room(self, deployment: Deployment, role: Role, need: int) -> bool:
        is_awaited = bool(deployment.status.waiting) and not deployment.is_served
        if role == "replica":
            may_evict = deployment.missing_replicas > 0
        else:
            defers = any(peer.is_able for peer in deployment.peers) and 0 < deployment.waited < _DEFERENCE
            may_evict = is_awaited and not defers
        if not may_evict:
            return False
        if self._room.make(deployment, need):
            return True
        if is_awaited:
            deployment.fail(self._room.explain(need))
        return False


async def _read_keep_alive(link: Link, deployment: Deployment) -> None:
    text = await link.call("GET", ModelKeys(deployment.name).keep_alive)
    if text and text != deployment.keep_alive_text:
        seconds = float(text.split()[0])
        deployment.keep_alive = math.inf if seconds < 0 else max(seconds, _SHORTEST_KEEP_ALIVE)
        deployment.keep_alive_text, deployment.used_at = text, time.monotonic()


def _give_up_replica(deployment: Deployment) -> None:
    if not (slot := deployment.spare_replica()):
        return
    if slot.is_ready and deployment.status.count("ready") == 1:
        slot.role = "demand"  # The last stays until it is idle.
        return
    logger.info("%s has more replicas than it needs, so one stops.", deployment.name)
    for one in filter(None, (slot.replaces, slot)):
        one.stop()
