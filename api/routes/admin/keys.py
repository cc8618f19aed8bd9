"""`/v1/admin/keys`. A key is named by its id or its name, and never by its secret: paths end up in logs."""

import re
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Request
from starlette.responses import Response
from typing_extensions import TypedDict

from api.gateway import Gateway
from api.http.access import refresh_keys
from api.http.admin import require_admin
from api.http.body import FORM_BYTES, read_json, refusal, validate
from api.http.errors import json_response
from api.reference.declare import takes
from shared.api_keys import read_stored
from shared.key_admin import KeyAdmin, KeyFields, NoSuchKeyError, Rotation, ShownKey, find_id, show_key, show_keys

# They are passed over, so that what GET gave can be sent back.
_READ_ONLY = ("id", "created", "v", "spent", "overlap_ends_at")

NameOrId = Annotated[str, Path(description="The key's name or id, and never its secret.")]


class KeyList(TypedDict):
    object: Literal["list"]
    data: list[ShownKey]
    """The keys that are not revoked."""


def routes(gateway: Gateway) -> APIRouter:
    router, link = APIRouter(prefix="/keys", tags=["Admin: keys"]), gateway.link

    async def admin(request: Request) -> KeyAdmin:
        return KeyAdmin(link, await require_admin(request))

    async def id_of(key: str) -> str:
        if not (key_id := find_id(await read_stored(link), key)):
            raise NoSuchKeyError
        return key_id

    @router.get("", response_model=KeyList)
    async def list_keys() -> Response:
        """List API keys. Those that are revoked are left out."""
        return json_response({"object": "list", "data": await show_keys(link, await read_stored(link))})

    @router.post("", response_model=ShownKey, status_code=201)
    @takes(KeyFields)
    async def add_key(request: Request) -> Response:
        """Add an API key. Its `secret` is given only this once."""
        return await _changed(request, await (await admin(request)).add(await _fields(request)), 201)

    @router.get("/{key}", response_model=ShownKey)
    async def read_key(key: NameOrId) -> Response:
        """Read an API key. Its secret is not shown."""
        stored = await read_stored(link)
        if not (key_id := find_id(stored, key)):
            raise NoSuchKeyError
        return json_response(await show_key(link, stored.by_id()[key_id]))

    @router.put("/{key}", response_model=ShownKey)
    @takes(KeyFields)
    async def replace_key(key: NameOrId, request: Request) -> Response:
        """Replace an API key's settings. A field that is left out goes back to its default. A name that no key has
        makes a new key, with a 201."""
        fields = await _fields(request)
        if key_id := find_id(await read_stored(link), key):
            return await _changed(request, await (await admin(request)).edit(key_id, fields, is_whole=True))
        if re.fullmatch(r"[0-9a-f]{16}", key) or fields.name not in ("", key):
            raise NoSuchKeyError
        named = validate(KeyFields, fields.model_dump() | {"name": key})
        return await _changed(request, await (await admin(request)).add(named), 201)

    @router.patch("/{key}", response_model=ShownKey)
    @takes(KeyFields)
    async def edit_key(key: NameOrId, request: Request) -> Response:
        """Change an API key. Only the fields that are given change, and null lifts a limit."""
        fields = await _fields(request)
        return await _changed(request, await (await admin(request)).edit(await id_of(key), fields))

    @router.delete("/{key}", response_model=ShownKey)
    async def revoke_key(key: NameOrId, request: Request) -> Response:
        """Revoke an API key. This is final, and applies to all of its secrets."""
        return await _changed(request, await (await admin(request)).revoke(await id_of(key)))

    @router.post("/{key}/rotate", response_model=ShownKey)
    @takes(Rotation, is_required=False)
    async def rotate_key(key: NameOrId, request: Request) -> Response:
        """Give an API key a new secret. The key keeps its id, and `secret` is given only this once. The body may be
        left out."""
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        rotation = validate(Rotation, await read_json(request, FORM_BYTES) if has_body else {})
        return await _changed(request, await (await admin(request)).rotate(await id_of(key), rotation))

    return router


async def _fields(request: Request) -> KeyFields:
    body = await read_json(request, FORM_BYTES)
    if body.pop("is_revoked", False) is not False:
        raise refusal("is_revoked", "A key is revoked with DELETE")
    return validate(KeyFields, {name: value for name, value in body.items() if name not in _READ_ONLY})


async def _changed(request: Request, key: ShownKey, status: int = 200) -> Response:
    await refresh_keys(request)
    return json_response(key, status, {"cache-control": "no-store"})
