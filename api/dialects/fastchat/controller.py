"""FastChat's controller, and those of its routes that ask about a model. The gateway names itself as every worker."""

import asyncio
import json
from itertools import starmap
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from api.dialects.base import Count, Schema, refusal
from api.dialects.fastchat.worker import CountTokenRequest
from api.gateway import Gateway
from api.http.access import key_of
from api.http.body import read_json, validate
from shared.models.registry import Card
from shared.queue.fleet import survey


class AboutModel(Schema):
    model: str = ""


class PromptToCheck(CountTokenRequest):
    max_tokens: Count = 0


class TokenCheck(Schema):
    prompts: list[PromptToCheck] = Field(max_length=256, fail_fast=True)


def controller_routes(gateway: Gateway) -> APIRouter:
    router, catalog = APIRouter(tags=["FastChat"]), gateway.catalog

    async def body(request: Request) -> dict[str, Any]:
        return await read_json(request, gateway.settings.max_body_bytes)

    async def card_of(request: Request) -> tuple[str, Card]:
        await catalog.refresh()
        name = catalog.name_of(validate(AboutModel, await body(request)).model)
        return name, catalog.card_of(name)

    async def listed(*, vision: bool | None) -> dict[str, list[str]]:
        await catalog.refresh()
        cards = {name: catalog.card_of(name) for name in catalog.cards}
        talkers = {
            name: card.get("vision") == "1"
            for name, card in cards.items()
            if card.get("task", "generate") == "generate"
        }
        return {"models": list(cards) if vision is None else [name for name, sees in talkers.items() if sees == vision]}

    @router.post("/refresh_all_workers")
    async def refresh_all_workers() -> None:
        await catalog.refresh()

    @router.post("/list_models")
    async def list_models() -> dict[str, list[str]]:
        return await listed(vision=None)

    @router.post("/list_language_models")
    async def list_language_models() -> dict[str, list[str]]:
        return await listed(vision=False)

    @router.post("/list_multimodal_models")
    async def list_multimodal_models() -> dict[str, list[str]]:
        return await listed(vision=True)

    @router.post("/get_worker_address")
    async def get_worker_address(request: Request) -> dict[str, str]:
        await catalog.refresh()
        is_served = validate(AboutModel, await body(request)).model in catalog.cards
        return {"address": str(request.base_url).rstrip("/") if is_served else ""}

    @router.get("/test_connection")
    async def test_connection() -> str:
        return "success"

    @router.post("/worker_get_status")
    async def worker_get_status() -> dict[str, Any]:
        models = (await survey(gateway.link)).models
        return {
            "model_names": (await listed(vision=None))["models"],
            "speed": sum(model.count("ready") for model in models),
            "queue_length": sum(model.waiting + model.running for model in models),
        }

    @router.post("/model_details")
    async def model_details(request: Request) -> dict[str, int]:
        return {"context_length": int(_field(*await card_of(request), "context_length"))}

    @router.post("/worker_get_conv_template")
    async def worker_get_conv_template(request: Request) -> dict[str, Any]:
        name, card = await card_of(request)
        return {"conv": {"name": name} | json.loads(_field(name, card, "conversation"))}

    @router.post("/api/v1/token_check")
    async def token_check(request: Request) -> dict[str, Any]:
        async def check(number: int, one: PromptToCheck) -> dict[str, Any]:
            key = key_of(request).without_limits() if number else key_of(request)  # Together they are one request.
            result = await gateway.run(one, "fastchat_count", key)
            count, context = len(result.choices[0].ids), result.tally.context_length
            return {"fits": count + one.max_tokens <= context, "tokenCount": count, "contextLength": context}

        prompts = validate(TokenCheck, await body(request)).prompts
        first = [await check(0, one) for one in prompts[:1]]
        return {"prompts": first + await asyncio.gather(*starmap(check, enumerate(prompts[1:], 1)))}

    return router


def _field(name: str, card: Card, field: str) -> str:
    if not card.get(field):
        raise refusal(
            "model", f"{name} has no chat template" if "context_length" in card else f"{name} has not loaded yet"
        )
    return card[field]
