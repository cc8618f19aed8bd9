"""A node's loop. There is no controller: each node looks at Redis, and does its part of what is missing."""

import asyncio
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from cli.assignment import flags_of
from cli.leases import take_lease
from cli.models import Served
from cli.node.deployment import Deployment
from cli.node.failures import handle_failures
from cli.node.given import GivenModels
from cli.node.launcher import Launcher
from cli.node.memory import Memory
from cli.node.placing import Placer
from cli.node.replacing import finish_stranded_replies, replace_next
from cli.node.room import Room
from cli.supervisor import Child
from shared.errors import RedisCallError, brief
from shared.models.definitions import Definitions
from shared.models.facts import Facts
from shared.models.folder import LOOK_EVERY, WatchedFolder
from shared.queue.fleet import survey_model
from shared.queue.job_queue import JobQueue
from shared.queue.nodes import NOTICE_SECONDS, NodeStatus, folders, nodes
from shared.redis.link import Link, ScriptError
from shared.redis.names import ModelKeys
from shared.settings import NodeSettings
from shared.system.tasks import Background

logger = logging.getLogger(__name__)

_LOOK_EVERY = 0.2
_POST_EVERY = 1.0
# After an outage, the other nodes and their workers take this long to show themselves again.
_SETTLING = 3.0


class Node:
    def __init__(
        self, settings: NodeSettings, link: Link, children: list[Child], given: list[Served] | None = None
    ) -> None:
        """It keeps `children` equal to its workers, for a supervisor to run. `given` is for `baton up`."""
        self.id = f"{socket.gethostname()}:{secrets.token_hex(4)}"
        self._settings, self._link, self._children = settings, link, children
        self._definitions, self._board = Definitions(link), nodes(link)
        self._folder = WatchedFolder(link, settings.models_dir) if settings.models_dir else None
        folder_id = self._folder.id if self._folder else None
        flags = {name: value for name, value in flags_of(settings).items() if name not in ("name", "models_dir")}
        self._given = GivenModels(
            self._definitions, self.id, folder_id, given, flags | {"redis_url": settings.redis_url}
        )
        self._deployments: dict[str, Deployment] = {}
        self._room = Room(settings, Memory.of(settings), self._deployments.values())
        self._launcher = Launcher(self.id, self._room, self._given, folder_id)
        self._placer = Placer(settings, self._room, self._launcher, self._exclusively)
        self._duties = Background()
        self._posted: NodeStatus | None = None
        self._posted_at = self._settled_at = -math.inf
        self._complaint = ""

    @property
    def is_ready(self) -> bool:
        """It has looked once, and the models that were given to it are ready, or have failed."""
        given = (self._deployments.get(name) for name in self._given.by_name)
        return bool(self._posted) and all(
            one and (one.failure or sum(slot.is_ready for slot in one.having("given")) == one.num_given)
            for one in given
        )

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys([*self._given.by_name, *self._definitions.known]))

    async def start(self, *, owns_redis: bool = False) -> None:
        """It may be called again if Redis does not answer."""
        await self._board.prune()
        await folders(self._link).prune()
        await self._given.withdraw_left_over(owns_redis=owns_redis)
        if self._folder:
            await self._folder.sync()
        await self._given.define()
        await self._look()
        self._duties.repeat(self._look_or_complain, _LOOK_EVERY)
        if self._folder:
            self._duties.repeat(self._folder.sync, LOOK_EVERY)

    async def close(self) -> None:
        await self._duties.close()
        for deployment in self._deployments.values():
            deployment.forget_files()
        with suppress(RedisCallError):
            await self._board.take_down(self.id)
            if self._folder:
                await folders(self._link).take_down(self._folder.id)
            for name, deployment in self._deployments.items():
                if deployment.num_given and not any(slot.ready_at for slot in deployment.slots):
                    await self._given.withdraw(name)

    async def _look_or_complain(self) -> None:
        try:
            await self._look()
            self._complaint = ""
        except ScriptError as error:  # The models that are loaded can go on serving.
            if self._complaint != (complaint := brief(error)):
                logger.error("Models cannot be started or stopped for now: %s.", complaint)
            self._complaint = complaint
        await asyncio.sleep(len(self._deployments) / 500)  # Each model costs Redis a script for each look.

    async def _look(self) -> None:
        await self._follow_definitions()
        await self._observe()
        if self._posted and time.monotonic() > self._posted_at + NOTICE_SECONDS:
            self._settled_at = time.monotonic() + _SETTLING
        try:
            if time.monotonic() > self._settled_at:
                await self._act()
        finally:
            self._children[:] = [slot.child for one in self._deployments.values() for slot in one.slots]
        await self._post()

    async def _follow_definitions(self) -> None:
        await self._definitions.read()
        await self._given.keep_defined()
        definitions = self._definitions.known
        for name in sorted(definitions.keys() - self._deployments.keys()):
            has_failed_before = await self._link.call("HEXISTS", ModelKeys(name).card, "failed")
            self._deployments[name] = Deployment(name, self.id, has_failed_before=bool(has_failed_before))
        for name, deployment in list(self._deployments.items()):
            given, definition = self._given.by_name.get(name), definitions.get(name)
            deployment.num_given = self._settings.workers if given else 0
            has_changed = deployment.follow(given.own if given and given.own and definition else definition)
            # Whoever has just added it by hand expects a download now. The others wait until they are needed.
            if has_changed and self._posted and definition and not (definition.folder or definition.node):
                self._launcher.need_of(deployment)
            if not (definition or deployment.slots):
                del self._deployments[name]

    async def _observe(self) -> None:
        await self._hear_peers()
        statuses = await asyncio.gather(*(survey_model(self._link, name) for name in self._deployments))
        now = time.monotonic()
        for deployment, status in zip(self._deployments.values(), statuses, strict=True):
            deployment.observe(status, now)

    async def _hear_peers(self) -> None:
        peers = [node for node in await self._board.read() if node.id != self.id]
        for deployment in self._deployments.values():
            deployment.hear(peers)

    async def _act(self) -> None:
        for deployment in self._deployments.values():
            await handle_failures(self._link, deployment)
            if deployment.definition:
                await self._tend_given(deployment)
                await finish_stranded_replies(self._link, deployment)
                await self._placer.stop_what_is_spare(self._link, deployment)
                await replace_next(self._link, deployment, self._room, self._launcher)
        await self._placer.start_what_is_missing(self._deployments.values())

    async def _tend_given(self, deployment: Deployment) -> None:
        """Such a model starts at once, before its size is known."""
        if not (given := self._given.by_name.get(deployment.name)):
            return
        for _ in range(0 if deployment.is_backing_off else deployment.num_given - len(deployment.having("given"))):
            # A stored change that cannot load must leave `baton up` running, or nobody could take it back.
            self._launcher.start(deployment, "given", is_vital=not (self._posted or given.is_stored))
        unweighed = [slot for slot in deployment.having("given") if slot.is_ready and not slot.is_weighed]
        if unweighed and (facts := Facts.of(await JobQueue(self._link, deployment.name).read_card())):
            for slot in unweighed:
                slot.need = self._room.memory.need(facts.weight_bytes, slot.assignment.settings)
                slot.grant, slot.is_weighed = max(slot.grant, slot.need), True

    async def _exclusively(self, deployment: Deployment, decide: Callable[[], None]) -> None:
        key = ModelKeys(deployment.name).starting
        if await take_lease(self._link, key, self.id):
            await self._hear_peers()
            decide()
            await self._post()
            await self._link.call("DEL", key)

    async def _post(self) -> None:
        timeout = self._settings.idle_timeout
        notice = NodeStatus(
            id=self.id,
            host=socket.gethostname(),
            pid=os.getpid(),
            memory=self._room.memory.total,
            memory_used=self._room.used,
            models={name: one.notice(timeout) for name, one in self._deployments.items() if one.definition},
        )
        if notice != self._posted or time.monotonic() > self._posted_at + _POST_EVERY:
            await self._board.post(notice)
            self._posted, self._posted_at = notice, time.monotonic()
