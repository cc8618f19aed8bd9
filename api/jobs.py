"""`/v1/jobs/{id}`: read or cancel a job from any gateway."""

import re
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Request
from starlette.responses import Response
from typing_extensions import TypedDict

from api.access import key_of
from api.dialects import DIALECTS
from api.dialects.base import Result
from api.errors import ErrorBody, ErrorDetail, error_body, json_response
from api.relay import Relay
from shared import scripts
from shared.api_keys import ApiKey
from shared.chunks import Head, decode_chunk
from shared.errors import Code, RequestError
from shared.jobs import Job

Status = Literal["queued", "running", "completed", "failed", "cancelled"]


class JobStatus(TypedDict):
    id: str
    object: Literal["job"]
    url: str
    model: str
    created: int
    status: Status
    result: Any
    error: ErrorDetail | None


def describe_job(job_id: str, job: Job, status: Status) -> JobStatus:
    return {
        "id": job_id,
        "object": "job",
        "url": f"/v1/jobs/{job_id}",
        "model": job.name,
        "created": job.created,
        "status": status,
        "result": None,
        "error": None,
    }


def job_routes(relay: Relay) -> APIRouter:
    router = APIRouter(tags=["Jobs"], responses={"4XX": {"model": ErrorBody}})

    @router.get("/v1/jobs/{job_id}", response_model=JobStatus)
    async def read_job(job_id: str, request: Request) -> Response:
        """A job's status. Once it has completed, `result` is what the request would have returned."""
        return json_response(await _read(relay, job_id, await _model_of(relay, job_id), key_of(request)))

    @router.delete("/v1/jobs/{job_id}", response_model=JobStatus)
    async def cancel_job(job_id: str, request: Request) -> Response:
        """Cancel a job. One that has already ended stays as it is."""
        model = await _model_of(relay, job_id)
        # Read first: a reader that hears of the cancellation may delete the job at once.
        before = await _read(relay, job_id, model, key_of(request))
        await scripts.cancel(relay.link, model, job=job_id, code=Code.CANCELLED, message="The job was cancelled.")
        try:
            return json_response(await _read(relay, job_id, model, key_of(request)))
        except RequestError:
            return json_response(before | {"status": "cancelled"})

    return router


def _not_found() -> RequestError:
    return RequestError(Code.NOT_FOUND, "There is no such job. It may have expired.")


async def _model_of(relay: Relay, job_id: str) -> str:
    if re.fullmatch(r"[0-9a-f]{32}", job_id) and (model := await relay.find(job_id)):
        return model
    raise _not_found()


async def _read(relay: Relay, job_id: str, model: str, key: ApiKey) -> JobStatus:
    async def ensure(head: Head, **options: bool) -> list[Any]:
        reply: list[Any] = await scripts.ensure(relay.link, model, job=job_id, **head._asdict(), **options)
        if len(reply) == 1:
            raise _not_found()
        return reply

    status, request, _ = await ensure(Head(), probe=True, want_request=True)
    job = msgspec.json.decode(request, type=Job)
    if job.key != key.id:
        raise _not_found()
    if status != b"ended":
        return describe_job(job_id, job, "running" if status == b"running" else "queued")
    result, head = Result(job), Head()
    while not result.is_done:
        chunks = [decode_chunk(text) for text in (await ensure(head))[2]]
        if not chunks:
            raise _not_found()
        result.extend(chunks)
        head = chunks[-1].head
    if result.error:
        described = describe_job(job_id, job, "cancelled" if result.error.code == Code.CANCELLED else "failed")
        described["error"] = error_body(result.error)["error"]
    else:
        described = describe_job(job_id, job, "completed")
        described["result"] = DIALECTS[job.dialect].reply(job_id, job, None).whole(result)
    return described
