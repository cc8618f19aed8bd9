"""`/v1/files` and `/v1/batches`. Each belongs to the key that made it."""

import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request
from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.responses import Response, StreamingResponse

from api.batches.files import PART_BYTES, Files
from api.batches.store import WINDOW_SECONDS, Batches
from api.dialects.base import Schema, refusal
from api.http.access import api_key_of
from api.http.body import FORM_BYTES, read_form, read_json, validate, whole_number
from api.http.errors import ErrorBody, json_response
from shared.errors import Code, RequestError
from shared.redis.link import Link
from shared.settings import GatewaySettings


class Expiry(Schema):
    seconds: int = Field(ge=1)


class NewBatch(Schema):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/rerank"]
    completion_window: Literal["24h"] = "24h"
    output_expires_after: Expiry | None = None
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = Field(
        None, max_length=16
    )


def file_routes(link: Link, settings: GatewaySettings) -> APIRouter:
    router, files = APIRouter(tags=["Batches"], responses={"4XX": {"model": ErrorBody}}), Files(link)

    @router.post("/v1/files")
    async def upload_file(request: Request) -> Response:
        """A form with `file`, in JSON Lines, and `purpose`, which is `batch`."""
        async with read_form(request, settings.max_file_bytes, max_files=1, max_fields=16) as form:
            if not isinstance(upload := form.get("file"), UploadFile):
                raise refusal("file", "Field required")
            if (upload.size or 0) > settings.max_file_bytes:
                raise RequestError(
                    Code.REQUEST_TOO_LARGE, f"The file is over the limit of {settings.max_file_bytes} bytes."
                )
            if (upload.size or 0) + await files.bytes_of(api_key_of(request).id) > settings.max_stored_bytes:
                message = f"This key's files would be over the limit of {settings.max_stored_bytes} bytes; delete some."
                raise RequestError(Code.REQUEST_TOO_LARGE, message)
            if form.get("purpose") != "batch":
                raise refusal("purpose", "Baton keeps files only for batches, so it must be batch")
            asked = whole_number(str(form.get("expires_after[seconds]", settings.file_ttl)))
            if not (ttl := min(asked, settings.file_ttl)):
                raise refusal("expires_after.seconds", "It must be a positive whole number")
            return json_response(
                await files.add(api_key_of(request).id, (upload.filename or "")[:255], _parts(upload), ttl)
            )

    @router.get("/v1/files")
    async def list_files(request: Request) -> Response:
        owner, purpose = api_key_of(request).id, request.query_params.get("purpose")
        find = partial(files.find, owner)
        return json_response(
            await files.index.page(owner, request.query_params, find, lambda file: purpose in (None, file.purpose))
        )

    @router.get("/v1/files/{file_id}")
    async def read_file(file_id: str, request: Request) -> Response:
        return json_response(await files.get(api_key_of(request).id, file_id))

    @router.get("/v1/files/{file_id}/content")
    async def download_file(file_id: str, request: Request) -> Response:
        file = await files.get(api_key_of(request).id, file_id)
        headers = {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
        return StreamingResponse(files.content(file), headers=headers, media_type="application/octet-stream")

    @router.delete("/v1/files/{file_id}")
    async def delete_file(file_id: str, request: Request) -> Response:
        if batch := await Batches(link).reading(api_key_of(request).id, file_id):
            raise refusal("file_id", f"The batch {batch.id} is {batch.status}, and needs this file until it has ended")
        await files.delete(api_key_of(request).id, file_id)
        return json_response({"id": file_id, "object": "file", "deleted": True})

    return router


def batch_routes(link: Link, settings: GatewaySettings) -> APIRouter:
    router = APIRouter(tags=["Batches"], responses={"4XX": {"model": ErrorBody}})
    files, batches = Files(link), Batches(link)

    @router.post("/v1/batches")
    async def create_batch(request: Request) -> Response:
        asked, api_key = validate(NewBatch, await read_json(request, FORM_BYTES)), api_key_of(request)
        file = await files.get(api_key.id, asked.input_file_id)
        if file.expires_at < (needed_until := int(time.time()) + WINDOW_SECONDS + 3600):
            await files.publish(api_key.id, msgspec.structs.replace(file, expires_at=needed_until))
        ttl = min(expiry.seconds if (expiry := asked.output_expires_after) else settings.file_ttl, settings.file_ttl)
        return json_response((await batches.add(api_key, file.id, asked.endpoint, asked.metadata, ttl)).shown())

    @router.get("/v1/batches")
    async def list_batches(request: Request) -> Response:
        async def find(batch_id: str) -> dict[str, Any] | None:
            return batch.shown() if (batch := await batches.find(api_key_of(request).id, batch_id)) else None

        return json_response(await batches.index.page(api_key_of(request).id, request.query_params, find))

    @router.get("/v1/batches/{batch_id}")
    async def read_batch(batch_id: str, request: Request) -> Response:
        return json_response((await batches.get(api_key_of(request).id, batch_id)).shown())

    @router.post("/v1/batches/{batch_id}/cancel")
    async def cancel_batch(batch_id: str, request: Request) -> Response:
        """One that has already ended stays as it is."""
        batch = await batches.get(api_key_of(request).id, batch_id)
        return json_response((await batches.cancel(batch)).shown())

    return router


async def _parts(upload: UploadFile) -> AsyncIterator[bytes]:
    while part := await upload.read(PART_BYTES):
        yield part
