"""What a client is told of a job that it reads later."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from api.dialects import dialects
from api.dialects.base import Context
from api.dialects.media.images_reply import ImageProgress, ImagesReply, progress_of
from api.http.errors import ErrorDetail, error_body
from api.jobs.stored import JobGoneError, StoredJob
from api.results import Result
from shared.chunks import Head
from shared.errors import Code
from shared.jobs import Job
from shared.media.images import DrawJob

Status = Literal["queued", "running", "completed", "failed", "cancelled"]


class JobStatus(TypedDict):
    id: str
    """The job's id, which is its request's `x-request-id`."""
    object: Literal["job"]
    url: str
    """Where to read or cancel it."""
    model: str
    """The model that it is for."""
    created: int
    """When the request arrived, in Unix time."""
    status: Status
    """How far it has got."""
    result: Any
    """Once it has completed, what the request would have returned. A file is in base64."""
    error: ErrorDetail | None
    """Why it failed, or that it was cancelled."""
    progress: NotRequired[ImageProgress | None]
    """How far a running job that draws has got."""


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


async def describe_stored(stored: StoredJob, context: Context) -> JobStatus:
    status, job = await stored.read()
    if job.api_key_id != context.api_key.id:
        raise JobGoneError
    if status != "ended":
        described = describe_job(stored.id, job, "running" if status == "running" else "queued")
        if status == "running" and isinstance(job, DrawJob):
            deltas = [delta async for chunk in stored.chunks_after(Head()) for delta in chunk.choices]
            described["progress"] = progress_of(deltas)
        return described
    result = Result(job)
    async for chunk in stored.chunks_after(Head()):
        if not await stored.queue.load_blobs(stored.id, chunk.blobs):
            raise JobGoneError
        result.extend([chunk])
    if not result.is_done:
        raise JobGoneError
    if result.error:
        described = describe_job(stored.id, job, "cancelled" if result.error.code == Code.CANCELLED else "failed")
        described["error"] = error_body(result.error)["error"]
    else:
        described = describe_job(stored.id, job, "completed")
        reply = dialects()[job.dialect].reply(stored.id, job, None)
        described["result"] = reply.whole(result)
        if isinstance(reply, ImagesReply):  # Its links must work.
            await reply.keep(context)
    return described
