"""Turns a model's definition into a worker process of the right size for this node."""

import asyncio
import signal
from typing import Any

from cli.assignment import Assignment
from cli.models import OF_ONE_MODEL
from cli.node.deployment import Deployment, Role, Slot
from cli.node.given import GivenModels
from cli.node.room import Room
from cli.supervisor import Child
from shared.errors import Code, FatalError
from shared.models.definitions import MODEL_SETTINGS

_FETCHES_AT_ONCE = 3


class Launcher:
    def __init__(self, node_id: str, room: Room, given: GivenModels, folder_id: str | None) -> None:
        self._node_id, self._room, self._given, self._folder_id = node_id, room, given, folder_id
        self._fetches = asyncio.Semaphore(_FETCHES_AT_ONCE)

    def need_of(self, deployment: Deployment) -> int | None:
        """The memory that a worker needs. None until the model's files are here, which this sets going."""
        if not (assignment := self._assign(deployment)):
            return None
        deployment.start_fetching(assignment, self._fetches)
        if deployment.weight_bytes is None:
            return None
        return self._room.memory.need(deployment.weight_bytes, assignment.settings)

    def start(
        self,
        deployment: Deployment,
        role: Role,
        old: Slot | None = None,
        *,
        waits: bool = False,
        is_vital: bool = False,
    ) -> None:
        """With `waits`, it starts only once `old` has ended. If a vital one cannot run, the node ends."""
        if not (plain := self._assign(deployment)) or not deployment.definition:
            return
        need = self._room.memory.need(deployment.weight_bytes or 0, plain.settings)
        size = self._room.size(need, freed=old.grant if old and waits else 0)
        # The hints depend on the need, which depends on the settings without them.
        assignment = self._assign(deployment, size.hints) or plain
        child = Child(
            f"worker for {deployment.name}",
            assignment.command,
            stdin=assignment.model_dump_json().encode(),
            stop_timeout=assignment.settings.drain_timeout + 5,
            newest_dead_letter=lambda: deployment.status.totals.get(f"ended:{Code.JOB_KILLED_WORKERS}"),
            is_optional=not is_vital,
            is_wanted=not waits,
        )
        if self._given.is_up:  # Its gateway stops first and ends the replies, so a worker need not wait for them.
            child.stop_signal, child.stop_timeout = signal.SIGINT, 5
        num_beside = len(self._room.others_on_demand(deployment))
        revision = deployment.definition.revision
        deployment.slots.append(Slot(child, assignment, revision, role, need, size.grant, old, num_beside))

    def _assign(self, deployment: Deployment, hints: dict[str, Any] | None = None) -> Assignment | None:
        definition, given = deployment.definition, self._given.by_name.get(deployment.name)
        assert definition
        flags = given.flags if given else self._given.flags
        # The flags that `baton up` was given about its own models say nothing of those that others add.
        if self._given.is_up and not given and definition.folder != self._folder_id:
            flags = {name: value for name, value in flags.items() if name not in {*MODEL_SETTINGS, *OF_ONE_MODEL}}
        try:
            assignment = Assignment.following(definition, flags, hints)
        except (FatalError, ValueError) as error:  # A newer version may have written it.
            deployment.fail(str(error))
            return None
        assignment.node = self._node_id
        if given and given.own:
            assignment.revision = ""
        return assignment
