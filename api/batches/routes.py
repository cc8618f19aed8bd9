"""`/v1/files` and `/v1/batches`. Each belongs to the key that made it."""

import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Path, Request
from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.responses import Response, StreamingResponse

from api.batches.files import PART_BYTES, Files
from api.batches.index import MAX_PAGE
from api.batches.store import WINDOW_SECONDS, Batches
from api.dialects.base import Schema, Upload, refusal
from api.http.access import api_key_of
from api.http.body import FORM_BYTES, read_form, read_json, validate, whole_number
from api.http.errors import ErrorBody, json_response
from api.reference.declare import FORM, parameters, takes
from shared.errors import Code, RequestError
from shared.redis.link import Link
from shared.settings import GatewaySettings

FileId = Annotated[str, Path(description="The file's `id`.")]
BatchId = Annotated[str, Path(description="The batch's `id`.")]

_PAGING = {
    "after": "Go on after this id, which is the `last_id` of the page before.",
    "order": "`asc` lists the oldest first. Unset: the newest first.",
}
_LIMIT = f"The most to list, from 1 to {MAX_PAGE}."
_FILE_QUERY = {"purpose": "Only those of this purpose: `batch` or `batch_output`.", "limit": _LIMIT} | _PAGING
_BATCH_QUERY = {"limit": f"{_LIMIT} Unset: 20."} | _PAGING


class NewFile(Schema):
    """The form of an upload."""

    file: Upload
    """JSON Lines. Each line is a request, with a `custom_id`, a `method`, a `url` and a `body`."""
    purpose: Literal["batch"]
    """Baton keeps files only for batches."""
    seconds: int | None = Field(None, ge=1, alias="expires_after[seconds]")
    """How long to keep it. Unset, and at most: `--file-ttl`."""


class Expiry(Schema):
    seconds: int = Field(ge=1)
    """How long to keep them, up to `--file-ttl`."""


class NewBatch(Schema):
    input_file_id: str
    """The id of an uploaded file."""
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/rerank"]
    """The route that every line of the file goes to."""
    completion_window: Literal["24h"] = "24h"
    """The time after which a batch that has not ended expires."""
    output_expires_after: Expiry | None = None
    """When the files of results are deleted. Unset: after `--file-ttl`."""
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = Field(
        None, max_length=16
    )
    """Labels of your own, which are shown with the batch."""


def file_routes(link: Link, settings: GatewaySettings) -> APIRouter:
    router, files = APIRouter(tags=["Batches"], responses={"4XX": {"model": ErrorBody}}), Files(link)

    @router.post("/v1/files")
    @takes(NewFile, FORM)
    async def upload_file(request: Request) -> Response:
        """Upload a file of requests. The reply's `id` is what a batch takes as `input_file_id`."""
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

    @router.get("/v1/files", openapi_extra=parameters("query", _FILE_QUERY))
    async def list_files(request: Request) -> Response:
        """List files. The reply has this key's files in `data`, and `has_more` if some were left out."""
        owner, purpose = api_key_of(request).id, request.query_params.get("purpose")
        find = partial(files.find, owner)
        return json_response(
            await files.index.page(owner, request.query_params, find, lambda file: purpose in (None, file.purpose))
        )

    @router.get("/v1/files/{file_id}")
    async def read_file(file_id: FileId, request: Request) -> Response:
        """Read a file's details. They are its `filename`, `bytes`, `purpose`, `created_at` and `expires_at`."""
        return json_response(await files.get(api_key_of(request).id, file_id))

    @router.get("/v1/files/{file_id}/content")
    async def download_file(file_id: FileId, request: Request) -> Response:
        """Download a file. A batch's results are JSON Lines, each with the `custom_id` of its request."""
        file = await files.get(api_key_of(request).id, file_id)
        headers = {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
        return StreamingResponse(files.content(file), headers=headers, media_type="application/octet-stream")

    @router.delete("/v1/files/{file_id}")
    async def delete_file(file_id: FileId, request: Request) -> Response:
        """Delete a file. One that a running batch reads cannot be deleted."""
        if batch := await Batches(link).reading(api_key_of(request).id, file_id):
            raise refusal("file_id", f"The batch {batch.id} is {batch.status}, and needs this file until it has ended")
        await files.delete(api_key_of(request).id, file_id)
        return json_response({"id": file_id, "object": "file", "deleted": True})

    return router


def batch_routes(link: Link, settings: GatewaySettings) -> APIRouter:
    router = APIRouter(tags=["Batches"], responses={"4XX": {"model": ErrorBody}})
    files, batches = Files(link), Batches(link)

    @router.post("/v1/batches")
    @takes(NewBatch)
    async def create_batch(request: Request) -> Response:
        """Start a batch. Its requests run when workers have room to spare. The reply's `id` is for following it."""
        asked, api_key = validate(NewBatch, await read_json(request, FORM_BYTES)), api_key_of(request)
        file = await files.get(api_key.id, asked.input_file_id)
        if file.expires_at < (needed_until := int(time.time()) + WINDOW_SECONDS + 3600):
            await files.publish(api_key.id, msgspec.structs.replace(file, expires_at=needed_until))
        ttl = min(expiry.seconds if (expiry := asked.output_expires_after) else settings.file_ttl, settings.file_ttl)
        return json_response((await batches.add(api_key, file.id, asked.endpoint, asked.metadata, ttl)).shown())

    @router.get("/v1/batches", openapi_extra=parameters("query", _BATCH_QUERY))
    async def list_batches(request: Request) -> Response:
        """List batches. The reply has this key's batches in `data`, and `has_more` if some were left out."""

        async def find(batch_id: str) -> dict[str, Any] | None:
            return batch.shown() if (batch := await batches.find(api_key_of(request).id, batch_id)) else None

        return json_response(await batches.index.page(api_key_of(request).id, request.query_params, find))

    @router.get("/v1/batches/{batch_id}")
    async def read_batch(batch_id: BatchId, request: Request) -> Response:
        """Read a batch. The reply has its `status` and `request_counts`. Once it has ended, its results are in the
        files `output_file_id` and `error_file_id`."""
        return json_response((await batches.get(api_key_of(request).id, batch_id)).shown())

    @router.post("/v1/batches/{batch_id}/cancel")
    async def cancel_batch(batch_id: BatchId, request: Request) -> Response:
        """Cancel a batch. The results so far are kept. One that has already ended stays as it is."""
        batch = await batches.get(api_key_of(request).id, batch_id)
        return json_response((await batches.cancel(batch)).shown())

    return router


async def _parts(upload: UploadFile) -> AsyncIterator[bytes]:
    while part := await upload.read(PART_BYTES):
        yield part
