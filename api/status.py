"""The routes that say what is served and whether it works."""

from typing import Literal

from fastapi import APIRouter
from typing_extensions import TypedDict

from api.catalog import Card
from api.errors import ErrorBody
from api.relay import Relay
from shared.errors import Code, RequestError
from shared.fleet import Fleet, survey


class Health(TypedDict):
    status: Literal["ok"]


class ModelInfo(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelInfo]


def status_routes(relay: Relay) -> APIRouter:
    router = APIRouter(tags=["Status"], responses={"4XX": {"model": ErrorBody}, 503: {"model": ErrorBody}})

    @router.get("/health")
    @router.get("/healthz", include_in_schema=False)
    async def health() -> Health:
        """The gateway's process is up."""
        return {"status": "ok"}

    @router.get("/ready")
    @router.get("/readyz", include_in_schema=False)
    async def ready() -> Health:
        """Redis answers, and some model has a ready worker."""
        if not any(model.count("ready") for model in (await survey(relay.link)).models):
            raise RequestError(Code.NO_WORKER, "No worker is ready.")
        return {"status": "ok"}

    @router.get("/v1/fleet")
    async def fleet() -> Fleet:
        """Each model's queue and workers."""
        return await survey(relay.link)

    @router.get("/v1/models")
    @router.get("/models", include_in_schema=False)
    async def list_models() -> ModelList:
        """The models that requests are queued for, whether or not a worker is running now."""
        await relay.catalog.refresh()
        return {"object": "list", "data": [_describe(name, card) for name, card in relay.catalog.cards.items()]}

    @router.get("/v1/models/{model:path}")
    async def read_model(model: str) -> ModelInfo:
        await relay.catalog.refresh()
        if model not in relay.catalog.cards:
            raise relay.catalog.not_found(model)
        return _describe(model, relay.catalog.cards[model])

    return router


def _describe(name: str, card: Card) -> ModelInfo:
    return {
        "id": name,
        "object": "model",
        "created": int(card.get("created", 0)),
        "owned_by": "baton",
        "max_model_len": int(card["context_length"]) if "context_length" in card else None,
    }
