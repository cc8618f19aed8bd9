"""A node's loop. There is no controller: each node looks at Redis, and does its part of what is missing."""

import asyncio
import logging
import math
import os
import secrets
import signal
import socket
import time
from contextlib import suppress
from typing import Any

from cli.assignment import Assignment, flags_of
from cli.leases import take_lease
from cli.models import OF_ONE_MODEL, Served
from cli.node.deployment import Deployment, Role, Slot
from cli.node.given import GivenModels
from cli.node.memory import Memory
from cli.node.room import Room
from cli.supervisor import EXIT_NO_ROOM, Child
from shared.errors import Code, FatalError, RedisCallError, brief
from shared.models.definitions import MODEL_SETTINGS, Definitions
from shared.models.facts import Facts
from shared.models.folder import LOOK_EVERY, WatchedFolder
from shared.queue.fleet import fail_waiting, survey_model, waiting_jobs
from shared.queue.job_queue import JobQueue
from shared.queue.nodes import NodeModel, NodeStatus, folders, nodes
from shared.redis.link import Link, ScriptError
from shared.redis.names import ModelKeys
from shared.settings import NodeSettings
from shared.system.tasks import Background

logger = logging.getLogger(__name__)

_LOOK_EVERY = 0.2
_POST_EVERY = 1.0
_FAILURE_SHOWN_MS = 10_000
# A node that would have to stop another model lets its peers answer first, for this long.
_DEFERENCE = 1.0
# A request sets its keep_alive just before its job is queued.
_SHORTEST_KEEP_ALIVE = 0.5
_ORDER: dict[Role, int] = {"given": 0, "replica": 1, "demand": 2}


class Node:
    def __init__(
        self, settings: NodeSettings, link: Link, children: list[Child], given: list[Served] | None = None
    ) -> None:
        """It keeps `children` equal to its workers, for a supervisor to run. `given` is for `baton up`."""
        self.id = f"{socket.gethostname()}:{secrets.token_hex(4)}"
        self._settings, self._link, self._children, self._is_up = settings, link, children, given is not None
        self._definitions, self._board = Definitions(link), nodes(link)
        self._flags = {name: value for name, value in flags_of(settings).items() if name not in ("name", "models_dir")}
        self._flags["redis_url"] = settings.redis_url
        self._given = GivenModels(self._definitions, self.id, given or [], self._flags)
        self._folder = WatchedFolder(link, settings.models_dir) if settings.models_dir else None
        self._deployments: dict[str, Deployment] = {}
        self._room = Room(settings, Memory.of(settings), self._deployments.values())
        self._duties = Background()
        self._posted: NodeStatus | None = None
        self._posted_at, self._complaint = -math.inf, ""

    @property
    def is_ready(self) -> bool:
        """It has looked once, and the models that were given to it are ready."""
        given = (self._deployments.get(name) for name in self._given.by_name)
        return bool(self._posted) and all(
            one and sum(slot.is_ready for slot in one.having("given")) == one.num_given for one in given
        )

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys([*self._given.by_name, *self._definitions.known]))

    async def start(self) -> None:
        """It may be called again if Redis does not answer."""
        await self._board.prune()
        await folders(self._link).prune()
        folder_id = self._folder.id if self._folder else None
        if self._is_up:
            await self._given.withdraw_left_over(folder_id)
        if self._folder:
            await self._folder.sync()
        await self._given.define(folder_id)
        await self.look()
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

    async def look(self) -> None:
        await self._read()
        for deployment in self._deployments.values():
            await self._tend(deployment)
        await self._start_what_is_missing()
        self._children[:] = [slot.child for one in self._deployments.values() for slot in one.slots]
        await self._post()
        await asyncio.sleep(len(self._deployments) / 500)  # Each model costs Redis a script for each look.

    async def _look_or_complain(self) -> None:
        try:
            await self.look()
            self._complaint = ""
        except ScriptError as error:  # The models that are loaded can go on serving.
            if self._complaint != (complaint := brief(error)):
                logger.error("Models cannot be started or stopped for now: %s.", complaint)
            self._complaint = complaint

    async def _read(self) -> None:
        await self._definitions.read()
        await self._given.keep_defined()
        definitions = await self._definitions.read()
        for name in definitions.keys() - self._deployments.keys():
            self._deployments[name] = Deployment(name, self.id)
        for name, deployment in list(self._deployments.items()):
            given, definition = self._given.by_name.get(name), definitions.get(name)
            deployment.num_given = self._settings.workers if given else 0
            has_changed = deployment.follow(given.own if given and given.own and definition else definition)
            # Whoever has just added it by hand expects a download now. The others wait until they are needed.
            if has_changed and self._posted and definition and not (definition.folder or definition.node):
                self._has_files(deployment)
            if not (definition or deployment.slots):
                del self._deployments[name]
        await self._read_peers()
        statuses = await asyncio.gather(*(survey_model(self._link, name) for name in self._deployments))
        now = time.monotonic()
        for deployment, status in zip(self._deployments.values(), statuses, strict=True):
            deployment.observe(status, now)

    async def _read_peers(self) -> None:
        peers = [node for node in await self._board.read() if node.id != self.id]
        for name, deployment in self._deployments.items():
            deployment.peers = [node.models.get(name) or NodeModel(changed_at=0) for node in peers]

    async def _tend(self, deployment: Deployment) -> None:
        for slot in deployment.slots:
            if slot.child.failed_with is not None:
                await self._on_failure(deployment, slot)
        if not deployment.definition:
            return
        if deployment.fetch and deployment.fetch.error:
            self._fail(deployment, deployment.fetch.error)
        await self._tell_of_failure(deployment)
        await self._weigh_given(deployment)
        await self._finish_stranded_replies(deployment)
        await self._stop_if_idle(deployment)
        if deployment.spare_replica():
            await self._give_up_replica(deployment)
        if old := deployment.next_to_replace():
            await self._replace(deployment, old)

    # Starting.

    async def _start_what_is_missing(self) -> None:
        roles = {one: one.next_role() for one in self._deployments.values()}
        missing = sorted(
            ((role, one) for one, role in roles.items() if role), key=lambda x: (_ORDER[x[0]], -x[1].waited)
        )
        for deployment, role in roles.items():
            deployment.lacks_room &= bool(role)
        is_room_reserved = False
        for role, deployment in missing:
            if role == "given":
                for _ in range(deployment.num_given - len(deployment.having("given"))):
                    self._start(deployment, role)
            elif not (role == "demand" and is_room_reserved):
                is_room_reserved |= await self._start_or_make_room(deployment, role)

    async def _start_or_make_room(self, deployment: Deployment, role: Role) -> bool:
        """Says whether it is waiting for room, which no other model should take meanwhile."""
        spare = deployment.having("demand") if role == "replica" else []
        if not spare:
            is_anothers = any(peer.has_files and not (peer.lacks_room or peer.error) for peer in deployment.peers)
            if (role == "demand" and is_anothers and not (deployment.is_served or deployment.fetch)) or not (
                self._has_files(deployment) and (assignment := self._assign(deployment))
            ):
                return False
            need = self._room.memory.need(deployment.weight_bytes or 0, assignment.settings)
            deployment.lacks_room = not self._room.fits(deployment, role, need)
            if deployment.lacks_room:
                return self._make_room(deployment, role, need)
        key = ModelKeys(deployment.name).starting
        if not await take_lease(self._link, key, self.id):
            return False
        await self._read_peers()
        if deployment.next_role() == role:
            if spare:
                spare[0].role = role
            else:
                logger.info("%s %s, so it is started.", deployment.name, _WHY[role])
                self._start(deployment, role)
                for _ in range(self._settings.workers - 1 if role == "demand" else 0):
                    if self._room.fits(deployment, role, need):
                        self._start(deployment, role)
            await self._post()
        await self._link.call("DEL", key)
        return False

    def _make_room(self, deployment: Deployment, role: Role, need: int) -> bool:
        is_needed = deployment.missing_replicas > 0 if role == "replica" else not deployment.is_served
        has_able_peer = any(not (peer.lacks_room or peer.error) for peer in deployment.peers)
        if not is_needed or (role == "demand" and has_able_peer and 0 < deployment.waited < _DEFERENCE):
            return False
        if self._room.make(deployment, need):
            return True
        if not deployment.is_served and deployment.status.waiting:
            self._fail(deployment, self._room.explain(need))
        return False

    def _has_files(self, deployment: Deployment) -> bool:
        """If not, they are on their way."""
        if not deployment.fetch and (assignment := self._assign(deployment)):
            deployment.start_fetching(assignment)
        return deployment.weight_bytes is not None

    def _assign(self, deployment: Deployment, hints: dict[str, Any] | None = None) -> Assignment | None:
        definition, given = deployment.definition, self._given.by_name.get(deployment.name)
        assert definition
        flags = given.flags if given else self._flags
        # The flags that `baton up` was given about its own models say nothing of those that others add.
        if self._is_up and not given and not (self._folder and definition.folder == self._folder.id):
            flags = {name: value for name, value in flags.items() if name not in {*MODEL_SETTINGS, *OF_ONE_MODEL}}
        try:
            assignment = Assignment.following(definition, flags, hints)
        except (FatalError, ValueError) as error:  # A newer version may have written it.
            self._fail(deployment, str(error))
            return None
        return assignment.model_copy(update={"node": self.id} | ({"revision": ""} if given and given.own else {}))

    def _start(self, deployment: Deployment, role: Role, old: Slot | None = None, *, waits: bool = False) -> None:
        """With `waits`, it starts only once `old` has ended."""
        if not (plain := self._assign(deployment)) or not deployment.definition:
            return
        need = self._room.memory.need(deployment.weight_bytes or 0, plain.settings)
        size = self._room.size(need, freed=old.grant if old and waits else 0)
        assignment = self._assign(deployment, size.hints) or plain
        child = Child(
            f"worker for {deployment.name}",
            assignment.command,
            stdin=assignment.model_dump_json().encode(),
            # `baton up` stops its gateway first, which ends the replies, so its workers need not wait for theirs.
            stop_signal=signal.SIGINT if self._is_up else signal.SIGTERM,
            stop_timeout=5 if self._is_up else assignment.settings.drain_timeout + 5,
            newest_dead_letter=lambda: deployment.status.totals.get(f"ended:{Code.JOB_KILLED_WORKERS}"),
            is_optional=bool(self._posted) or role != "given",
            is_wanted=not waits,
        )
        num_beside = len(self._room.others_on_demand(deployment))
        slot = Slot(child, assignment, deployment.definition.revision, role, need, size.grant, old, num_beside)
        deployment.slots.append(slot)
        self._children.append(child)

    async def _weigh_given(self, deployment: Deployment) -> None:
        """Such a model starts before its size is known."""
        unweighed = [slot for slot in deployment.having("given") if slot.is_ready and not slot.is_weighed]
        if unweighed and (facts := Facts.of(await JobQueue(self._link, deployment.name).read_card())):
            for slot in unweighed:
                slot.need = self._room.memory.need(facts.weight_bytes, slot.assignment.settings)
                slot.grant, slot.is_weighed = max(slot.grant, slot.need), True

    # Replacing.

    async def _replace(self, deployment: Deployment, old: Slot) -> None:
        """Beside the old worker where both fit, so that the model is never out of service."""
        if not (self._has_files(deployment) and (assignment := self._assign(deployment))):
            return
        room = self._room
        need = room.memory.need(deployment.weight_bytes or 0, assignment.settings)
        # A worker that was squeezed in beside another would keep its small cache for good.
        wanted = room.size(need, freed=old.grant).grant
        if not (old.is_too_large or deployment.cannot_overlap) and room.used + wanted <= room.memory.total:
            self._start(deployment, old.role, old)
        elif not (deployment.status.count("loading") or deployment.status.count("draining")) and await take_lease(
            self._link, ModelKeys(deployment.name).starting, self.id
        ):
            logger.info("There is no room for two workers for %s, so the old one stops first.", deployment.name)
            deployment.cannot_overlap, old.is_too_large = not old.is_too_large, False
            self._start(deployment, old.role, old, waits=True)
            old.stop()

    async def _finish_stranded_replies(self, deployment: Deployment) -> None:
        """If an old worker died while it was finishing, only a worker like it can go on with its replies."""
        replaced = [slot.replaces for slot in deployment.slots]
        gone = [slot for slot in deployment.slots if not slot.is_wanted and slot.fingerprint and slot not in replaced]
        stranded: set[str] = set()
        if gone and deployment.status.waiting:
            stranded = {fingerprint async for _, fingerprint in waiting_jobs(self._link, deployment.name)}
        served = {worker.fingerprint for worker in deployment.status.workers if worker.state == "ready"}
        coming = {slot.fingerprint for slot in gone if slot.child.is_wanted}
        for slot in gone:
            if slot.is_ready and slot.child.is_wanted and slot.fingerprint not in stranded:
                slot.child.want(False)
            elif slot.fingerprint in stranded - served - coming and not slot.is_loaded:
                logger.warning("An old worker for %s starts again, to finish its replies.", deployment.name)
                slot.child.want(True)
                coming.add(slot.fingerprint)

    # Stopping.

    async def _stop_if_idle(self, deployment: Deployment) -> None:
        if not deployment.having("demand"):
            return
        text = await self._link.call("GET", ModelKeys(deployment.name).keep_alive)
        if text and text != deployment.keep_alive_text:
            seconds = float(text.split()[0])
            deployment.keep_alive = math.inf if seconds < 0 else max(seconds, _SHORTEST_KEEP_ALIVE)
            deployment.keep_alive_text, deployment.used_at = text, time.monotonic()
        if not deployment.is_busy and deployment.idle_seconds_left(self._settings.idle_timeout) < 0:
            logger.info("%s has been idle for %.0f s, so it is stopped.", deployment.name, deployment.idle_seconds)
            deployment.stop_on_demand()

    async def _give_up_replica(self, deployment: Deployment) -> None:
        key = ModelKeys(deployment.name).starting
        if not await take_lease(self._link, key, self.id):
            return
        await self._read_peers()
        if slot := deployment.spare_replica():
            if deployment.status.count("ready") > 1 or not slot.is_ready:
                logger.info("%s has more replicas than it needs, so one stops.", deployment.name)
                for one in filter(None, (slot.replaces, slot)):
                    one.stop()
            else:  # The last stays until it is idle.
                slot.role = "demand"
            await self._post()
        await self._link.call("DEL", key)

    # Failing.

    async def _on_failure(self, deployment: Deployment, slot: Slot) -> None:
        """If it did not fit, it is tried with less beside it."""
        status = await survey_model(self._link, deployment.name)
        failed = [one for one in (status.workers if status else ()) if one.state == "failed" and one.node == self.id]
        is_beside_old = bool(slot.replaces and slot.replaces.is_loaded)
        will_retry = slot.child.failed_with == EXIT_NO_ROOM and (is_beside_old or slot.num_beside > 0)
        slot.child.failed_with, slot.fingerprint, was_wanted = None, "", slot.is_wanted
        deployment.abandon(slot)
        if will_retry and is_beside_old:
            deployment.cannot_overlap = True
        elif will_retry and not deployment.wanted:
            deployment.too_many = slot.num_beside
        elif was_wanted:
            deployment.too_many = math.inf
            own = next((one.error for one in failed if one.pid == slot.child.last_pid), None)
            deployment.fail(own or "Its worker could not start, or kept dying; its node's log has the cause.")
        for worker in failed:  # While it is on show, gateways refuse the requests that would start it again.
            shown_ms = 1 if will_retry else _FAILURE_SHOWN_MS
            await self._link.call("PEXPIRE", ModelKeys(deployment.name).worker(worker.id), shown_ms, "LT")

    def _fail(self, deployment: Deployment, error: str) -> None:
        logger.error("%s cannot start here. %s", deployment.name, error)
        deployment.fail(error)

    async def _tell_of_failure(self, deployment: Deployment) -> None:
        """Once no node can serve it, users no longer see it listed, and its requests are told why."""
        failure, peers = deployment.failure, deployment.peers
        if not failure or deployment.is_served or deployment.fetch or not all(peer.error for peer in peers):
            return
        if not failure.is_on_card:
            queue = JobQueue(self._link, deployment.name)
            await self._link.call("HDEL", queue.keys.card, "context_length", "vocab_size", "task")
            await queue.write_card({"failed": "1"})
            failure.is_on_card = True
        if deployment.status.waiting and not deployment.may_answer_demand:
            message = f"{deployment.name} failed to load. {failure.error}"
            await fail_waiting(self._link, deployment.name, Code.NO_WORKER, message)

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


_WHY: dict[Role, str] = {"replica": "needs a replica here", "demand": "has requests waiting"}
