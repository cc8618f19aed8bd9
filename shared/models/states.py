"""How far the fleet has got with each model: what an admin sees, and what a command waits for."""

import asyncio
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
_LOOK_EVERY = 0.2


class ModelState(BaseModel):
    name: str
    source: str | None = Field(None, description="None for a model that has workers, and no definition.")
    aliases: list[str] = []
    replicas: int = 0
    system_prompt: str = ""
    defaults: dict[str, Any] = {}
    worker: dict[str, Any] = {}
    file: str | None = Field(None, description="The model file that defines it.")
    revision: str | None = Field(None, description="It changes whenever the workers have to be replaced.")
    changed_at: float | None = None
    changed_by: str | None = None
    state: State
    ready_workers: int
    is_settled: bool = Field(description="The fleet has done all that it can about the last change.")
    progress: str | None = None
    completed: int = Field(0, description="Bytes that have been downloaded.")
    total: int = 0
    error: str | None = None


async def list_states(link: Link) -> list[ModelState]:
    definitions, fleet = await Definitions(link).read(), await survey(link)
    statuses = {model.id: model for model in fleet.models}
    served = [name for name in statuses if name in definitions or not await _is_removed(link, name)]
    return [
        _state_of(name, definitions.get(name), statuses.get(name), fleet.nodes)
        for name in sorted({*definitions, *served})
    ]


async def read_state(link: Link, name: str, definitions: Definitions | None = None) -> ModelState:
    definition = (await (definitions or Definitions(link)).read()).get(name)
    status = await survey_model(link, name) if MODEL_NAME.fullmatch(name) else None
    if not definition and (not status or await _is_removed(link, name)):
        raise not_found(name)
    return _state_of(name, definition, status, await nodes(link).read())


async def follow(link: Link, name: str) -> AsyncIterator[ModelState]:
    """Each state that the model goes through, until it has settled."""
    definitions, last = Definitions(link), None
    while not (last and last.is_settled):
        await asyncio.sleep(_LOOK_EVERY if last else 0)
        if (state := await read_state(link, name, definitions)) != last:
            yield (last := state)


async def _is_removed(link: Link, name: str) -> bool:
    return "removed" in await JobQueue(link, name).read_card()


def _state_of(name: str, definition: Definition | None, status: ModelStatus | None, up: list[NodeStatus]) -> ModelState:
    workers = status.workers if status else []
    ready = sum(worker.state == "ready" for worker in workers)
    if not definition:
        return ModelState(name=name, ready_workers=ready, **_progress(None, workers, []) | {"is_settled": True})
    spec, unheard = definition.spec, NodeModel(changed_at=0)
    views = [node.models.get(name, unheard) for node in up]
    views = [view if view.changed_at == definition.changed_at else unheard for view in views]
    return ModelState(
        **spec.model_dump(include={"name", "source", "aliases", "replicas", "system_prompt"}),
        defaults=spec.defaults.model_dump(exclude_defaults=True),
        worker={key: "(hidden)" if key == "engine_api_key" else value for key, value in spec.worker.items()},
        file=definition.file or None,
        revision=definition.revision,
        changed_at=definition.changed_at,
        changed_by=definition.changed_by,
        ready_workers=ready,
        **_progress(definition, workers, views),
    )


def _progress(definition: Definition | None, workers: list[WorkerStatus], views: list[NodeModel]) -> dict[str, Any]:
    """`views` has what each node says of this definition."""
    revision, replicas = (definition.revision, definition.spec.replicas) if definition else (None, 0)
    current = [worker for worker in workers if worker.revision in (None, revision)]
    is_changing = any(worker.state == "ready" and worker not in current for worker in workers)
    ready = sum(worker.state == "ready" for worker in current)
    loading = next((worker for worker in current if worker.state == "loading"), None)
    fetching = max((view for view in views if view.progress), key=lambda view: view.completed, default=None)
    # A node that has yet to try may do better, and a node's own worker may only have lacked room for the moment.
    errors = [view.error for view in views if view.error and not view.progress]
    has_all_failed = len(errors) == len(views) or is_changing
    errors += [worker.error for worker in current if worker.error and not worker.node]
    is_short = is_changing or ready < max(replicas, 1)

    def state(name: State, *, is_settled: bool, **more: Any) -> dict[str, Any]:
        return {"state": name, "is_settled": is_settled, "error": errors[-1] if errors else None, **more}

    if is_short and loading:
        return state("changing" if is_changing else "loading", is_settled=False, progress=loading.progress)
    if is_short and fetching and (is_changing or replicas or not any(view.has_files for view in views)):
        return state("downloading", is_settled=False, **fetching.model_dump(include={"progress", "completed", "total"}))
    if is_short and errors and has_all_failed:
        return state("failed", is_settled=True)
    if is_changing:
        return state("changing", is_settled=False)
    if is_short and views and all(view.lacks_room or view.error for view in views):
        return state("waiting_for_room", is_settled=True)
    has_files = bool(ready) or any(view.has_files for view in views) or all(view.changed_at for view in views)
    return state("ready" if ready else "stopped", is_settled=has_files and (ready >= replicas or not views))
