"""`/openapi.json`, and the page at `/docs` with its files."""

import asyncio
from contextlib import suppress
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Request
from starlette.responses import Response

from api.batches.files import Files
from api.gateway import Gateway
from api.http.access import api_key_of
from api.http.errors import json_response
from api.http.static import HEADERS, StaticFolder
from api.reference.document import DocumentedApp
from api.reference.examples import BATCH_FILE, Served, with_examples
from shared.api_keys import ApiKey
from shared.chunks import encode
from shared.errors import RedisCallError
from shared.queue.fleet import survey_models

# The reference must open while Redis is away, if with poorer examples.
_WAIT_FOR_REDIS = 2
_FILES_SEARCHED = 20


def reference_routes(app: DocumentedApp, gateway: Gateway) -> APIRouter:
    router, building = APIRouter(include_in_schema=False), asyncio.Lock()
    parts = StaticFolder(files("api.reference") / "viewer")

    @cache
    def for_anyone() -> bytes:
        return encode(with_examples(app.openapi(), Served()))

    async def build() -> bytes:
        async with building:  # The first time is slow, and replies must go on meanwhile.
            return await asyncio.to_thread(for_anyone)

    @router.get("/openapi.json")
    @router.head("/openapi.json")
    async def document(request: Request) -> Response:
        await build()
        served = await _served_to(api_key_of(request), gateway)
        return json_response(with_examples(app.openapi(), served), headers={"cache-control": "no-store"})

    @router.get("/docs/{name}")
    async def part(name: str) -> Response:
        """These need no key, so the document here names no model."""
        if name == "openapi.json":
            return Response(await build(), 200, HEADERS, "application/json")
        return parts.response(name)

    @router.get("/docs")
    @router.head("/docs")
    async def page() -> Response:
        return parts.response("index.html")

    return router


async def _served_to(api_key: ApiKey, gateway: Gateway) -> Served:
    registry, ready, batch_file = gateway.registry, set[str](), None
    with suppress(RedisCallError, TimeoutError):
        async with asyncio.timeout(_WAIT_FOR_REDIS):
            await registry.refresh()
            ready = {model.id for model in await survey_models(gateway.link) if model.count("ready")}
            batch_file = await _example_file(Files(gateway.link), api_key.id)
    cards = registry.cards_for(api_key)
    # A model with a worker answers at once. Among those, its own name goes before an alias or an adapter.
    names = sorted(cards, key=lambda name: (cards[name].get("base", name) not in ready, "base" in cards[name]))
    return Served({name: registry.card_of(name) for name in names}, batch_file)


async def _example_file(stored: Files, owner: str) -> str | None:
    for file_id in reversed((await stored.index.ids(owner))[-_FILES_SEARCHED:]):
        if (file := await stored.find(owner, file_id)) and file.filename == BATCH_FILE:
            return file.id
    return None
