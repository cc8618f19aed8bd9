"""The routes that say what is served and whether it works."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Request
from typing_extensions import TypedDict

from api.gateway import Gateway
from api.http.access import api_key_of, may_use
from api.http.admin import name_of_caller
from api.http.errors import ErrorBody
from api.http.visibility import fleet_by_own_names, fleet_for
from shared import audit
from shared.errors import Code, RequestError
from shared.queue.fleet import Fleet, model_names, survey
from shared.queue.job_queue import Card, JobQueue
from shared.redis.names import ModelKeys

_ERRORS: dict[int | str, dict[str, type]] = {"4XX": {"model": ErrorBody}, 503: {"model": ErrorBody}}


class Health(TypedDict):
    status: Literal["ok"]
    """Anything else is an error."""


class ModelInfo(TypedDict):
    id: str
    """What a request's `model` takes."""
    object: Literal["model"]
    created: int
    """When it became known, in Unix time."""
    owned_by: str
    """Always `baton`."""
    max_model_len: int | None
    """The most tokens that its context holds."""
    task: str | None
    """What it does, such as `generate`, `embed` or `speak`. It is null until a worker has loaded it."""
    vision: bool | None
    """It takes pictures. It is null until a worker has loaded it."""
    parent: str | None
    """For an alias or an adapter, the model whose workers serve it, if this key may use that one."""
    # As Anthropic's clients read it.
    type: Literal["model"]
    display_name: str
    """The same as `id`."""
    created_at: str
    """The same as `created`, as a date and time."""
    lifecycle: Literal["active"]
    """Always `active`."""


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelInfo]
    """The models, with their aliases and adapters."""


class DeadJob(TypedDict):
    id: str
    """The job's id."""
    model: str
    """The model that it was for."""
    time: int
    """When it was given up on, in Unix time."""
    worker: str
    """The last worker that held it."""
    cause: str
    """Why it was given up on."""


def status_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["Status"], responses=_ERRORS)

    @router.get("/health")
    @router.get("/healthz", include_in_schema=False)
    async def health() -> Health:
        """Check that the gateway is up. This needs no API key."""
        return {"status": "ok"}

    @router.get("/ready")
    @router.get("/readyz", include_in_schema=False)
    async def ready() -> Health:
        """Check that requests can be served. It is a 200 if Redis answers and some model has a ready worker, or a node
        that would start one. This needs no API key."""
        fleet = await survey(gateway.link)
        can_wake = any(not (one.error or one.kept) for node in fleet.nodes for one in node.models.values())
        if not (can_wake or any(model.count("ready") for model in fleet.models)):
            raise RequestError(Code.NO_WORKER, "No worker is ready.")
        return {"status": "ok"}

    @router.get("/v1/fleet")
    async def fleet(request: Request) -> Fleet:
        """Read the fleet's state. It has each model's queue and workers. Only an admin is told of the machines."""
        api_key = api_key_of(request)
        return await fleet_by_own_names(api_key, gateway.link, gateway.registry.cards_for(api_key))

    @router.get("/v1/fleet/dead")
    async def dead_jobs(request: Request) -> list[DeadJob]:
        """List the jobs that were given up on. These are the last 20 of each model, newest first."""
        jobs = [
            DeadJob(
                id=fields[b"job"].decode(),
                model=model,
                time=int(entry.partition(b"-")[0]) // 1000,
                worker=api_key_of(request).worker_id(fields[b"worker"].decode()),
                cause=fields[b"cause"].decode(),
            )
            for model in await model_names(gateway.link)
            if may_use(api_key_of(request), model, None)
            for entry, fields in await gateway.link.call("XREVRANGE", ModelKeys(model).dead, "+", "-", "COUNT", 20)
        ]
        return sorted(jobs, key=lambda job: -job["time"])

    @router.post("/v1/fleet/workers/{worker_id}/drain", status_code=202)
    async def drain_worker(
        worker_id: Annotated[str, Path(description="Its `id` in `/v1/fleet`.")], request: Request
    ) -> Health:
        """Drain a worker. It hands over its jobs and stops. With `--auth`, this needs an admin key."""
        if not api_key_of(request).is_admin:
            raise RequestError(Code.FORBIDDEN, "Draining a worker needs a key made with `baton keys add NAME --admin`.")
        for model in (await fleet_for(api_key_of(request), gateway.link)).models:
            if any(worker.id == worker_id and worker.state != "failed" for worker in model.workers):
                await JobQueue(gateway.link, model.id).drain(worker_id)
                await audit.record(gateway.link, name_of_caller(request), "worker.drain", worker_id)
                return {"status": "ok"}
        raise RequestError(Code.NOT_FOUND, f"There is no worker {worker_id[:100]!r}.")

    return router


def model_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["Models"], responses=_ERRORS)

    async def cards_for(request: Request) -> dict[str, Card]:
        await gateway.registry.refresh()
        return gateway.registry.cards_for(api_key_of(request))

    @router.get("/v1/models")
    @router.get("/v1/models/", include_in_schema=False)
    @router.get("/models", include_in_schema=False)
    async def list_models(request: Request) -> ModelList:
        """List models. These are the ones that this key may use, whether or not a worker is running now."""
        cards = await cards_for(request)
        return {"object": "list", "data": [_describe(name, cards) for name in cards]}

    @router.get("/v1/models/{model:path}")
    async def read_model(
        model: Annotated[str, Path(description="One of the names in `/v1/models`.")], request: Request
    ) -> ModelInfo:
        """Read a model. The reply is its entry in `/v1/models`."""
        cards = await cards_for(request)
        name = gateway.registry.name_of(model, api_key_of(request))
        return _describe(name, cards)

    return router


def _describe(name: str, cards: dict[str, Card]) -> ModelInfo:
    card = cards[name]
    return {
        "id": name,
        "object": "model",
        "created": int(card.get("created", 0)),
        "owned_by": "baton",
        "max_model_len": int(card.get("context_length", 0)) or None,
        "task": card.get("task"),
        "vision": card["vision"] == "1" if "vision" in card else None,
        "parent": card["base"] if card.get("base") in cards else None,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(int(card.get("created", 0)), UTC).isoformat(),
        "lifecycle": "active",
    }
