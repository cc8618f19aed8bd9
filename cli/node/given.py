"""The models on the command line of `baton up`. Each becomes a definition, so that other machines can serve it too."""

import os
import socket
from dataclasses import dataclass
from typing import Any

import psutil

from cli.assignment import Assignment
from cli.models import Served
from shared import audit
from shared.errors import FatalError, RequestError
from shared.models.changes import Changes
from shared.models.definitions import MODEL_SETTINGS, Definition, Definitions
from shared.models.spec import absolute
from shared.queue.job_queue import JobQueue
from shared.queue.nodes import folders, nodes


@dataclass
class Given:
    # The settings that stay on top of the definition.
    flags: dict[str, Any]
    # What it is served as, if Redis defines another model under its name.
    own: Definition | None = None
    # Its definition is one that a command or a route wrote.
    is_stored: bool = False


class GivenModels:
    def __init__(
        self,
        definitions: Definitions,
        node_id: str,
        folder_id: str | None,
        models: list[Served] | None,
        flags: dict[str, Any],
    ) -> None:
        """`models` is None for a node on its own."""
        self._definitions, self._link = definitions, definitions.link
        self._node_id, self._folder_id = node_id, folder_id
        self._changes = Changes(self._link, f"`baton up` of {audit.operator()}", is_quiet=True)
        self._models, self.flags, self.is_up = models or [], flags, models is not None
        self._stale: set[str] = set()
        self.by_name: dict[str, Given] = {}

    async def withdraw_left_over(self, *, owns_redis: bool) -> None:
        """What an earlier `baton up` on this machine defined, and this one does not."""
        self._stale = await self._left_over(owns_redis) if self.is_up else set()
        for name in self._stale - {model.name for model in self._models}:
            await self._changes.withdraw(name)

    async def define(self) -> None:
        for model in self._models:
            stored = (await self._definitions.read()).items()
            known = {name: one for name, one in stored if name not in self._stale or one.folder == self._folder_id}
            if followed := model.definition_in(known):
                self.by_name[followed.name] = Given(self.flags, is_stored=not (followed.folder or followed.node))
            elif model.name in known:
                self.by_name[model.name] = Given(self._of_machine, self._definition_of(model))
            else:
                await self._write(model)

    async def keep_defined(self) -> None:
        """A model that has been removed stays so. A definition that is only gone was another `baton up`'s."""
        for model in self._models:
            if model.name in self.by_name and model.name not in self._definitions.known:
                if await JobQueue(self._link, model.name).is_removed():
                    del self.by_name[model.name]
                elif model.name not in await self._definitions.read():
                    await self._write(model)
                    await self._definitions.read()

    async def withdraw(self, name: str) -> None:
        definition = (await self._definitions.read()).get(name)
        if definition and definition.node == self._node_id:
            await self._changes.withdraw(name)

    @property
    def _of_machine(self) -> dict[str, Any]:
        return {name: value for name, value in self.flags.items() if name not in MODEL_SETTINGS}

    def _definition_of(self, model: Served) -> Definition:
        assignment = Assignment.of(model.spec, self.flags)
        names = (model.spec.worker.keys() | self.flags.keys()) & MODEL_SETTINGS
        worker = model.spec.worker | {name: assignment.values[name] for name in names}
        if "lora" in worker:
            worker["lora"] = [f"{name}={absolute(path)}" for name, path in assignment.settings.adapters.items()]
        return Definition.of(model.portable.model_copy(update={"worker": worker}), node=self._node_id)

    async def _write(self, model: Served) -> None:
        definition = self._definition_of(model)
        try:
            await self._changes.put(model.name, lambda _: definition)
        except RequestError as error:
            raise FatalError(str(error)) from None
        self.by_name[model.name] = Given(self._of_machine)

    async def _left_over(self, owns_redis: bool) -> set[str]:
        """A machine's name can change, as a container's does. So with its own Redis, `baton up` does not go by that;
        another machine that is still there writes its definitions again."""
        # A process that was killed a moment ago still has its notice.
        others = [] if owns_redis else [node for node in await nodes(self._link).read() if node.pid != os.getpid()]
        alive = {node.id for node in others if psutil.pid_exists(node.pid)}
        alive |= {folder.id for folder in await folders(self._link).read()} | {self._folder_id or ""}
        return {
            name
            for name, one in (await self._definitions.read()).items()
            if (writer := one.node or one.folder) and writer not in alive
            if owns_redis or writer.startswith(f"{socket.gethostname()}:")
        }
