"""`/v1/admin/models` and `/v1/admin/changes`"""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import Response
from typing_extensions import TypedDict

from api.gateway import Gateway
from api.http.admin import require_admin
from api.http.body import read_json, refusal, validate, whole_number
from api.http.sources import checked
from api.reference.declare import takes
from shared import audit
from shared.errors import first_problem
from shared.models.changes import Changes, merged, not_found
from shared.models.definitions import Definition
from shared.models.files import MAX_FILE_BYTES
from shared.models.spec import MAX_REPLICAS, Defaults, ModelSpec
from shared.models.states import ModelState, list_states, read_state
from shared.redis.names import MODEL_NAME, MODEL_NAME_RULE
from shared.settings import ModelName


class ModelChange(BaseModel):
    """The keys of a model file. In a PATCH, what is left out stays as it is, and null unsets."""

    model_config = ConfigDict(strict=True, extra="forbid")

    source: str | None = None
    """A Hugging Face id, or a path under one of `--model-sources`."""
    aliases: Annotated[list[ModelName], Field(max_length=100)] | None = None
    """Other names that requests may use for it."""
    replicas: int | None = Field(None, ge=0, le=MAX_REPLICAS)
    """How many workers the nodes keep running. With 0, it starts when it is asked for."""
    system_prompt: str | None = None
    """The system message for a chat that has none."""
    defaults: dict[str, Any] | None = None
    """Values for what a request leaves unset, such as `temperature`."""
    worker: dict[str, Any] | None = None
    """Settings of `baton worker`, such as `max_model_len`."""


class ModelStates(TypedDict):
    data: list[ModelState]
    """Every model, by name."""


class ChangeList(TypedDict):
    data: list[audit.Change]
    """The changes, newest first."""


Name = Annotated[str, Path(description="The model's name.")]
Limit = Annotated[str, Query(description=f"The most to list, from 1 to {audit.KEPT}.")]

# So that what a GET gave can be sent back.
_ONLY_SHOWN = ModelState.model_fields.keys() - ModelChange.model_fields.keys()


def routes(gateway: Gateway) -> APIRouter:
    router, link = APIRouter(tags=["Admin: models"]), gateway.link

    @router.get("/models")
    async def admin_list_models() -> ModelStates:
        """List every model. Each has its definition, and how far the fleet has got with it."""
        return {"data": await list_states(link)}

    @router.get("/models/{name:path}")
    async def admin_read_model(name: Name) -> ModelState:
        """Read a model's state. To follow a download or a change, ask until `is_settled` is true."""
        return await read_state(link, name)

    @router.put("/models/{name:path}")
    @takes(ModelChange)
    async def define_model(name: Name, request: Request) -> ModelState:
        """Add a model, or replace its definition. Nodes then download it, or replace its workers."""
        return await change(name, request, is_whole=True)

    @router.patch("/models/{name:path}")
    @takes(ModelChange)
    async def change_model(name: Name, request: Request) -> ModelState:
        """Change part of a model's definition."""
        return await change(name, request, is_whole=False)

    @router.delete("/models/{name:path}", status_code=204)
    async def remove_model(name: Name, request: Request) -> Response:
        """Remove a model. Its names are a 404 at once. Replies that have begun are finished, and its files stay on
        disk."""
        await Changes(link, await require_admin(request)).remove(name)
        await gateway.registry.refresh()
        return Response(status_code=204)

    @router.get("/changes")
    async def list_changes(limit: Limit = "100") -> ChangeList:
        """List changes. They say who changed which model, key, batch or job, newest first."""
        if not 1 <= (count := whole_number(limit)) <= audit.KEPT:
            raise refusal("limit", f"It must be from 1 to {audit.KEPT}")
        return {"data": await audit.read_changes(link, count)}

    async def change(name: str, request: Request, *, is_whole: bool) -> ModelState:
        if not MODEL_NAME.fullmatch(name):
            raise refusal("name", f"It must be {MODEL_NAME_RULE}")
        body = await read_json(request, MAX_FILE_BYTES)
        if body.get("name", name) != name:
            raise refusal("name", "A model cannot be renamed; give it an alias, or add it again")
        asked = validate(ModelChange, {key: value for key, value in body.items() if key not in _ONLY_SHOWN})
        for key in sorted((asked.defaults or {}).keys() - Defaults.model_fields.keys()):
            raise refusal(
                f"defaults.{key[:64]}", f"There is no such key; those there are: {', '.join(Defaults.model_fields)}"
            )

        def apply(before: Definition | None) -> Definition:
            if not (before or is_whole):
                raise not_found(name)
            if is_whole and before and before.spec.localai:
                raise refusal("name", "Its templates, from LocalAI's file, would be lost; PATCH it, or remove it first")
            start = before.spec if before and not is_whole else ModelSpec(name=name)
            try:
                spec = merged(start, asked.model_dump(exclude_unset=True))
            except ValidationError as error:
                location, problem = first_problem(error)
                raise refusal(".".join(map(str, location)), problem[0].upper() + problem[1:]) from None
            return checked(spec, before, gateway.settings.model_sources)

        await Changes(link, await require_admin(request)).edit(name, apply)
        await gateway.registry.refresh()
        return await read_state(link, name)

    return router
