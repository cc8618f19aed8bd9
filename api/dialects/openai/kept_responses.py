"""Responses that are kept, so that a later request can go on from one by its id."""

import logging
import re
from typing import Any

import msgspec
from fastapi import APIRouter, Request
from starlette.responses import Response

from api.http.access import key_of
from api.http.errors import ErrorBody, json_response
from shared.errors import Code, RequestError
from shared.jobs import Job
from shared.redis.link import Link, RedisUnavailableError
from shared.redis.names import response_key

logger = logging.getLogger(__name__)


class Conversation(msgspec.Struct):
    id: str
    messages: list[dict[str, Any]]
    images: list[bytes]
    response: dict[str, Any]
    # The id of the API key that made it.
    owner: str = ""
    v: int = 1


class Conversations:
    def __init__(self, link: Link, ttl: float) -> None:
        self._link, self._ttl = link, ttl

    async def keep(self, conversation: Conversation, owner: str) -> None:
        """The reply is worth more than its copy, so a failure here does not fail it."""
        conversation.owner, ttl_ms = owner, max(int(self._ttl * 1000), 1)
        try:
            await self._link.call("SET", response_key(conversation.id), msgspec.json.encode(conversation), "PX", ttl_ms)
        except RedisUnavailableError as error:
            logger.warning("The response %s could not be kept: %s.", conversation.id, error)

    async def read(self, response_id: str, owner: str) -> Conversation:
        is_an_id = re.fullmatch(r"resp_[0-9a-f]{32}", response_id)
        stored = is_an_id and await self._link.call("GET", response_key(response_id))
        if not stored or (conversation := msgspec.json.decode(stored, type=Conversation)).owner != owner:
            message = f"There is no response {response_id[:100]!r}. Each is kept for {self._ttl:g} s, if store is true."
            raise RequestError(Code.NOT_FOUND, message, "previous_response_id")
        return conversation

    async def delete(self, response_id: str, owner: str) -> None:
        await self._link.call("DEL", response_key((await self.read(response_id, owner)).id))

    async def continued(self, job: Job, response_id: str, owner: str) -> Job:
        """The job, with the earlier conversation after its own instructions."""
        earlier, lead = await self.read(response_id, owner), bool(job.rendering["request"]["instructions"])
        messages = [*job.messages[:lead], *earlier.messages, *job.messages[lead:]]
        return msgspec.structs.replace(job, messages=messages, images=earlier.images + job.images)


def conversation_routes(conversations: Conversations) -> APIRouter:
    router = APIRouter(tags=["Generation"], responses={"4XX": {"model": ErrorBody}})

    @router.get("/v1/responses/{response_id}")
    async def read_response(response_id: str, request: Request) -> Response:
        return json_response((await conversations.read(response_id, key_of(request).id)).response)

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        await conversations.delete(response_id, key_of(request).id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    return router
