"""A running worker and its model's definition: it says where it differs, and takes its turn to reload."""

import logging
import os
import socket

from cli.assignment import Assignment
from cli.leases import take_lease
from shared.errors import FatalError
from shared.models.definitions import Definition, Definitions
from shared.queue.fleet import survey_model
from shared.queue.job_queue import Room
from worker.main import Worker
from worker.queue.heartbeat import FAILURE_SHOWN_FOR, new_worker_id

logger = logging.getLogger(__name__)

# Enough for the next process to show itself as loading.
_RESTART_SECONDS = 10


class Follower:
    def __init__(self, worker: Worker, assignment: Assignment) -> None:
        self._link, self._heartbeat, self._own = worker.link, worker.heartbeat, assignment
        self._definitions = Definitions(worker.link)
        self._said = ""
        # What this process is to become once it has finished its replies.
        self.successor: Assignment | None = None
        self._heartbeat.describe(node=assignment.node, revision=assignment.revision)

    async def look(self) -> None:
        if self.successor:
            await self._announce(self.successor)
        elif definition := (await self._definitions.read()).get(self._own.spec.name):
            if not self._own.revision or self._own.revision == definition.revision:
                self._compare(definition)
            elif not self._own.node:  # A node replaces its own.
                await self._reload(definition)

    def _compare(self, definition: Definition) -> None:
        differences = self._own.differences_from(definition)
        if not (differences or self._own.revision or self._own.node):  # It is the same model, so it follows from now.
            self._own.revision = definition.revision
        self._heartbeat.describe(differences=differences, revision=self._own.revision)
        if differences and differences != self._said:
            logger.warning("This worker differs from the definition of %s: %s.", definition.name, differences)
        self._said = differences

    async def _reload(self, definition: Definition) -> None:
        """One worker at a time, and none after one that could not load the new definition."""
        status = await survey_model(self._link, definition.name)
        is_blocked = not status or any(
            worker.state in ("loading", "draining") or (worker.error and worker.revision == definition.revision)
            for worker in status.workers
        )
        if is_blocked or self._heartbeat.state != "ready":
            return
        try:
            successor = Assignment.following(definition, self._own.flags)
        except FatalError as error:
            await self._show(new_worker_id(), FAILURE_SHOWN_FOR, definition.revision, state="failed", error=str(error))
            logger.error("The new definition of %s cannot be used here: %s", definition.name, error)
            return
        if await take_lease(self._link, self._heartbeat.queue.keys.starting, self._heartbeat.id):
            logger.info("%s has been changed, so this worker finishes its replies and reloads.", definition.name)
            successor.fallback = self._own.model_copy(update={"fallback": None, "worker_id": None})
            successor.worker_id, self.successor = new_worker_id(), successor
            self._heartbeat.finish()
            await self._announce(successor)

    async def _announce(self, successor: Assignment) -> None:
        """So that the fleet sees no gap between this process and the next."""
        assert successor.worker_id
        progress = "waiting for the old worker's replies"
        await self._show(successor.worker_id, _RESTART_SECONDS, successor.revision, state="loading", progress=progress)

    async def _show(self, worker_id: str, seconds: float, revision: str, **status: str) -> None:
        """A worker that has no process of its own."""
        fields: dict[str, str | int] = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "revision": revision,
            **status,
        }
        await self._heartbeat.queue.heartbeat(worker_id, seconds, fields, {}, Room())
