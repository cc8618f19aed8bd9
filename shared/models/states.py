"""How far the fleet has got with each model: what an admin sees, and what a command waits for."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from shared.models.changes import not_found
from shared.models.definitions import Definition, Definitions
from shared.queue.fleet import ModelStatus, WorkerStatus, survey, survey_model
from shared.queue.job_queue import JobQueue
from shared.queue.nodes import NodeModel, NodeStatus, nodes
from shared.redis.link import Link
from shared.redis.names import MODEL_NAME

State = Literal["downloading", "loading", "ready", "changing", "waiting_for_room", "stopped", "failed"]
# In place of a secret.
HIDDEN = "(hidden)"
_LOOK_EVERY = 0.2


class ModelState(BaseModel):
    name: str = Field(description="What requests call it.")
    source: str | None = Field(None, description="None for a model that has workers, and no definition.")
    aliases: list[str] = Field([], description="Its other names.")
    replicas: int = Field(0, description="Workers that stay loaded while it is idle.")
    system_prompt: str = Field("", description="For chats that bring none.")
    defaults: dict[str, Any] = Field({}, description="Sampling values for requests that give none.")
    worker: dict[str, Any] = Field({}, description="Settings of its workers.")
    file: str | None = Field(None, description="The model file that defines it.")
    revision: str | None = Field(None, description="It changes whenever the workers have to be replaced.")
    changed_at: float | None = Field(None, description="When its definition last changed, in Unix time.")
    changed_by: str | None = Field(None, description="Who changed it.")
    state: State = Field(description="A stopped model starts when it is asked for.")
    ready_workers: int = Field(description="Workers that can take its jobs now.")
    is_settled: bool = Field(description="The fleet has done all that it can about the last change.")
    progress: str | None = Field(None, description="What is being done, while it downloads or loads.")
    completed: int = Field(0, description="Bytes that have been downloaded.")
    total: int = Field(0, description="Bytes to download in all.")
    error: str | None = Field(None, description="Why its last start failed.")


async def list_states(link: Link) -> list[ModelState]:
    definitions, fleet = await Definitions(link).read(), await survey(link)
    statuses = {model.id: model for model in fleet.models}
    served = [name for name in statuses if name in definitions or not await JobQueue(link, name).is_removed()]
    return [
        _state_of(name, definitions.get(name), statuses.get(name), fleet.nodes)
        for name in sorted({*definitions, *served})
    ]


async def read_state(link: Link, name: str, definitions: Definitions | None = None) -> ModelState:
    definition = (await (definitions or Definitions(link)).read()).get(name)
    status = await survey_model(link, name) if MODEL_NAME.fullmatch(name) else None
    if not definition and (not status or await JobQueue(link, name).is_removed()):
        raise not_found(name)
    return _state_of(name, definition, status, await nodes(link).read())


async def follow(link: Link, name: str) -> AsyncIterator[ModelState]:
    """Each state that the model goes through, until it has settled."""
    definitions, last = Definitions(link), None
    while not (last and last.is_settled):
        await asyncio.sleep(_LOOK_EVERY if last else 0)
        if (state := await read_state(link, name, definitions)) != last:
            yield (last := state)


def _state_of(name: str, definition: Definition | None, status: ModelStatus | None, up: list[NodeStatus]) -> ModelState:
    workers = status.workers if status else []
    ready = sum(worker.state == "ready" for worker in workers)
    if not definition:
        return _by_hand(name, workers, ready)
    spec, unheard = definition.spec, NodeModel(changed_at=0)
    views = [node.models.get(name, unheard) for node in up]
    views = [view if view.changed_at == definition.changed_at else unheard for view in views]
    return ModelState(
        **spec.model_dump(include={"name", "source", "aliases", "replicas", "system_prompt"}),
        defaults=spec.defaults.model_dump(exclude_defaults=True),
        worker={key: HIDDEN if key == "engine_api_key" else value for key, value in spec.worker.items()},
        file=definition.file or None,
        revision=definition.revision,
        changed_at=definition.changed_at,
        changed_by=definition.changed_by,
        ready_workers=ready,
        **_progress(definition, workers, views),
    )


def _by_hand(name: str, workers: list[WorkerStatus], ready: int) -> ModelState:
    order: tuple[Literal["ready", "loading", "failed"], ...] = ("ready", "loading", "failed")
    for state in order:
        if worker := next((one for one in workers if one.state == state), None):
            details: dict[str, Any] = worker.model_dump(include={"progress", "error"})
            return ModelState(name=name, state=state, ready_workers=ready, is_settled=True, **details)
    return ModelState(name=name, state="stopped", ready_workers=0, is_settled=True)


def _progress(definition: Definition, workers: list[WorkerStatus], views: list[NodeModel]) -> dict[str, Any]:
    """`views` has what each node says of this definition."""
    replicas, states = definition.spec.replicas, Counter[str]()
    for worker in workers:
        if worker.state == "ready":
            # One with no revision was started by hand, as another model under the same name.
            states[{definition.revision: "current", None: "other"}.get(worker.revision, "old")] += 1
    loading = [one for one in workers if one.state == "loading" and one.revision == definition.revision]
    fetching = max((view for view in views if view.progress), key=lambda view: view.completed, default=None)
    node_errors = [view.error for view in views if view.error and not view.progress]
    # A node's own worker may only have lacked room for the moment, so its node speaks for it.
    errors = node_errors + [
        one.error for one in workers if one.error and one.revision == definition.revision and not one.node
    ]
    has_enough = states["current"] + states["other"] >= replicas
    is_on_disk = bool(states["current"]) or any(view.has_files for view in views)
    has_work_left = bool(states["old"]) or not has_enough

    def state(name: State, *, is_settled: bool, **more: Any) -> dict[str, Any]:
        size = max((view.total for view in views if view.has_files), default=0)
        error = errors[-1] if errors else None
        return {"state": name, "is_settled": is_settled, "error": error, "completed": size, "total": size, **more}

    if states["current"] and not has_work_left:
        return state("ready", is_settled=True)
    if loading:
        return state("changing" if states["old"] else "loading", is_settled=False, progress=loading[0].progress)
    if fetching and (has_work_left or not is_on_disk):
        return state("downloading", is_settled=False, **fetching.model_dump(include={"progress", "completed", "total"}))
    # A node that has yet to try may do better, but it cannot replace another node's old worker.
    if errors and (len(node_errors) == len(views) or states["old"]):
        return state("failed", is_settled=True)
    if states["old"]:
        return state("changing", is_settled=False)
    if views and not any(view.is_able for view in views):
        return state("waiting_for_room", is_settled=True)
    is_heard = is_on_disk or all(view.changed_at for view in views)
    return state("ready" if states.total() else "stopped", is_settled=not views or (is_heard and has_enough))
