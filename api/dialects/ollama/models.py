"""Ollama's routes that list and show models, and `/api/version`."""

import math

from fastapi import APIRouter, Request
from typing_extensions import TypedDict

from api.dialects.base import Schema, refusal
from api.dialects.ollama.common import OllamaError, not_found
from api.dialects.ollama.descriptions import Description, OllamaModel, OllamaRunningModel, OllamaShownModel
from api.dialects.ollama.management import management_routes
from api.gateway import Gateway
from api.http.access import api_key_of
from api.http.body import read_json, share_of, validate
from api.reference.declare import takes
from shared.models.tags import with_tag
from shared.queue.fleet import survey

# The release of Ollama whose API this follows. Clients choose features by it, so it cannot be Baton's own.
_VERSION = "0.33.0"
_NOT_OLLAMAS = ("transcribe", "speak", "draw")


class OllamaVersion(TypedDict):
    version: str
    """An Ollama version, and not Baton's own."""


class OllamaModels(TypedDict):
    models: list[OllamaModel]
    """Those for speech and pictures are left out."""


class OllamaRunningModels(TypedDict):
    models: list[OllamaRunningModel]
    """Those for speech and pictures are left out."""


class ShowRequest(Schema):
    model: str = ""
    """One of the names in `/api/tags`."""
    name: str = ""
    """The older name for `model`."""


def routes(gateway: Gateway) -> APIRouter:
    errors: dict[int | str, dict[str, type]] = {"4XX": {"model": OllamaError}, 503: {"model": OllamaError}}
    router, registry = APIRouter(prefix="/api", tags=["Ollama"], responses=errors), gateway.registry

    async def names_for(request: Request) -> list[str]:
        await registry.refresh()
        # Ollama's clients would offer any model that is listed for a chat.
        names = registry.cards_for(api_key_of(request))
        return [name for name in names if registry.card_of(name).get("task") not in _NOT_OLLAMAS]

    def describe(name: str) -> Description:
        # If both are served, the tagged name is the other model's.
        return Description(name if with_tag(name) in registry.cards else with_tag(name), registry.card_of(name))

    @router.get("/version")
    @router.head("/version", include_in_schema=False)
    async def ollama_version() -> OllamaVersion:
        """Read the version. It is the release of Ollama whose API these routes follow."""
        return {"version": _VERSION}

    @router.get("/tags")
    @router.head("/tags", include_in_schema=False)
    async def ollama_tags(request: Request) -> OllamaModels:
        """List models. These are the ones that this key may use, whether or not a worker is running now."""
        return {"models": [describe(name).listed() for name in await names_for(request)]}

    @router.get("/ps")
    async def ollama_ps(request: Request) -> OllamaRunningModels:
        """List loaded models. These are the ones that a worker is ready to run."""
        fleet, running = await survey(gateway.link), []
        workers = {model.id: model.workers for model in fleet.models}
        for name in await names_for(request):
            card = registry.cards[name]
            base = card.get("base", name)
            ready = [one for one in workers.get(base, []) if one.state == "ready"]
            if able := [one for one in ready if not card.get("adapter") or name in (one.adapters or "").split()]:
                stops = {node.id: node.models[base].stops_at for node in fleet.nodes if base in node.models}
                running.append(describe(name).running(able, max(stops.get(one.node or "") or math.inf for one in able)))
        return {"models": running}

    @router.post("/show")
    @takes(ShowRequest)
    async def ollama_show(request: Request) -> OllamaShownModel:
        """Show a model. The reply has its capabilities, sizes and defaults."""
        given = await read_json(request, gateway.settings.max_body_bytes, ShowRequest)
        asked = await share_of(request).run(validate, ShowRequest, given)
        if not (model := asked.model or asked.name):
            raise refusal("model", "Field required")
        await registry.refresh()
        name = await registry.find(model, api_key_of(request))
        if name is None or name not in registry.cards_for(api_key_of(request)):
            raise not_found(model)
        return describe(name).shown()

    router.include_router(management_routes(gateway))
    return router
