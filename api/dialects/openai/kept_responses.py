"""Responses that are kept, so that a later request can go on from one by its id."""

import logging
import re
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Path, Request
from starlette.responses import Response

from api.dialects.base import Context
from api.gateway import Gateway
from api.http.access import api_key_of
from api.http.budget import SMALL_BYTES
from api.http.errors import ErrorBody, json_response
from shared.errors import Code, RequestError
from shared.redis.link import RedisUnavailableError
from shared.redis.names import response_key

logger = logging.getLogger(__name__)

_ID = re.compile(r"resp_[0-9a-f]{32}")

ResponseId = Annotated[str, Path(description="The response's `id`.")]


class Conversation(msgspec.Struct):
    id: str
    messages: list[dict[str, Any]]
    images: list[bytes]
    response: dict[str, Any]
    # The id of the API key that made it.
    owner: str = ""
    v: int = 1


async def keep(conversation: Conversation, context: Context) -> None:
    """The reply is worth more than its copy, so a failure here does not fail it."""
    conversation.owner, ttl_ms = context.api_key.id, max(int(context.settings.response_ttl * 1000), 1)
    try:
        await context.link.call("SET", response_key(conversation.id), msgspec.json.encode(conversation), "PX", ttl_ms)
    except RedisUnavailableError as error:
        logger.warning("The response %s could not be kept: %s.", conversation.id, error)


async def take_up(response_id: str, context: Context) -> Conversation:
    """For a request that goes on from it. However small that is, its job will hold all of the conversation."""
    if _ID.fullmatch(response_id):
        size = await context.link.call("STRLEN", response_key(response_id))
        if size > SMALL_BYTES:
            await context.share.take(size)
    return await read_kept(response_id, context)


async def read_kept(response_id: str, context: Context) -> Conversation:
    stored = _ID.fullmatch(response_id) and await context.link.call("GET", response_key(response_id))
    if not stored or (conversation := msgspec.json.decode(stored, type=Conversation)).owner != context.api_key.id:
        ttl = context.settings.response_ttl
        message = f"There is no response {response_id[:100]!r}. Each is kept for {ttl:g} s, if store is true."
        raise RequestError(Code.NOT_FOUND, message, "previous_response_id")
    return conversation


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["Responses"], responses={"4XX": {"model": ErrorBody}})

    @router.get("/v1/responses/{response_id}")
    async def read_response(response_id: ResponseId, request: Request) -> Response:
        """Read a kept response. It is as `POST /v1/responses` gave it. Only the key that made it can read it, until
        `--response-ttl` has passed."""
        return json_response((await read_kept(response_id, gateway.context_of(api_key_of(request)))).response)

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: ResponseId, request: Request) -> Response:
        """Delete a kept response. No later request can go on from it."""
        await read_kept(response_id, gateway.context_of(api_key_of(request)))
        await gateway.link.call("DEL", response_key(response_id))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    return router
