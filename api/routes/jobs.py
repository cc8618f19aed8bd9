"""`/v1/jobs`: read or cancel a job from any gateway."""

from typing import Annotated

from fastapi import APIRouter, Header, Path, Request
from starlette.responses import Response

from api.gateway import Gateway
from api.http.access import api_key_of
from api.http.errors import ErrorBody
from api.http.exchange import caller_of, job_id_of
from api.http.large_replies import reply_response
from api.jobs.status import JobStatus, describe_stored
from api.jobs.stored import JobGoneError, StoredJob
from shared.errors import Code, RequestError

JobId = Annotated[str, Path(description="The job's id, which is the `x-request-id` of its request.")]
IdempotencyKey = Annotated[str, Header(alias="Idempotency-Key", description="Required. That of the request to cancel.")]


def job_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["Jobs"], responses={"4XX": {"model": ErrorBody}})

    async def find(job_id: str) -> StoredJob:
        if stored := await StoredJob.find(gateway.link, gateway.registry, job_id):
            return stored
        raise JobGoneError

    @router.get("/v1/jobs/{job_id}", response_model=JobStatus)
    async def read_job(job_id: JobId, request: Request) -> Response:
        """Read a job. Once it has completed, `result` is what the request would have returned."""
        return reply_response(await describe_stored(await find(job_id), gateway.context_of(api_key_of(request))))

    @router.delete("/v1/jobs/{job_id}", response_model=JobStatus)
    async def cancel_job(job_id: JobId, request: Request) -> Response:
        """Cancel a job. One that has already ended stays as it is."""
        stored, context = await find(job_id), gateway.context_of(api_key_of(request))
        # Read first: a reader that hears of the cancellation may delete the job at once.
        before = await describe_stored(stored, context)
        await stored.cancel()
        try:
            return reply_response(await describe_stored(stored, context))
        except JobGoneError:
            return reply_response(before | {"status": "cancelled"})

    @router.delete("/v1/jobs", response_model=JobStatus)
    async def cancel_by_key(request: Request, idempotency_key: IdempotencyKey = "") -> Response:
        """Cancel a job by its Idempotency-Key. This works before a reply has begun, when its id is not yet known."""
        if not idempotency_key:
            raise RequestError(Code.INVALID_REQUEST, "Send the request's Idempotency-Key, or use /v1/jobs/ID.")
        try:
            return await cancel_job(job_id_of(caller_of(request), idempotency_key), request)
        except JobGoneError:
            message = "No job has this Idempotency-Key and API key. It may not be queued yet, or may have expired."
            raise RequestError(Code.NOT_FOUND, message) from None

    return router
