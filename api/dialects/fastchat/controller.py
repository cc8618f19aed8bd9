"""FastChat's controller, and those of its routes that ask about a model. The gateway names itself as every worker."""

import asyncio
import json
from itertools import starmap
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from api.dialects.base import Count, Schema, refusal
from api.dialects.fastchat.worker import COUNT, CountTokenRequest
from api.gateway import Gateway, Order
from api.http.access import api_key_of
from api.http.body import Body, read_json, share_of, validate
from api.http.visibility import fleet_for
from api.reference.declare import takes
from shared.queue.job_queue import Card


class AboutModel(Schema):
    model: str = ""
    """One of the names in `/v1/models`."""


class PromptToCheck(CountTokenRequest):
    """A prompt, and the room that its reply needs."""

    max_tokens: Count = 0
    """The tokens to leave room for."""


class TokenCheck(Schema):
    prompts: list[PromptToCheck] = Field(max_length=256, fail_fast=True)
    """The prompts to check."""


def routes(gateway: Gateway) -> APIRouter:
    router, registry = APIRouter(tags=["FastChat"]), gateway.registry

    async def read(request: Request, schema: type[Body]) -> Body:
        body = await read_json(request, gateway.settings.max_body_bytes, schema)
        return await share_of(request).run(validate, schema, body)

    async def card_of(request: Request) -> tuple[str, Card]:
        await registry.refresh()
        name = registry.name_of((await read(request, AboutModel)).model, api_key_of(request))
        return name, registry.card_of(name)

    async def listed(request: Request, *, vision: bool | None) -> dict[str, list[str]]:
        await registry.refresh()
        cards = {name: registry.card_of(name) for name in registry.cards_for(api_key_of(request))}
        talkers = {
            name: card.get("vision") == "1"
            for name, card in cards.items()
            if card.get("task", "generate") == "generate"
        }
        return {"models": list(cards) if vision is None else [name for name, sees in talkers.items() if sees == vision]}

    @router.post("/refresh_all_workers")
    async def refresh_all_workers() -> None:
        """Read the list of models again. The gateway does that every second in any case."""
        await registry.refresh()

    @router.post("/list_models")
    async def list_models(request: Request) -> dict[str, list[str]]:
        """List models. These are the ones that this key may use."""
        return await listed(request, vision=None)

    @router.post("/list_language_models")
    async def list_language_models(request: Request) -> dict[str, list[str]]:
        """List the text models that take no pictures."""
        return await listed(request, vision=False)

    @router.post("/list_multimodal_models")
    async def list_multimodal_models(request: Request) -> dict[str, list[str]]:
        """List the text models that take pictures."""
        return await listed(request, vision=True)

    @router.post("/get_worker_address")
    @takes(AboutModel)
    async def get_worker_address(request: Request) -> dict[str, str]:
        """Find a model's worker. The `address` is this gateway's own, or empty if the model is not served."""
        await registry.refresh()
        is_served = (await read(request, AboutModel)).model in registry.cards_for(api_key_of(request))
        return {"address": str(request.base_url).rstrip("/") if is_served else ""}

    @router.get("/test_connection")
    async def test_connection() -> str:
        """Test the connection. The reply is always `success`."""
        return "success"

    @router.post("/worker_get_status")
    async def worker_get_status(request: Request) -> dict[str, Any]:
        """Read the fleet's status. `speed` counts the ready workers, and `queue_length` the unfinished jobs."""
        models = (await fleet_for(api_key_of(request), gateway.link)).models
        return {
            "model_names": (await listed(request, vision=None))["models"],
            "speed": sum(model.count("ready") for model in models),
            "queue_length": sum(model.waiting + model.running for model in models),
        }

    @router.post("/model_details")
    @takes(AboutModel)
    async def model_details(request: Request) -> dict[str, int]:
        """Read a model's context length."""
        return {"context_length": int(_field(*await card_of(request), "context_length"))}

    @router.post("/worker_get_conv_template")
    @takes(AboutModel)
    async def worker_get_conv_template(request: Request) -> dict[str, Any]:
        """Read a model's chat template. It is given as one of FastChat's conversations."""
        name, card = await card_of(request)
        return {"conv": {"name": name} | json.loads(_field(name, card, "conversation"))}

    @router.post("/api/v1/token_check")
    @takes(TokenCheck)
    async def token_check(request: Request) -> dict[str, Any]:
        """Check that prompts fit. For each, the reply has `fits`, `tokenCount` and `contextLength`."""

        async def check(number: int, one: PromptToCheck) -> dict[str, Any]:
            api_key = api_key_of(request).without_limits() if number else api_key_of(request)  # They are one request.
            async with gateway.submit(COUNT, one, Order(api_key)) as submission:
                result = await submission.reader.read_whole()
            count, context = len(result.choices[0].ids), result.tally.context_length
            return {"fits": count + one.max_tokens <= context, "tokenCount": count, "contextLength": context}

        prompts = (await read(request, TokenCheck)).prompts
        first = [await check(0, one) for one in prompts[:1]]
        return {"prompts": first + await asyncio.gather(*starmap(check, enumerate(prompts[1:], 1)))}

    return router


def _field(name: str, card: Card, field: str) -> str:
    if not card.get(field):
        raise refusal(
            "model", f"{name} has no chat template" if "context_length" in card else f"{name} has not loaded yet"
        )
    return card[field]
