"""Ollama's `pull` and `delete`, which are admin routes."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from api.dialects.base import Schema, refusal
from api.dialects.ollama.common import error_of, not_found
from api.gateway import Gateway
from api.http.admin import require_admin
from api.http.body import FORM_BYTES, read_json, validate
from api.http.errors import failure_of, json_response
from api.http.sources import checked
from api.reference.declare import takes
from shared.api_keys import ANYONE
from shared.chunks import encode
from shared.errors import Code, RequestError
from shared.models.changes import Changes
from shared.models.spec import ModelSpec, as_hub_id
from shared.models.states import follow, read_state
from shared.queue.nodes import nodes
from shared.redis.names import MODEL_NAME

_NOT_SUPPORTED = {**dict.fromkeys(["/push", "/create", "/copy"], ("POST",)), "/blobs/{digest}": ("HEAD", "POST")}


class NamedModel(Schema):
    """A model to pull or delete."""

    model: str = ""
    """The model's name."""
    name: str = ""
    """The older name for `model`."""
    stream: bool = True
    """Report a pull's progress as lines of JSON. It has no effect on a deletion."""


def management_routes(gateway: Gateway) -> APIRouter:
    router, link, registry = APIRouter(), gateway.link, gateway.registry

    async def read(request: Request) -> tuple[Changes, NamedModel, str | None]:
        """With the served name that the request stands for, if any."""
        changes = Changes(link, await require_admin(request))
        asked = validate(NamedModel, await read_json(request, FORM_BYTES))
        if not (model := asked.model or asked.name):
            raise refusal("model", "Field required")
        await registry.refresh()
        return changes, asked.model_copy(update={"model": model}), await registry.find(model, ANYONE)

    @router.post("/pull")
    @takes(NamedModel)
    async def ollama_pull(request: Request) -> Response:
        """Add a model from the Hugging Face hub. Name it as `hf.co/OWNER/NAME` or `hf.co/OWNER/NAME:QUANTISATION`. It
        needs an admin, and a node to download it."""
        changes, asked, name = await read(request)
        if is_new := name is None:
            name = await add(changes, asked.model)
        else:
            name = registry.cards[name].get("base", name)
            state, definition = await read_state(link, name), registry.definitions.known.get(name)
            if definition and state.state == "failed":  # Writing it again has the nodes try again.
                await changes.put(name, lambda now: now or definition)
        lines = progress(name, changes if is_new else None)
        if asked.stream:
            return StreamingResponse(_as_lines(lines), media_type="application/x-ndjson")
        return json_response([line async for line in lines][-1])

    async def add(changes: Changes, model: str) -> str:
        name = (as_hub_id(model) or model).removesuffix(":latest")
        if "/" not in name or name.startswith(("library/", "registry.ollama.ai/")) or not MODEL_NAME.fullmatch(name):
            message = "Baton pulls from the Hugging Face hub, and not from Ollama's registry. Name a model there"
            raise refusal("model", f"{message}, such as hf.co/OWNER/NAME or hf.co/OWNER/NAME:Q4_K_M")
        definition = checked(ModelSpec(name=name, source=name), None, gateway.settings.model_sources)
        if not await nodes(link).read():
            raise RequestError(Code.NO_WORKER, "No node is running to download it; start `baton node` or `baton up`.")
        await changes.put(name, lambda now: now or definition)
        return name

    async def progress(name: str, undo: Changes | None) -> AsyncIterator[dict[str, object]]:
        # Clients draw a bar for each digest. All of a model's files are one here.
        digest = hashlib.sha256(name.encode()).hexdigest()
        layer, total = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"}, 0
        yield {"status": "pulling manifest"}
        async for state in follow(link, name):
            if state.state == "failed":
                if undo:
                    with suppress(RequestError):  # Another pull of it was first.
                        await undo.remove(name)
                raise RequestError(Code.MODEL_NOT_FOUND if undo else Code.NO_WORKER, state.error or "It failed.")
            if state.total:
                total = state.total
                yield layer | {"total": total, "completed": min(state.completed, total)}
        if total:
            yield layer | {"total": total, "completed": total}
        await registry.refresh()
        yield {"status": "success"}

    @router.delete("/delete")
    @takes(NamedModel)
    async def ollama_delete(request: Request) -> Response:
        """Remove a model. Its files stay in each node's cache. It needs an admin."""
        changes, asked, name = await read(request)
        if name is None:
            raise not_found(asked.model)
        await changes.remove(name)
        await registry.refresh()
        return Response()

    async def refuse(request: Request) -> None:
        message = f"Baton does not support {request.url.path[:100]}. To add a model, pull it or run `baton models add`."
        raise RequestError(Code.INVALID_REQUEST, message)

    for path, methods in _NOT_SUPPORTED.items():
        router.add_api_route(path, refuse, methods=list(methods), include_in_schema=False)
    return router


async def _as_lines(lines: AsyncIterator[dict[str, object]]) -> AsyncIterator[bytes]:
    try:
        async for line in lines:
            yield encode(line) + b"\n"
    except Exception as error:
        yield encode(error_of(failure_of(error))) + b"\n"
